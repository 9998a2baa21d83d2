"""Detects, without labels, that a slot model has stopped separating objects."""

from itertools import combinations

import numpy as np

from slotseg.core.errors import format_option, format_setting
from slotseg.core.types import Labels, Pixels, resize_labels
from slotseg.evaluation.segmentation import compute_adjusted_rand_index, count_label_pairs

_THUMBNAIL_SIZE = 48
_STATIC_MASK_ARI = 0.6
_SAME_VIEW_CORRELATION = 0.7
_MIN_PAIR_COUNT = 3
_MIN_ACTIVE_SLOT_FRACTION = 0.002
_DOMINANT_SEGMENT_FRACTION = 0.97


def check_collapse(samples: list[tuple[Pixels, Labels]], slot_count: int) -> list[str]:
    """Looks for one dominant segment, unused slots, and masks that ignore the image.

    Args:
        samples: Images with their predicted label maps.
        slot_count: How many slots the model has.

    Returns:
        A message with a remedy for each symptom. Empty if there is none.
    """
    size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
    thumbnails = [resize_labels(pixels.mean(2), *size).ravel() for pixels, _ in samples]
    label_maps = [resize_labels(labels, *size).ravel() for _, labels in samples]
    areas = [np.bincount(labels) / labels.size for labels in label_maps]
    raise_threshold = f"Raise the threshold ({format_setting('prior.threshold', 0.5)})"
    if np.mean([fractions.max() for fractions in areas]) > _DOMINANT_SEGMENT_FRACTION:
        return [
            f"One segment covers nearly all of each image. {raise_threshold}, or crop closer if "
            "the objects are very small."
        ]
    findings = []
    active_count = np.mean([(fractions >= _MIN_ACTIVE_SLOT_FRACTION).sum() for fractions in areas])
    if active_count < slot_count / 2:
        fewer_slots = format_option("slots", max(2, round(active_count) + 1))
        findings.append(
            f"Only {active_count:.1f} of {slot_count} slots are in use. {raise_threshold}, or use "
            f"fewer ({fewer_slots})."
        )
    # Frames of a fixed camera should have similar masks, so only dissimilar images are compared.
    agreements = [
        compute_adjusted_rand_index(count_label_pairs(label_maps[first], label_maps[second])[0])
        for first, second in combinations(range(len(samples)), 2)
        if _compute_correlation(thumbnails[first], thumbnails[second]) < _SAME_VIEW_CORRELATION
    ]
    if len(agreements) >= _MIN_PAIR_COUNT and np.mean(agreements) > _STATIC_MASK_ARI:
        findings.append(
            f"The masks barely change between dissimilar images (ARI {np.mean(agreements):.2f}): "
            "slots bind to positions, not objects. Train with a prior, for longer, or on more "
            "images."
        )
    return findings


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    scale = first.std() * second.std()
    return float(np.mean((first - first.mean()) * second) / scale) if scale else 1.0
