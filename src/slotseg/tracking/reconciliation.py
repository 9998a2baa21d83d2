"""Reconciles propagated masks with the detections of a key frame."""

import numpy as np
from scipy import ndimage

from slotseg.core.regions import count_label_pixels, find_object_windows, map_labels
from slotseg.core.segmentation import Prediction
from slotseg.tracking.propagation import PropagatedMasks

_MIN_LINK_IOU = 0.25
_MIN_LINK_SIMILARITY = 0.7
_MAX_SUPPORT = 2
# A detection is a fragment if it lies in a propagated mask, beside a far larger detection.
_MIN_ENCLOSED_FRACTION = 0.5
_MAX_FRAGMENT_RATIO = 0.4
# An object is missed if this much of it is background, unless a new detection is this similar.
_MIN_MISSED_FRACTION = 0.7
_REDETECTION_SIMILARITY = 0.6
# A detection is split among propagated masks that lie in it, fill it and resemble each other.
_MIN_CONTAINED_FRACTION = 0.6
_MIN_MEMBER_FRACTION = 0.2
_MIN_FILLED_FRACTION = 0.5
_MIN_MEMBER_SIMILARITY = 0.75
_MIN_MEMBER_SPEED = 1.0


def merge_detections(masks: PropagatedMasks, detections: Prediction) -> PropagatedMasks:
    """Replaces propagated masks by a key frame's detections, which inherit their motion and ids.

    Objects that earlier key frames confirmed survive if the model misses or merges them.

    Args:
        masks: The masks that were propagated to the key frame.
        detections: The model's prediction on it, with slot 0 as the background.
    """
    detections = _absorb_fragments(masks, detections)
    overlaps = _count_overlaps(masks, detections)
    sources, is_linked = _link_detections(masks, detections, overlaps)
    velocities = masks.velocities[sources] * (sources > 0)[:, None]
    velocities[0] = masks.velocities[0]
    merged = PropagatedMasks(
        detections.slot_map.astype(np.min_scalar_type(sum(overlaps.shape))),
        detections.vectors,
        detections.confidences,
        velocities,
        errors=np.zeros(len(sources)),
        supports=np.minimum(masks.supports[sources] + 1, _MAX_SUPPORT) * is_linked,
        track_ids=masks.track_ids[sources] * is_linked,
    )
    for slot in _find_missed_slots(masks, detections, overlaps, sources, is_linked):
        is_kept = (masks.slot_map == slot) & (detections.slot_map == 0)
        merged.slot_map[is_kept] = len(merged.vectors)
        merged = _append_slots(merged, masks, [slot], loses_support=True)
    for slot, window in find_object_windows(detections.slot_map).items():
        if members := _find_members(masks, overlaps, slot):
            nearest_members = _assign_to_nearest(masks.slot_map[window], members)
            mask = detections.slot_map[window] == slot
            merged.slot_map[window][mask] = len(merged.vectors) + nearest_members[mask]
            # Members that move together may be the parts of one object.
            is_rigid = np.ptp(masks.velocities[members], axis=0).max() < _MIN_MEMBER_SPEED
            merged = _append_slots(merged, masks, members, loses_support=bool(is_rigid))
    return merged


def _count_overlaps(masks: PropagatedMasks, detections: Prediction) -> np.ndarray:
    """Returns the pixel count of each pair of slots, of shape (propagated, detected)."""
    shape = len(masks.vectors), len(detections.vectors)
    pairs = masks.slot_map.astype(np.int32) * shape[1] + detections.slot_map
    return count_label_pixels(pairs, shape[0] * shape[1]).reshape(shape)


def _absorb_fragments(masks: PropagatedMasks, detections: Prediction) -> Prediction:
    """Gives a limb or other small part that the model split off back to its object."""
    overlaps = _count_overlaps(masks, detections)
    areas = overlaps.sum(0)
    is_enclosed = overlaps > _MIN_ENCLOSED_FRACTION * areas
    is_enclosed[0] = is_enclosed[:, 0] = False
    owners = np.arange(len(areas), dtype=detections.slot_map.dtype)
    for row in is_enclosed[is_enclosed.sum(1) > 1]:
        largest = (areas * row).argmax()
        owners[row & (areas < _MAX_FRAGMENT_RATIO * areas[largest])] = largest
    return detections._replace(slot_map=map_labels(detections.slot_map, owners))


def _link_detections(
    masks: PropagatedMasks, detections: Prediction, overlaps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each detection's best propagated slot or 0, and whether that choice is mutual."""
    ious = overlaps / (overlaps.sum(1, keepdims=True) + overlaps.sum(0) - overlaps).clip(1)
    ious[0] = ious[:, 0] = 0
    ious[masks.vectors @ detections.vectors.T < _MIN_LINK_SIMILARITY] = 0
    sources = ious.argmax(0)
    is_mutual = ious.argmax(1)[sources] == np.arange(len(sources))
    return sources, is_mutual & (ious.max(0) > _MIN_LINK_IOU)


def _find_missed_slots(
    masks: PropagatedMasks,
    detections: Prediction,
    overlaps: np.ndarray,
    sources: np.ndarray,
    is_linked: np.ndarray,
) -> list[int]:
    """Returns the confirmed slots of `masks` that the model found neither there nor elsewhere."""
    is_new = ~is_linked & overlaps.any(0)
    is_new[0] = False
    similarities = masks.vectors @ detections.vectors[is_new].T
    is_missed = (overlaps[:, 0] > _MIN_MISSED_FRACTION * overlaps.sum(1)) & (masks.supports > 0)
    is_missed &= ~(similarities > _REDETECTION_SIMILARITY).any(1)
    is_missed[sources[is_linked]] = False
    return np.flatnonzero(is_missed).tolist()


def _find_members(masks: PropagatedMasks, overlaps: np.ndarray, detected_slot: int) -> list[int]:
    """Returns the slots of `masks` that one detection has merged, or none if it is one object."""
    counts = overlaps[:, detected_slot]
    is_member = (counts > _MIN_MEMBER_FRACTION * counts.sum()) & (masks.supports > 0)
    is_member[is_member] = counts[is_member] > _MIN_CONTAINED_FRACTION * overlaps[is_member].sum(1)
    is_member[0] = False
    if is_member.sum() < 2 or counts[is_member].sum() < _MIN_FILLED_FRACTION * counts.sum():
        return []
    # The parts of one object differ from each other more than the objects of one class do.
    embeddings = masks.vectors[is_member]
    if (embeddings @ embeddings.T).min() < _MIN_MEMBER_SIMILARITY:
        return []
    return np.flatnonzero(is_member).tolist()


def _assign_to_nearest(slot_map: np.ndarray, slots: list[int]) -> np.ndarray:
    """Returns, for each pixel of `slot_map`, the index of the nearest of the ascending `slots`."""
    indices = ndimage.distance_transform_edt(
        ~np.isin(slot_map, slots), return_distances=False, return_indices=True
    )
    return np.searchsorted(slots, slot_map[tuple(indices)])


def _append_slots(
    merged: PropagatedMasks, masks: PropagatedMasks, slots: list[int], loses_support: bool
) -> PropagatedMasks:
    """Returns `merged` with the rows of `masks` at `slots` after its own."""
    masks = masks._replace(supports=masks.supports - loses_support)
    columns = zip(merged[1:], masks[1:], strict=True)
    return PropagatedMasks(
        merged.slot_map, *(np.concatenate([new, old[slots]]) for new, old in columns)
    )
