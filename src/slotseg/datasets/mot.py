"""MOTChallenge ground truth: `gt.txt` or `gt/gt.txt`, beside a video or numbered frames."""

import re
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from slotseg.core.errors import SlotsegError, format_option
from slotseg.datasets.annotation_files import read_text
from slotseg.datasets.splits import select_split
from slotseg.io.frames import VIDEO_SUFFIXES

_GROUND_TRUTH_NAMES = "gt/gt.txt", "gt.txt"
_MIN_COLUMN_COUNT = 6
_COLUMN_COUNT_WITH_CLASSES = 9
_MAX_MAGNITUDE = 2**53
# A person on a vehicle, a static person, a distractor and a reflection.
_DISTRACTOR_CLASSES = 2, 7, 8, 12
# A non-motorised vehicle, which MOT20 added to the distractors.
_MOT20_DISTRACTOR_CLASS = 6
_EARLIER_BENCHMARK_PATTERN = re.compile(r"MOT1[567]\b", re.IGNORECASE)


class TrackBoxes(NamedTuple):
    """One row for each box of a sequence."""

    frames: np.ndarray
    """Frame numbers, from 1."""
    ids: np.ndarray
    boxes: np.ndarray
    """Left, top, width and height, of shape (rows, 4). Pixels count from 0."""

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Self:
        """Splits rows that start with frame, id, left, top, width and height into columns."""
        frames, ids = rows[:, :2].T.astype(int)
        return cls(frames, ids, np.ascontiguousarray(rows[:, 2:6], float))

    def group_rows_by_frame(self) -> dict[int, np.ndarray]:
        """Returns the row indices of each frame number."""
        order = np.argsort(self.frames, kind="stable")
        frames, starts = np.unique(self.frames[order], return_index=True)
        return dict(zip(frames.tolist(), np.split(order, starts[1:]), strict=False))


class TrackGroundTruth(NamedTuple):
    """Ground-truth boxes, with two booleans for each row."""

    boxes: TrackBoxes
    is_scored: np.ndarray
    is_distractor: np.ndarray
    """A detection that matches such a box is neither a true nor a false positive."""


class MotSequence(NamedTuple):
    """The files of one sequence."""

    video_path: Path
    """A video, or a directory of numbered frames."""
    ground_truth_path: Path


def find_mot_sequences(path: Path, split: str | None) -> list[MotSequence]:
    """Finds the sequences in `path`: one sequence, a directory of them, or a directory of splits.

    Returns:
        An empty list if `path` has no MOTChallenge ground truth.

    Raises:
        SlotsegError: If `split` is unknown, or a sequence has no single video.
    """
    sequences = _find_sequence(path) or _find_child_sequences(path)
    if sequences and split:
        raise SlotsegError(f"{path} has no splits. Omit {format_option('split', split)}.")
    if sequences:
        return sequences
    splits = {child.name: _find_child_sequences(child) for child in sorted(path.glob("*/"))}
    splits = {name: sequences for name, sequences in splits.items() if sequences}
    return splits[select_split(splits, split, path)] if splits else []


def read_mot_ground_truth(path: Path) -> TrackGroundTruth:
    """Reads a `gt.txt`, and converts its coordinates, which count from 1, to count from 0.

    Raises:
        SlotsegError: If the file is not valid MOTChallenge ground truth.
    """
    try:
        rows = _parse_rows(read_text(path))
    except ValueError as error:
        raise SlotsegError(
            f"{path} is not MOTChallenge ground truth ({str(error).rstrip('.')}). Expected "
            "rows of frame, id, left, top, width and height, separated by commas."
        ) from None
    rows[:, 2:4] -= 1
    is_scored = rows[:, 6] != 0 if rows.shape[1] > _MIN_COLUMN_COUNT else np.ones(len(rows), bool)
    is_distractor = np.zeros(len(rows), bool)
    if rows.shape[1] == _COLUMN_COUNT_WITH_CLASSES:
        is_distractor = ~is_scored & np.isin(rows[:, 7], _list_distractor_classes(path))
    return TrackGroundTruth(TrackBoxes.from_rows(rows), is_scored, is_distractor)


def _list_distractor_classes(path: Path) -> list[int]:
    directory = path.absolute().parent
    sequence_name = directory.parent.name if directory.name == "gt" else directory.name
    if _EARLIER_BENCHMARK_PATTERN.match(sequence_name):
        return list(_DISTRACTOR_CLASSES)
    return [*_DISTRACTOR_CLASSES, _MOT20_DISTRACTOR_CLASS]


def _parse_rows(text: str) -> np.ndarray:
    delimiter = next((mark for mark in ";\t," if mark in text.strip()), None)
    lines = [line for line in (raw.rstrip(",; \t") for raw in text.split("\n")) if line]
    rows = np.loadtxt(lines or ["0"], delimiter=delimiter, quotechar='"', ndmin=2)
    if rows.shape[1] < _MIN_COLUMN_COUNT:
        raise ValueError("it has under six columns")
    _check_rows(~(np.abs(rows) < _MAX_MAGNITUDE).all(1), "has a value that is out of range")
    _check_rows((rows[:, :2] % 1).any(1), "has a frame or id that is not an integer")
    _check_rows((rows[:, 4:6] < 0).any(1), "has a negative width or height")
    _check_rows(rows[:, 0] < 1, "has a frame below 1, and frames count from 1")
    pairs, counts = np.unique(rows[:, :2].astype(int), axis=0, return_counts=True)
    if counts.max() > 1:
        frame, track_id = pairs[counts.argmax()]
        raise ValueError(f"id {track_id} occurs more than once in frame {frame}")
    return rows


def _check_rows(is_invalid: np.ndarray, problem: str) -> None:
    if is_invalid.any():
        raise ValueError(f"row {is_invalid.argmax() + 1} {problem}")


def _find_child_sequences(directory: Path) -> list[MotSequence]:
    children = sorted(directory.glob("*/"))
    return [sequence for child in children for sequence in _find_sequence(child)]


def _find_sequence(directory: Path) -> list[MotSequence]:
    candidates = (directory / name for name in _GROUND_TRUTH_NAMES)
    path = next(filter(Path.is_file, candidates), None)
    if not path or (directory.name == "gt" and path.parent == directory):
        return []
    if (directory / "img1").is_dir():
        return [MotSequence(directory / "img1", path)]
    videos = [file for file in directory.glob("[!.]*") if file.suffix.lower() in VIDEO_SUFFIXES]
    if len(videos) != 1:
        raise SlotsegError(
            f"{path} needs one video, or frames in img1/, and {directory} has {len(videos)} videos."
        )
    return [MotSequence(videos[0], path)]
