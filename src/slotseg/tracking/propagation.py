"""Moves and scales masks from one frame to the next."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from slotseg.core.regions import find_object_windows, map_labels
from slotseg.core.segmentation import Prediction
from slotseg.core.types import Pixels, resize_labels
from slotseg.tracking.block_matching import ReducedFrame, match_points, match_scales, sample_points

_BACKGROUND_SAMPLE_STRIDE = 8
_BACKGROUND_AREA_FRACTION = 1 / 16
# On a uniform background, any shift that avoids the moving objects gains a little.
_MIN_BACKGROUND_GAIN = 0.03
# Above the first cost, the search is repeated with a larger range. Above the second, it fails.
_RETRY_COST = 0.5
_MAX_MATCH_COST = 0.85
_RETRY_AREA_FACTOR = 9
_MAX_RIGID_ERROR = 0.2
# Above this cost a mask may have left its object, so the next key frame must confirm it.
_MAX_RELIABLE_COST = 0.4


class PropagatedMasks(NamedTuple):
    """The slots of one frame, with slot 0 as the background. `Prediction` has the first fields."""

    slot_map: np.ndarray
    vectors: np.ndarray
    confidences: np.ndarray
    velocities: np.ndarray
    """(x, y) in pixels a frame. An object's is relative to the background's."""
    errors: np.ndarray
    """The sum of each object's match costs since it was last drawn. It grows with deformation."""
    supports: np.ndarray
    """The number of key frames that each object may lack before it is dropped."""
    track_ids: np.ndarray
    """The track that each slot continues, or 0."""

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> Self:
        """Starts a shot with `prediction`, whose background is slot 0."""
        slot_count = len(prediction.vectors)
        return cls(
            *prediction[:3],
            velocities=np.zeros((slot_count, 2)),
            errors=np.zeros(slot_count),
            supports=np.zeros(slot_count, int),
            track_ids=np.zeros(slot_count, int),
        )

    def refine_deformed(self, refine_masks: Callable[[Prediction], Prediction]) -> Self:
        """Returns a copy with `refine_masks` applied to the slots that no longer fit rigidly."""
        is_deformed = self.errors > _MAX_RIGID_ERROR
        if not is_deformed.any():
            return self
        deformed_map = self.slot_map * map_labels(self.slot_map, is_deformed)
        refined_map = refine_masks(self.to_prediction()._replace(slot_map=deformed_map)).slot_map
        slot_map = np.where(refined_map, refined_map, self.slot_map - deformed_map)
        return self._replace(slot_map=slot_map, errors=self.errors * ~is_deformed)

    def to_prediction(self) -> Prediction:
        """Returns the slots without their motion."""
        return Prediction(self.slot_map, self.vectors, self.confidences, 0)


def propagate_masks(
    masks: PropagatedMasks, previous: Pixels, current: ReducedFrame
) -> tuple[PropagatedMasks, float]:
    """Moves and scales each mask to the next frame, and empties those that match nowhere in it.

    Args:
        masks: The slots of the previous frame.
        previous: The pixels of that frame's `ReducedFrame`.
        current: The next frame, of the same size.

    Returns:
        The new masks, and the fraction of the objects' area that was emptied.
    """
    source_map, velocities = masks.slot_map, masks.velocities.copy()
    velocities[0] = _estimate_background_shift(masks, previous, current)
    crops = {
        slot: (source_map[window] == slot, (window[1].start, window[0].start))
        for slot, window in find_object_windows(source_map).items()
    }
    slot_map = np.zeros_like(source_map)
    if not crops:
        return masks._replace(velocities=velocities), 0
    slots = list(crops)
    points = np.stack([sample_points(*crop) for crop in crops.values()])
    areas = np.array([np.count_nonzero(mask) for mask, _ in crops.values()])
    predicted_shifts = velocities[slots] + velocities[0]
    shifts, costs, _ = match_points(previous, current, points, areas, predicted_shifts)
    if len(rows := np.flatnonzero(costs > _RETRY_COST)):
        retry_areas = _RETRY_AREA_FACTOR * areas[rows]
        retry = match_points(previous, current, points[rows], retry_areas, predicted_shifts[rows])
        is_better = retry.costs < _RETRY_COST / 2
        shifts[rows[is_better]], costs[rows[is_better]] = (
            retry.shifts[is_better],
            retry.costs[is_better],
        )
    velocities[slots] = shifts - velocities[0]
    scales = match_scales(previous, current, points, shifts)
    # An occluded object matches worse than its occluder, which is painted over it.
    for row in np.argsort(-costs, kind="stable"):
        if costs[row] <= _MAX_MATCH_COST:
            mask, origin = _scale_mask(*crops[slots[row]], points[row].mean(0), scales[row])
            left, top = np.rint(origin + shifts[row]).astype(int).tolist()
            _paint_mask(slot_map, mask, left, top, slots[row])
    errors, supports = masks.errors.copy(), masks.supports.copy()
    errors[slots] += costs
    supports[slots] *= costs < _MAX_RELIABLE_COST
    masks = masks._replace(
        slot_map=slot_map, velocities=velocities, errors=errors, supports=supports
    )
    return masks, float(np.average(costs > _MAX_MATCH_COST, weights=areas))


def _estimate_background_shift(
    masks: PropagatedMasks, previous: Pixels, current: ReducedFrame
) -> np.ndarray:
    """Returns the background's (x, y) shift, which is 0 unless its texture shows another."""
    stride = _BACKGROUND_SAMPLE_STRIDE
    is_background = ndimage.minimum_filter(masks.slot_map[::stride, ::stride] == 0, 3)
    if not is_background.any():
        return np.zeros(2)
    points = stride * sample_points(is_background, (0, 0))[None]
    area = np.array([_BACKGROUND_AREA_FRACTION * masks.slot_map.size])
    shifts, costs, static_costs = match_points(
        previous, current, points, area, masks.velocities[:1]
    )
    return shifts[0] * (static_costs[0] - costs[0] > _MIN_BACKGROUND_GAIN)


def _scale_mask(
    mask: np.ndarray, origin: tuple[int, int], center: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `mask` and its corner `origin` (x, y), after scaling about `center` (x, y)."""
    if scale != 1:
        mask = resize_labels(mask, round(scale * len(mask)), round(scale * mask.shape[1]))
    return mask, center + scale * (origin - center)


def _paint_mask(slot_map: np.ndarray, mask: np.ndarray, left: int, top: int, slot: int) -> None:
    """Paints the part of `mask`, with its corner at (`left`, `top`), that lies in `slot_map`."""
    mask = mask[max(0, -top) :, max(0, -left) :]
    window = slot_map[max(0, top) :, max(0, left) :][: len(mask), : mask.shape[1]]
    window[mask[: len(window), : window.shape[1]]] = slot
