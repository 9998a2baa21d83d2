"""Splits masks that join upright objects side by side, such as people who pass each other."""

import numpy as np
from scipy import ndimage

from slotseg.core.regions import find_object_windows
from slotseg.core.segmentation import Prediction

_SMOOTHING_WIDTH = 3
# Each side of a cut has a column of this fraction of the height, and this fraction of the area.
_MIN_PEAK_FRACTION = 0.55
_MIN_AREA_FRACTION = 0.2
# The cut column has at most this fraction of the pixels of the lower peak.
_MAX_VALLEY_FRACTION = 0.75
_MIN_NOTCH_FRACTION = 0.06
# Mean width over height: one side is a single upright object, and the other at most a pair.
_MAX_ASPECT_RATIOS = 0.4, 0.8


def split_upright_groups(prediction: Prediction) -> Prediction:
    """Cuts each mask at the valleys between its tall, narrow parts.

    Args:
        prediction: Slots with the background as slot 0.

    Returns:
        The same slots and then the parts that were cut off, which copy their slot's other fields.
    """
    slot_map = prediction.slot_map.astype(np.int32)
    sources = list(range(len(prediction.vectors)))
    pending = [(slot, slot_map[window]) for slot, window in find_object_windows(slot_map).items()]
    while pending:
        slot, region = pending.pop()
        mask = region == slot
        if column := _find_cut_column(mask):
            region[:, column:][mask[:, column:]] = len(sources)
            pending += [(slot, region[:, :column]), (len(sources), region[:, column:])]
            sources.append(sources[slot])
    return prediction._replace(
        slot_map=slot_map.astype(np.min_scalar_type(len(sources))),
        vectors=prediction.vectors[sources],
        confidences=prediction.confidences[sources],
    )


def _find_cut_column(mask: np.ndarray) -> int | None:
    """Returns the first column of the right-hand part, or None if `mask` is one object."""
    heights = ndimage.uniform_filter1d(mask.sum(0).astype(float), _SMOOTHING_WIDTH)
    peaks = np.stack([np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1]])
    areas = np.stack([heights.cumsum(), heights.sum() - heights.cumsum()])
    is_candidate = (peaks.min(0) > _MIN_PEAK_FRACTION * np.count_nonzero(mask.any(1))) & (
        areas.min(0) > _MIN_AREA_FRACTION * heights.sum()
    )
    fractions = np.where(is_candidate, heights / peaks.min(0).clip(1), 1)
    column = int(fractions.argmin())
    if fractions[column] >= _MAX_VALLEY_FRACTION:
        return None
    # The gap between an animal's legs is a valley too, but not one in the upper outline.
    tops = np.where(mask.any(0), mask.argmax(0), len(mask))
    notch_depth = tops[column] - max(tops[:column].min(), tops[column:].min())
    if notch_depth < _MIN_NOTCH_FRACTION * peaks[:, column].min():
        return None
    aspect_ratios = np.sort(areas[:, column] / peaks[:, column] ** 2)
    return column if (aspect_ratios < _MAX_ASPECT_RATIOS).all() else None
