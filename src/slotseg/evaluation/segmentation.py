"""FG-ARI, mBO and mIoU, from one contingency table for each image."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from slotseg.core.errors import SlotsegError
from slotseg.core.types import IGNORED, Labels


class ImageScores(NamedTuple):
    """The scores of one image or clip. The first three are percentages."""

    fg_ari: float
    mbo: float
    miou: float
    segments: float


class SegmentationScores(NamedTuple):
    """Means over the `images` that have an object. The first three are percentages."""

    fg_ari: float
    mbo: float
    miou: float
    segments: float
    images: int
    protocol: str


class ContingencyTable:
    """Pixel counts for each pair of a ground-truth label and a predicted label.

    Args:
        frames: Pairs of ground-truth and predicted label maps. A label denotes the same object in
            every frame.
    """

    def __init__(self, *frames: tuple[Labels, Labels]) -> None:
        self._counts: Counter[tuple[int, int]] = Counter()
        for frame in frames:
            self.add_frame(*frame)

    def add_frame(self, ground_truth: Labels, predicted: Labels) -> None:
        """Adds the pixels of two label maps of equal shape."""
        counts, true_labels, predicted_labels = count_label_pairs(ground_truth, predicted)
        for row, column in zip(*np.nonzero(counts), strict=True):
            pair = int(true_labels[row]), int(predicted_labels[column])
            self._counts[pair] += int(counts[row, column])

    def compute_overlaps(self, min_label: int = 1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compares each ground-truth segment with each predicted one, without `IGNORED` pixels.

        Args:
            min_label: The lowest ground-truth label that gets a row. 0 includes the background.

        Returns:
            Intersections and IoUs of shape (objects, segments), and the label of each column.
        """
        pairs = np.array(list(self._counts))
        true_labels, rows = np.unique(pairs[:, 0], return_inverse=True)
        predicted_labels, columns = np.unique(pairs[:, 1], return_inverse=True)
        counts = np.zeros((len(true_labels), len(predicted_labels)), np.int64)
        counts[rows, columns] = list(self._counts.values())
        intersections = counts[true_labels >= min_label]
        predicted_areas = counts[true_labels != IGNORED].sum(0)
        rows, columns = np.nonzero(intersections)
        shared = intersections[rows, columns]
        ious = np.zeros(intersections.shape)
        ious[rows, columns] = shared / (
            intersections.sum(1)[rows] + predicted_areas[columns] - shared
        )
        return intersections, ious, predicted_labels

    def compute_scores(self, miou_includes_background: bool = False) -> ImageScores | None:
        """Returns the scores, or None if the ground truth has no object.

        Args:
            miou_includes_background: Selects CLEVRTex's mIoU, which matches the background too and
                divides by the larger of the two segment counts.
        """
        intersections, ious, predicted_labels = self.compute_overlaps()
        if not len(intersections):
            return None
        if miou_includes_background:
            _, all_ious, _ = self.compute_overlaps(min_label=0)
            miou = _sum_matched_ious(all_ious) / max(len(all_ious), all_ious.any(0).sum())
        else:
            miou = _sum_matched_ious(ious) / len(ious)
        return ImageScores(
            fg_ari=100 * compute_adjusted_rand_index(intersections),
            mbo=100 * float(ious.max(1).mean()),
            miou=100 * float(miou),
            segments=len(predicted_labels),
        )


def score_image(ground_truth: Labels, predicted: Labels) -> ImageScores | None:
    """Scores two label maps of equal shape. Returns None if `ground_truth` has no object."""
    return ContingencyTable((ground_truth, predicted)).compute_scores()


def relabel_sequentially(labels: Labels) -> Labels:
    """Numbers the positive labels from 1 without gaps, and sets all others to 0."""
    objects = labels.clip(0)
    return np.searchsorted(np.union1d(objects, [0]), objects)


def average_scores(scores: Iterable[ImageScores | None], protocol: str) -> SegmentationScores:
    """Averages the scores that are not None, under the protocol named `protocol`.

    Raises:
        SlotsegError: If all are None.
    """
    valid_scores = [score for score in scores if score is not None]
    if not valid_scores:
        raise SlotsegError("No image has an annotated object. Check the masks or annotations.")
    fg_ari, mbo, miou, segments = np.mean(valid_scores, axis=0).tolist()
    return SegmentationScores(fg_ari, mbo, miou, segments, len(valid_scores), protocol)


def count_label_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns the contingency matrix of two label arrays, and its row and column labels."""
    row_labels, column_labels = np.unique(first), np.unique(second)
    shape = len(row_labels), len(column_labels)
    cells = np.searchsorted(row_labels, first) * shape[1] + np.searchsorted(column_labels, second)
    counts = np.bincount(cells.ravel(), minlength=shape[0] * shape[1])
    return counts.reshape(shape), row_labels, column_labels


def compute_adjusted_rand_index(counts: np.ndarray) -> float:
    """Returns the ARI of a contingency matrix. Equal partitions give 1, as in scikit-learn."""
    joint_pairs, all_pairs = _count_pixel_pairs(counts), _count_pixel_pairs(counts.sum())
    row_pairs, column_pairs = _count_pixel_pairs(counts.sum(1)), _count_pixel_pairs(counts.sum(0))
    if joint_pairs == row_pairs == column_pairs:
        return 1.0
    chance = row_pairs * column_pairs
    numerator = 2 * (joint_pairs * all_pairs - chance)
    return numerator / ((row_pairs + column_pairs) * all_pairs - 2 * chance)


def _count_pixel_pairs(counts: np.ndarray) -> int:
    # Python integers, because products of these sums overflow 64 bits at a few megapixels.
    return sum(count * (count - 1) for count in np.extract(counts, counts).tolist())


def _sum_matched_ious(ious: np.ndarray) -> float:
    return ious[scipy.optimize.linear_sum_assignment(ious, maximize=True)].sum()
