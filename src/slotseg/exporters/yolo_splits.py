"""Assigns images to YOLO's splits. Related images share a split, which only the user changes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from statistics import median

import numpy as np
from PIL import Image

from slotseg.core.types import Pixels
from slotseg.exporters.layout import YOLO
from slotseg.exporters.yolo import SPLITS, TRAIN, VAL, escape_stem
from slotseg.io.listing import parse_sequence_name
from slotseg.io.managed_files import ManagedFiles, compute_checksum

_VAL_FRACTION = 0.2
_THUMBNAIL_SIZE = 8
# Thresholds on the correlation of neighboring images' thumbnails. Its median over a sequence is
# above 0.6 for video, even with fast camera motion at a stride of 5, and lower for separate photos.
_MIN_SEQUENCE_CORRELATION = 0.6
_MIN_PAIR_CORRELATION = 0.8


def encode_thumbnail(pixels: Pixels) -> bytes:
    """Returns the 8x8 grayscale thumbnail of `pixels`, of shape (height, width, 3)."""
    stride = 1 + min(pixels.shape[:2]) // (32 * _THUMBNAIL_SIZE)
    image = Image.fromarray(pixels[::stride, ::stride]).convert("L")
    return image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BOX).tobytes()


def find_sequence_starts(names: Sequence[str], thumbnails: Sequence[bytes]) -> list[int]:
    """Tells video frames from unrelated photos that merely have numbered names.

    Images whose names differ only in a number form one sequence if the names contain "frame", or
    if most neighbors look alike. Otherwise only near-duplicate neighbors are joined.

    Args:
        names: The relative path of each image, in natural order.
        thumbnails: The result of `encode_thumbnail` for each image.

    Returns:
        For each image, the index of the first image of its sequence.
    """
    indices_by_name = defaultdict(list)
    for index, name in enumerate(names):
        if sequence_name := parse_sequence_name(name):
            indices_by_name[sequence_name].append(index)
    starts = list(range(len(names)))
    for sequence_name, indices in indices_by_name.items():
        pairs = list(pairwise(indices))
        correlations = [
            _compute_correlation(thumbnails[left], thumbnails[right]) for left, right in pairs
        ]
        is_video = (
            "frame" in sequence_name.casefold()
            or median(correlations or [0]) >= _MIN_SEQUENCE_CORRELATION
        )
        for (previous, index), correlation in zip(pairs, correlations, strict=True):
            if is_video or correlation >= _MIN_PAIR_CORRELATION:
                starts[index] = starts[previous]
    return starts


def _compute_correlation(first: bytes, second: bytes) -> float:
    values = np.frombuffer(first + second, np.uint8).reshape(2, -1)
    if values.std(1).min() == 0:
        return float(first == second)
    return float(np.asarray(np.corrcoef(values))[0, 1])


class SplitAssigner:
    """Keeps the splits of an output directory stable from one job to the next.

    Args:
        files: The directory's files. YOLO files that the user moved or copied into another split
            are added to its checksums under their new names.
        group_splits: The split of each group in the previous job.

    Attributes:
        group_splits: The split of each group, which `assign_splits` updates.
    """

    def __init__(self, files: ManagedFiles, group_splits: dict[str, str]) -> None:
        self.group_splits = group_splits
        self._written_splits: dict[str, str] = {}
        self._moved_splits: dict[str, str] = {}
        foreign_names = files.existing_names - files.names
        for name in list(files.checksums):
            if name.startswith(f"{YOLO}/") and name.count("/") >= 3:
                self._locate_file(files, name, foreign_names)

    def assign_splits(self, stems: Sequence[str], groups: Sequence[str]) -> list[str]:
        """Returns the split of each image. New groups fill `val` up to a fifth of all groups.

        Args:
            stems: The output name of each image, without a suffix.
            groups: For each image, a content digest that all images of its group share.
        """
        splits = {group: self.group_splits[group] for group in groups if group in self.group_splits}
        for stem, group in zip(map(escape_stem, stems), groups, strict=True):
            if stem in self._moved_splits:
                splits[group] = self._moved_splits[stem]
            elif stem in self._written_splits:
                splits.setdefault(group, self._written_splits[stem])

        new_groups = sorted(set(groups) - splits.keys())
        group_count = len(splits) + len(new_groups)
        target_val_count = max(1, round(_VAL_FRACTION * group_count)) if group_count > 1 else 0
        new_val_count = target_val_count - list(splits.values()).count(VAL)
        if TRAIN not in splits.values():
            new_val_count = min(new_val_count, len(new_groups) - 1)
        for index, group in enumerate(new_groups):
            splits[group] = VAL if index < new_val_count else TRAIN
        self.group_splits = dict(sorted(splits.items()))
        return [splits[group] for group in groups]

    def _locate_file(self, files: ManagedFiles, name: str, foreign_names: set[str]) -> None:
        """Records the split that the file `name` was written to, and any that it was moved to."""
        _, content_type, written_split, relative_name = name.split("/", 3)
        stem = relative_name.removesuffix(PurePosixPath(relative_name).suffix)
        if written_split in SPLITS:
            self._written_splits[stem] = written_split
        checksum = files.checksums[name]
        is_missing = name not in files.existing_names
        for split in SPLITS:
            candidates = {
                f"{YOLO}/{content_type}/{split}/{relative_name}",
                f"{YOLO}/{split}/{content_type}/{relative_name}",
            }
            for candidate in candidates & foreign_names:
                if is_missing or compute_checksum(files.directory / candidate) == checksum:
                    files.checksums[candidate] = checksum
                    self._moved_splits[stem] = split
