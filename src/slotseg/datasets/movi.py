"""MOVi, as TensorFlow Datasets shards. Every frame of every video is a sample."""

import io
import re
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from slotseg.core.errors import SlotsegError
from slotseg.core.files import read_json
from slotseg.datasets.annotation_files import validate_content
from slotseg.datasets.base import Dataset, DatasetLoaders, Sample
from slotseg.datasets.tfrecords import Record, list_records

_SHARD_PATTERN = re.compile(r"(movi_[a-f]-(\w+)\.tfrecord)-\d{5}-of-(\d{5})")
_MAX_DIRECTORY_DEPTH = 3


class _SplitInfo(BaseModel):
    name: str
    shard_lengths: list[int] = Field(alias="shardLengths")


class _DatasetInfo(BaseModel):
    splits: list[_SplitInfo] = []


def find_splits(path: Path) -> DatasetLoaders:
    """Returns the splits of the MOVi shards in or below `path`.

    Raises:
        SlotsegError: If `path` holds several variants or resolutions.
    """
    patterns = ("*/" * depth + "movi_?-*.tfrecord-*" for depth in range(_MAX_DIRECTORY_DEPTH + 1))
    directories = sorted({shard.parent for pattern in patterns for shard in path.glob(pattern)})
    if not directories:
        return {}
    if len(directories) > 1:
        raise SlotsegError(
            f"{path} holds several versions of MOVi. Pass one, such as {directories[-1]}."
        )
    loaders: DatasetLoaders = {}
    for file in sorted(directories[0].iterdir()):
        if match := _SHARD_PATTERN.fullmatch(file.name):
            prefix, split, shard_count = match.groups()
            loaders[split] = partial(_load_split, directories[0], prefix, split, int(shard_count))
    return loaders


def _load_split(directory: Path, prefix: str, split: str, shard_count: int) -> Dataset:
    records, expected_lengths = [], _read_shard_lengths(directory, split)
    for index in range(shard_count):
        shard = directory / f"{prefix}-{index:05}-of-{shard_count:05}"
        if not shard.is_file():
            raise SlotsegError(f"The shard {shard} is missing. Download it.")
        shard_records = list_records(shard)
        if not shard_records or len(shard_records) != expected_lengths.get(
            index, len(shard_records)
        ):
            raise SlotsegError(f"{shard} is truncated. Download it again.")
        records += shard_records
    frame_count = len(_read_encoded_frames(records[0])["video"])
    samples = [
        Sample(
            name=f"{video_index:05}/{frame_index:02}",
            read_image=partial(_decode_frame, record, "video", frame_index),
            read_ground_truth=partial(_decode_frame, record, "segmentations", frame_index),
            path=record.path,
            clip=f"{video_index:05}",
        )
        for video_index, record in enumerate(records)
        for frame_index in range(frame_count)
    ]
    return Dataset(samples, "square-128")


def _read_shard_lengths(directory: Path, split: str) -> dict[int, int]:
    path = directory / "dataset_info.json"
    if path.is_file():
        for info in validate_content(_DatasetInfo, read_json(path), path, "TFDS").splits:
            if info.name == split:
                return dict(enumerate(info.shard_lengths))
    return {}


@lru_cache(maxsize=2)
def _read_encoded_frames(record: Record) -> dict[str, list[bytes]]:
    features = record.read_features()
    return {key: list(features[key].bytes_list.value) for key in ("video", "segmentations")}


def _decode_frame(record: Record, key: str, frame_index: int) -> np.ndarray:
    try:
        values = np.array(Image.open(io.BytesIO(_read_encoded_frames(record)[key][frame_index])))
    except (OSError, IndexError, SyntaxError):
        raise SlotsegError(f"{record.path} is corrupt. Download it again.") from None
    return values if key == "video" else values.astype(np.int32)
