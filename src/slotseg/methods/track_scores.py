"""Runs a segmenter over sequences with MOTChallenge ground truth."""

import re
from array import array
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from slotseg.core.errors import SlotsegError
from slotseg.core.progress import track_progress
from slotseg.datasets.clips import raise_unless_too_short
from slotseg.datasets.mot import MotSequence, TrackBoxes, TrackGroundTruth, read_mot_ground_truth
from slotseg.evaluation.tracks import TrackScores, score_tracks
from slotseg.io.sources import Source
from slotseg.methods.leakage import (
    hash_image,
    iterate_renderings,
    read_training_images,
    report_exclusions,
)
from slotseg.methods.segmenter import Segmenter
from slotseg.tracking.amodal_boxes import interpolate_amodal_boxes

_FRAME_NAME_PATTERN = re.compile(r"(.*?)(\d+)(\D*)")


class _OpenSequence(NamedTuple):
    ground_truth: TrackGroundTruth
    source: Source
    frame_numbers: np.ndarray
    """The MOTChallenge frame number of each image of `source`."""


def score_tracking(
    segmenter: Segmenter, sequences: list[MotSequence], path: Path, include_training: bool
) -> TrackScores:
    """Tracks and scores MOTChallenge sequences. All are validated before the first is tracked.

    Args:
        segmenter: The model. With `moving_only` set, static objects are dropped.
        sequences: The sequences to score.
        path: The data set that holds them, for messages.
        include_training: Whether to score sequences with a frame that the run was trained on.

    Raises:
        SlotsegError: If the ground truth is invalid, a labelled frame is missing, a frame is
            corrupt, or every sequence was trained on.
    """
    opened = list(map(_open_sequence, sequences))
    digests = frozenset() if include_training else read_training_images(segmenter.run)
    if digests:
        opened = [
            sequence
            for sequence in opened
            if digests.isdisjoint(map(hash_image, iterate_renderings(sequence.source)))
        ]
    excluded_count = len(sequences) - len(opened)
    report_exclusions(excluded_count, len(opened), "sequence", path)
    scores = score_tracks(
        (sequence.ground_truth, _predict_boxes(segmenter, sequence), len(sequence.source))
        for sequence in opened
    )
    return scores._replace(excluded_clips=excluded_count)


def _open_sequence(sequence: MotSequence) -> _OpenSequence:
    video_path, ground_truth_path = sequence
    ground_truth = read_mot_ground_truth(ground_truth_path)
    source = Source(video_path, True, raise_unless_too_short)
    if len({source.get_clip(entry) for entry in source.entries}) > 1:
        raise SlotsegError(f"{video_path} holds several clips. Keep only the labelled one.")
    file_numbers = _parse_file_numbers(source)
    frame_numbers = np.arange(1, len(source) + 1)
    if file_numbers:
        # Frames count from 1, and some tools number the files from 0.
        offset = int(file_numbers[0] == 0)
        frame_numbers = np.array(file_numbers) + offset
    missing = np.setdiff1d(ground_truth.boxes.frames, frame_numbers)
    if len(missing):
        cause = f"{video_path} has {len(source)} frames"
        if file_numbers:
            cause = f"{video_path / _format_file_name(source, missing[0] - offset)} is missing"
        raise SlotsegError(
            f"{ground_truth_path} has boxes in frame {missing[0]}, and {cause}. Use the frames "
            "that were labelled."
        )
    return _OpenSequence(ground_truth, source, frame_numbers)


def _parse_file_numbers(source: Source) -> list[int]:
    """Returns the number in each frame's file name. Empty unless the frames are numbered files."""
    numbers: list[int] = []
    for entry in source.entries:
        match = _FRAME_NAME_PATTERN.fullmatch(PurePosixPath(entry.name).stem)
        if entry.frame_count or not match:
            return []
        if numbers and int(match[2]) <= numbers[-1]:
            raise SlotsegError(f"{entry.path} repeats the frame number {match[2]}. Remove one.")
        numbers.append(int(match[2]))
    return numbers


def _format_file_name(source: Source, number: int) -> str:
    path = PurePosixPath(source.entries[0].name)
    stem = _FRAME_NAME_PATTERN.sub(lambda m: f"{m[1]}{number:0{len(m[2])}}{m[3]}", path.stem)
    return stem + path.suffix


def _predict_boxes(segmenter: Segmenter, sequence: _OpenSequence) -> TrackBoxes:
    results = track_progress(segmenter.segment(sequence.source), "Tracking", len(sequence.source))
    values = array("d")
    for position, (_, result) in enumerate(results, start=1):
        for segment in result.objects:
            values.extend([position, segment.id, *segment.box, segment.has_moved])
    rows: np.ndarray = np.reshape(values, (-1, 7))
    if segmenter.moving_only:
        moved_ids = rows[rows[:, -1] > 0, 1]
        is_kept = np.isin(rows[:, 1], moved_ids)
        rows = rows[is_kept]
    boxes = TrackBoxes.from_rows(interpolate_amodal_boxes(rows))
    return boxes._replace(frames=sequence.frame_numbers[boxes.frames - 1])
