"""The editable masks and classes of one image."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from slotseg.core.segmentation import compute_box, crop_to_box

USER_CONFIDENCE = 1.0
"""The confidence of an object that the user added or corrected."""

# A stroke of this radius covers every pixel that it crosses, so it disconnects a mask.
_SPLIT_RADIUS = 0.75
_MIN_PIECE_FRACTION = 0.02
# An added object replaces one of which it leaves less than this fraction.
_MIN_REMAINING_FRACTION = 0.3

Point = tuple[float, float]
"""Image coordinates (x, y). The center of the top left pixel is (0.5, 0.5)."""


class ObjectInfo(NamedTuple):
    """An object's class, as one of `ClassModel.class_keys`, and its confidence from 0 to 1."""

    class_key: str
    confidence: float


class ImageAnnotation:
    """A label map and its objects. Every method keeps the two consistent.

    Attributes:
        labels: Object ids of shape (height, width), with 0 for the background.
        objects: The objects by id.
    """

    def __init__(self, labels: np.ndarray, objects: dict[int, ObjectInfo]) -> None:
        self.labels = labels.astype(np.int32)
        self.objects = dict(objects)

    def add_object(self, mask: np.ndarray, class_key: str) -> int:
        """Adds an object on top of the others, and removes those that it mostly covers.

        Args:
            mask: Booleans of shape (height, width), not all false.
            class_key: The object's class.

        Returns:
            The new object's id.
        """
        object_id = self._create_object(class_key)
        covered_ids, covered_areas = np.unique(self.labels[mask], return_counts=True)
        self.labels[mask] = object_id
        for covered_id, covered_area in zip(covered_ids.tolist(), covered_areas, strict=True):
            if covered_id == 0:
                continue
            remaining_area = np.count_nonzero(self.labels == covered_id)
            if remaining_area < _MIN_REMAINING_FRACTION * (remaining_area + covered_area):
                self.delete_objects([covered_id])
        return object_id

    def paint_mask(self, mask: np.ndarray, object_id: int) -> None:
        """Assigns the pixels of `mask`, of shape (height, width), to `object_id`. 0 erases them."""
        covered_ids = np.unique(self.labels[mask]).tolist()
        self.labels[mask] = object_id
        if object_id:
            self._mark_corrected(object_id)
        for covered_id in covered_ids:
            if covered_id and not (self.labels == covered_id).any():
                del self.objects[covered_id]

    def delete_objects(self, object_ids: Collection[int]) -> None:
        """Turns the objects with `object_ids` into background."""
        self.labels[np.isin(self.labels, list(object_ids))] = 0
        for object_id in set(object_ids):
            del self.objects[object_id]

    def merge_objects(self, object_ids: Collection[int]) -> int:
        """Merges the objects with `object_ids` into the largest of them, and returns its id."""
        mask = np.isin(self.labels, list(object_ids))
        merged_ids, areas = np.unique(self.labels[mask], return_counts=True)
        target_id = int(merged_ids[areas.argmax()])
        self.paint_mask(mask, target_id)
        return target_id

    def split_object(self, object_id: int, points: Sequence[Point]) -> list[int]:
        """Splits an object along the polyline `points`, without losing a pixel.

        Returns:
            The ids of the pieces, largest first. The largest keeps `object_id`. The list is empty
            if the polyline does not cut through the object.
        """
        box = compute_box(self.labels == object_id)
        labels = crop_to_box(self.labels, box)
        mask = labels == object_id
        local_points = [(x - box[0], y - box[1]) for x, y in points]
        stroke = rasterize_stroke(local_points, _SPLIT_RADIUS, mask.shape) & mask
        components, _ = ndimage.label(mask & ~stroke)
        areas = np.bincount(components.ravel())
        seeds = [
            component
            for component in np.unique(components[ndimage.binary_dilation(stroke)]).tolist()
            if component and areas[component] >= _MIN_PIECE_FRACTION * mask.sum()
        ]
        if len(seeds) < 2:
            return []
        seeds.sort(key=lambda component: -areas[component])
        nearest_indices = ndimage.distance_transform_edt(
            ~np.isin(components, seeds), return_distances=False, return_indices=True
        )
        nearest_seeds = components[tuple(nearest_indices)]
        self._mark_corrected(object_id)
        piece_ids = [object_id]
        for seed in seeds[1:]:
            piece_ids.append(self._create_object(self.objects[object_id].class_key))
            labels[mask & (nearest_seeds == seed)] = piece_ids[-1]
        return piece_ids

    def set_class(self, object_ids: Collection[int], class_key: str) -> None:
        """Assigns the class `class_key` to the objects with `object_ids`."""
        for object_id in object_ids:
            self.objects[object_id] = ObjectInfo(class_key, USER_CONFIDENCE)

    def _create_object(self, class_key: str) -> int:
        object_id = max(self.objects, default=0) + 1
        self.objects[object_id] = ObjectInfo(class_key, USER_CONFIDENCE)
        return object_id

    def _mark_corrected(self, object_id: int) -> None:
        self.objects[object_id] = self.objects[object_id]._replace(confidence=USER_CONFIDENCE)


def rasterize_stroke(points: Sequence[Point], radius: float, shape: Sequence[int]) -> np.ndarray:
    """Returns booleans of `shape`: the pixels whose center is within `radius` of a polyline.

    Args:
        points: The polyline's vertices, at least one. They may be outside the image.
        radius: In pixels.
        shape: The image's (height, width).
    """
    mask = np.zeros(shape, bool)
    size = shape[1], shape[0]
    for start, end in pairwise(np.array([points[0], *points], float)):
        left, top = np.floor(np.minimum(start, end) - radius).clip(0, size).astype(int)
        right, bottom = np.ceil(np.maximum(start, end) + radius).clip(0, size).astype(int)
        x = np.arange(left, right) + 0.5 - start[0]
        y = np.arange(top, bottom)[:, None] + 0.5 - start[1]
        step_x, step_y = end - start
        fractions = ((x * step_x + y * step_y) / max(step_x**2 + step_y**2, 1e-12)).clip(0, 1)
        distances = np.hypot(x - fractions * step_x, y - fractions * step_y)
        mask[top:bottom, left:right] |= distances <= radius
    return mask
