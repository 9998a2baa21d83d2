"""BAIR robot pushing, as TFRecords. Each record is one clip."""

import itertools
import math
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from slotseg.core.errors import SlotsegError
from slotseg.datasets.tfrecords import Record, list_records
from slotseg.io.entries import Entry
from slotseg.io.frames import Frame

SUFFIX = ".tfrecords"
# The literature uses the oblique camera. Despite the key, the bytes are raw RGB.
_FRAME_KEY = "{}/image_aux1/encoded"
_FRAME_SHAPE = 64, 64, 3


def list_clip_entries(name: str, path: Path) -> list[Entry]:
    """Returns one entry for each record of the file `path`, named "`name`/index".

    Raises:
        SlotsegError: If the file is truncated or holds other records.
    """
    records = list_records(path)
    frame_count = _count_frames(records[0]) if records else 0
    return [
        Entry(f"{name}/{index}", partial(_read_frames, record), path, frame_count)
        for index, record in enumerate(records)
    ]


def _count_frames(record: Record) -> int:
    features = record.read_features()
    if _FRAME_KEY.format(0) not in features:
        raise SlotsegError(
            f"{record.path} does not hold BAIR clips. Move it out of the input directory."
        )
    return next(index for index in itertools.count() if _FRAME_KEY.format(index) not in features)


def _read_frames(record: Record, indices: Collection[int], _: object) -> Iterator[Frame]:
    features = record.read_features()
    for index in sorted(indices):
        content = b"".join(features[_FRAME_KEY.format(index)].bytes_list.value)
        if len(content) != math.prod(_FRAME_SHAPE):
            raise SlotsegError(f"{record.path} is corrupt. Download it again.")
        yield Frame(index, np.frombuffer(content, np.uint8).reshape(_FRAME_SHAPE), None)
