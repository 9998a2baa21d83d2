"""HOTA (Luiten et al. 2021), MOTA and IDF1 on boxes, as TrackEval computes them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy
from pycocotools import mask as coco_mask

from slotseg.datasets.mot import TrackBoxes, TrackGroundTruth
from slotseg.evaluation.detection import MATCH_IOU

_HOTA_THRESHOLDS = np.arange(0.05, 0.99, 0.05)
_EPSILON = np.finfo(float).eps
# Makes CLEAR prefer the previous frame's match to any higher IoU.
_CONTINUATION_BONUS = 1000


class TrackScores(NamedTuple):
    """Tracking scores over all sequences. The first five are percentages."""

    hota: float
    mota: float
    idf1: float
    detection_accuracy: float
    association_accuracy: float
    """At each IoU threshold, HOTA is the geometric mean of this and `detection_accuracy`."""
    switches: int
    false_positives: int
    misses: int
    frames: int
    clips: int
    excluded_clips: int = 0
    """How many sequences were left out because the run was trained on them."""


class _Frame(NamedTuple):
    """Track indices count from 0 in each sequence."""

    true_tracks: np.ndarray
    predicted_tracks: np.ndarray
    ious: np.ndarray


def score_tracks(sequences: Iterable[tuple[TrackGroundTruth, TrackBoxes, int]]) -> TrackScores:
    """Pools the tracking metrics of several sequences.

    Args:
        sequences: For each, the ground truth, the predicted boxes and the frame count.
    """
    hota_sums = np.zeros((2, len(_HOTA_THRESHOLDS)))
    true_count = predicted_count = match_count = switch_count = identity_match_count = 0
    frame_counts = []
    for ground_truth, predictions, frame_count in sequences:
        frames = list(_iterate_frames(ground_truth, predictions))
        true_lengths = _count_track_lengths(frame.true_tracks for frame in frames)
        predicted_lengths = _count_track_lengths(frame.predicted_tracks for frame in frames)
        true_count += int(true_lengths.sum())
        predicted_count += int(predicted_lengths.sum())
        hota_sums += _compute_hota_sums(frames, true_lengths, predicted_lengths)
        matches, switches = _count_clear_matches(frames, len(true_lengths))
        match_count += matches
        switch_count += switches
        shape = len(true_lengths), len(predicted_lengths)
        identity_match_count += _count_identity_matches(frames, shape)
        frame_counts.append(frame_count)
    hota_matches, association_sums = hota_sums
    detection = hota_matches / np.maximum(1, true_count + predicted_count - hota_matches)
    association = association_sums / np.maximum(1, hota_matches)
    return TrackScores(
        hota=100 * float(np.sqrt(detection * association).mean()),
        mota=100 * (2 * match_count - predicted_count - switch_count) / max(1, true_count),
        idf1=100 * 2 * identity_match_count / max(1, true_count + predicted_count),
        detection_accuracy=100 * float(detection.mean()),
        association_accuracy=100 * float(association.mean()),
        switches=switch_count,
        false_positives=predicted_count - match_count,
        misses=true_count - match_count,
        frames=sum(frame_counts),
        clips=len(frame_counts),
    )


def _count_track_lengths(tracks_by_frame: Iterable[np.ndarray]) -> np.ndarray:
    return np.bincount(np.concatenate([np.zeros(0, int), *tracks_by_frame]))


def _iterate_frames(ground_truth: TrackGroundTruth, predictions: TrackBoxes) -> Iterator[_Frame]:
    """Omits unscored ground truth, and predictions that match a distractor."""
    true_tracks = np.unique(ground_truth.boxes.ids, return_inverse=True)[1]
    predicted_tracks = np.unique(predictions.ids, return_inverse=True)[1]
    true_rows_by_frame = ground_truth.boxes.group_rows_by_frame()
    predicted_rows_by_frame = predictions.group_rows_by_frame()
    for frame in sorted({*true_rows_by_frame, *predicted_rows_by_frame}):
        true_rows = true_rows_by_frame.get(frame, np.zeros(0, int))
        predicted_rows = predicted_rows_by_frame.get(frame, np.zeros(0, int))
        ious = np.zeros((len(true_rows), len(predicted_rows)))
        if ious.size:
            boxes = ground_truth.boxes.boxes[true_rows], predictions.boxes[predicted_rows]
            ious = coco_mask.iou(*boxes, [0] * len(predicted_rows))
        rows, columns = _solve_assignment(ious * (ious >= MATCH_IOU - _EPSILON))
        # Nesting these subscripts would cost mypy minutes.
        is_distractor = ground_truth.is_distractor[true_rows]
        is_scored = ground_truth.is_scored[true_rows]
        is_kept = np.ones(len(predicted_rows), bool)
        is_kept[columns] = ~is_distractor[rows]
        true_rows, predicted_rows = true_rows[is_scored], predicted_rows[is_kept]
        ious = ious[is_scored]
        yield _Frame(true_tracks[true_rows], predicted_tracks[predicted_rows], ious[:, is_kept])


def _solve_assignment(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and columns of the best one-to-one matching, without zero-score pairs."""
    rows, columns = scipy.optimize.linear_sum_assignment(scores, maximize=True)
    is_match = scores[rows, columns] > _EPSILON
    return rows[is_match], columns[is_match]


def _compute_hota_sums(
    frames: list[_Frame], true_lengths: np.ndarray, predicted_lengths: np.ndarray
) -> np.ndarray:
    """Returns the match count and the summed association score, of shape (2, thresholds)."""
    total_lengths = true_lengths[:, None] + predicted_lengths
    soft_matches = np.zeros(total_lengths.shape)
    for true_tracks, predicted_tracks, ious in frames:
        unions = ious.sum(0) + ious.sum(1, keepdims=True) - ious
        soft_matches[np.ix_(true_tracks, predicted_tracks)] += ious / unions.clip(_EPSILON)
    alignment = soft_matches / (total_lengths - soft_matches).clip(_EPSILON)
    pair_chunks, iou_chunks = [np.zeros(0, int)], [np.zeros(0)]
    for true_tracks, predicted_tracks, ious in frames:
        rows, columns = _solve_assignment(alignment[np.ix_(true_tracks, predicted_tracks)] * ious)
        pair_chunks.append(true_tracks[rows] * len(predicted_lengths) + predicted_tracks[columns])
        iou_chunks.append(ious[rows, columns])
    matched_pairs, matched_ious = np.concatenate(pair_chunks), np.concatenate(iou_chunks)
    sums = []
    for threshold in _HOTA_THRESHOLDS:
        accepted_pairs = matched_pairs[matched_ious >= threshold - _EPSILON]
        pairs, counts = np.unique(accepted_pairs, return_counts=True)
        sums.append((counts.sum(), (counts**2 / (total_lengths.ravel()[pairs] - counts)).sum()))
    return np.array(sums).T


def _count_clear_matches(frames: list[_Frame], track_count: int) -> tuple[int, int]:
    """Returns the numbers of CLEAR matches and of identity switches."""
    last_matches, previous_frame_matches = np.full((2, track_count), -1)
    match_count = switch_count = 0
    for true_tracks, predicted_tracks, ious in frames:
        if not ious.size:
            continue
        is_continued = previous_frame_matches[true_tracks, None] == predicted_tracks
        scores = (_CONTINUATION_BONUS * is_continued + ious) * (ious >= MATCH_IOU - _EPSILON)
        rows, columns = _solve_assignment(scores)
        matched_true, matched_predicted = true_tracks[rows], predicted_tracks[columns]
        earlier_matches = last_matches[matched_true]
        match_count += len(rows)
        switch_count += int(((earlier_matches >= 0) & (earlier_matches != matched_predicted)).sum())
        previous_frame_matches[:] = -1
        last_matches[matched_true] = previous_frame_matches[matched_true] = matched_predicted
    return match_count, switch_count


def _count_identity_matches(frames: list[_Frame], shape: tuple[int, int]) -> int:
    """Returns IDTP: the matches that remain under the best fixed pairing of tracks."""
    counts = np.zeros(shape, int)
    for true_tracks, predicted_tracks, ious in frames:
        counts[np.ix_(true_tracks, predicted_tracks)] += ious >= MATCH_IOU
    return int(counts[_solve_assignment(counts)].sum())
