"""Class-agnostic mask AP50, precision, recall and count accuracy, with no cap on detections."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from slotseg.evaluation.segmentation import ContingencyTable

MATCH_IOU = 0.5
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


class DetectionScores(NamedTuple):
    """Percentages."""

    ap50: float
    recall: float
    count_within_one: float
    precision: float


class ImageMatches(NamedTuple):
    """The outcome of matching one image's detections with its ground truth."""

    ground_truth_count: int
    detections: list[tuple[float, bool]]
    """The confidence of each detection, and whether it is a true positive."""


def match_segments(
    table: ContingencyTable, confidences: Mapping[int, float], ignorable: Container[int] = ()
) -> ImageMatches:
    """Matches predicted segments with ground-truth objects.

    Args:
        table: The pixel counts of one image.
        confidences: The confidence of each predicted label that is an object.
        ignorable: The predicted labels that are dropped if unmatched, not counted as false.
    """
    _, ious, labels = table.compute_overlaps()
    confidences_by_column = {
        column: confidences[label]
        for column, label in enumerate(labels.tolist())
        if label in confidences
    }
    crowd_overlaps = np.array([[label in ignorable for label in labels.tolist()]], float)
    return match_overlaps(ious, confidences_by_column, crowd_overlaps)


def match_overlaps(
    ious: np.ndarray, confidences: Mapping[int, float], crowd_overlaps: np.ndarray
) -> ImageMatches:
    """Matches greedily: in descending confidence, each detection takes the best free object.

    Args:
        ious: Of shape (objects, segments).
        confidences: The confidence of each column that is a detection.
        crowd_overlaps: The fraction of each segment inside each crowd, (crowds, segments).
    """
    is_free, detections = np.ones(len(ious), bool), []
    for column in sorted(confidences, key=lambda column: -confidences[column]):
        candidates = ious[:, column] * is_free
        is_match = bool(candidates.max(initial=0) >= MATCH_IOU)
        if is_match:
            is_free[candidates.argmax()] = False
        if is_match or crowd_overlaps[:, column].max(initial=0) < MATCH_IOU:
            detections.append((confidences[column], is_match))
    return ImageMatches(len(ious), detections)


def score_detections(images: list[ImageMatches]) -> DetectionScores:
    """Pools the matches of all images, including images without objects.

    AP is interpolated at 101 recall thresholds, as in COCO.
    """
    detections = [detection for image in images for detection in image.detections]
    detections.sort(key=lambda detection: -detection[0])
    true_positives = np.cumsum([is_match for _, is_match in detections])
    recalls = true_positives / max(1, sum(image.ground_truth_count for image in images))
    precisions = np.append(true_positives / np.arange(1, len(detections) + 1), 0)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    count_errors = [abs(image.ground_truth_count - len(image.detections)) for image in images]
    return DetectionScores(
        ap50=100 * float(envelope[np.searchsorted(recalls, _RECALL_THRESHOLDS)].mean()),
        recall=100 * float(recalls.max(initial=0)),
        count_within_one=100 * float(np.mean(np.less_equal(count_errors, 1))),
        precision=100 * float(true_positives.max(initial=0) / max(1, len(detections))),
    )
