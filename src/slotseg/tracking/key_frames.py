"""The state that takes a clip's masks from one key frame to the next."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np

from slotseg.core.segmentation import Prediction
from slotseg.core.types import Pixels
from slotseg.tracking.block_matching import ReducedFrame
from slotseg.tracking.group_splitting import split_upright_groups
from slotseg.tracking.propagation import PropagatedMasks, propagate_masks
from slotseg.tracking.reconciliation import merge_detections

# A pixel has changed if a channel differs by this much from the previous frame's.
_CHANGE_LEVEL = 40
# A change is abrupt if the changed fraction exceeds the base plus a multiple of the recent one.
_BASE_CHANGED_FRACTION = 0.002
_RECENT_CHANGE_WEIGHT = 2.5
_RECENT_CHANGE_DECAY = 0.8
_MAX_LOST_FRACTION = 0.5


class _PreviousFrame(NamedTuple):
    reduced_pixels: Pixels
    changed_fraction: np.ndarray
    """Shape (1,): a decaying maximum over the recent frames. NaN in the first frame."""


class MaskPropagator:
    """Gives each frame of one clip its masks, from the model's detections on some of them.

    Attributes:
        frame_count: The number of frames so far.
    """

    def __init__(self) -> None:
        self.frame_count = 0
        self._masks: PropagatedMasks | None = None
        self._previous: _PreviousFrame | None = None

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns the arrays from which `from_state_dict` continues the clip."""
        state = {"frame_count": np.array([self.frame_count])}
        if self._masks is None or self._previous is None:
            return state
        return state | self._masks._asdict() | self._previous._asdict()

    @classmethod
    def from_state_dict(cls, state: Mapping[str, np.ndarray]) -> Self:
        """Returns a propagator that continues from `state`."""
        propagator = cls()
        propagator.frame_count = int(state["frame_count"][0])
        if propagator.frame_count:
            propagator._masks = PropagatedMasks(*(state[key] for key in PropagatedMasks._fields))
            propagator._previous = _PreviousFrame(*(state[key] for key in _PreviousFrame._fields))
        return propagator

    def advance_frame(
        self,
        pixels: Pixels,
        detections: Prediction | None,
        detect: Callable[[], Prediction],
        refine_masks: Callable[[Prediction], Prediction],
    ) -> PropagatedMasks:
        """Propagates the masks to the next frame, and merges in any detections.

        Args:
            pixels: The frame, of shape (height, width, 3).
            detections: The model's prediction if it is a scheduled key frame, with slot 0 as the
                background.
            detect: Computes that prediction. It is called if the frame changes abruptly, or if
                propagation loses most of the objects' area.
            refine_masks: Fits translated masks to `pixels`.

        Returns:
            The frame's masks.
        """
        frame, masks, previous = ReducedFrame.from_pixels(pixels), self._masks, self._previous
        recent_fraction = np.full(1, np.nan)
        if masks is None or previous is None or masks.slot_map.shape != pixels.shape[:2]:
            detections = detections or detect()
            masks = PropagatedMasks.from_prediction(split_upright_groups(detections))
        else:
            fraction = _measure_changed_fraction(previous.reduced_pixels, frame.pixels)
            recent_fraction = np.fmax(fraction, _RECENT_CHANGE_DECAY * previous.changed_fraction)
            limit = _BASE_CHANGED_FRACTION + _RECENT_CHANGE_WEIGHT * previous.changed_fraction[0]
            masks, lost_fraction = propagate_masks(masks, previous.reduced_pixels, frame)
            if fraction > limit or lost_fraction > _MAX_LOST_FRACTION:
                detections = detections or detect()
                masks = masks._replace(supports=np.zeros_like(masks.supports))
            if detections:
                masks = merge_detections(masks, split_upright_groups(detections))
            else:
                masks = masks.refine_deformed(refine_masks)
        self._masks, self._previous = masks, _PreviousFrame(frame.pixels, recent_fraction)
        self.frame_count += 1
        return masks

    def record_track_ids(self, slot_ids: Mapping[int, int]) -> None:
        """Stores `slot_ids`, the track id of each non-empty slot of the latest frame."""
        assert self._masks is not None
        track_ids = [slot_ids.get(slot, 0) for slot in range(len(self._masks.vectors))]
        self._masks = self._masks._replace(track_ids=np.array(track_ids))


def _measure_changed_fraction(previous: Pixels, current: Pixels) -> float:
    is_changed = np.maximum(previous, current) - np.minimum(previous, current) > _CHANGE_LEVEL
    return float((is_changed[..., 0] | is_changed[..., 1] | is_changed[..., 2]).mean())
