"""Rasterises the polygons, RLEs and boxes of the COCO and YOLO readers."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from slotseg.core.errors import SlotsegError
from slotseg.core.types import IGNORED, Labels, Pixels
from slotseg.datasets.base import Annotation, LabelledObject, Sample, check_annotation_size
from slotseg.io.images import read_image

Rle = dict[str, Any]
"""A pycocotools run-length encoding, with `size` and compressed `counts`."""
Segmentation = Rle | list[np.ndarray]
"""An RLE, or polygons of shape (vertices, 2) whose union is the mask."""

# pycocotools allocates about 100 bytes per pixel of outline, and does not check the allocation.
_MAX_OUTLINE_PIXELS = 4_000_000
_MAX_COORDINATE_IN_IMAGE_SIZES = 10
_DUPLICATE_BOX_IOU = 0.7


class Instance(NamedTuple):
    """One validated annotation."""

    category: int | str | None
    segmentation: Segmentation | None
    box: Sequence[float] | None = None
    """Left, top, width and height. Used only if `segmentation` is None."""
    is_crowd: bool = False
    area: float = 0
    """The declared area in pixels, or 0."""


class AnnotatedImage:
    """An image file and its instances, which are rasterised only at the image's decoded size.

    Args:
        path: The image file.
        instances: Its annotations.
        annotation_path: The file that holds them, for error messages.
        get_class_name: Returns the name of a category.
        declared_size: The (height, width) that the annotation file declares, if any.
        is_normalized: Whether coordinates are fractions of the image size, not pixels.
    """

    def __init__(
        self,
        path: Path,
        instances: Sequence[Instance],
        annotation_path: Path,
        get_class_name: Callable[[Any], str],
        declared_size: tuple[int, int] | None = None,
        is_normalized: bool = False,
    ) -> None:
        self._path = path
        self._masks = [instance for instance in instances if instance.segmentation]
        self._boxes = [
            instance for instance in instances if not instance.segmentation and instance.box
        ]
        self._description = f"{path.name} (annotated in {annotation_path})"
        self._get_class_name = get_class_name
        self._declared_size = declared_size
        self._is_normalized = is_normalized
        self._decoded_size: tuple[int, ...] | None = None

    def to_sample(self, name: str) -> Sample:
        """Returns the sample called `name` that reads through this object."""
        return Sample(
            name,
            self._read_image,
            self._render_ground_truth,
            self._path,
            read_objects=self._list_objects,
            read_box_mask=self._render_box_mask if self._boxes else None,
        )

    def list_annotations(self) -> list[Annotation]:
        """Returns pycocotools annotations. A box without a mask becomes a crowd region."""
        rles = self._encode_masks()
        annotations = [
            build_annotation(rle, instance.is_crowd, instance.area)
            for instance, rle in zip(self._masks, rles, strict=True)
        ]
        for _, box in self._list_boxes(rles):
            annotations.append(build_annotation(encode_box(box, self._size), is_crowd=True))
        return annotations

    def _read_image(self) -> Pixels:
        pixels = read_image(self._path)
        self._decoded_size = pixels.shape[:2]
        return pixels

    @cached_property
    def _size(self) -> tuple[int, ...]:
        size = self._decoded_size or self._read_image().shape[:2]
        if self._declared_size:
            check_annotation_size(self._description, self._declared_size, size)
        return size

    @property
    def _scale(self) -> np.ndarray:
        """The factors that convert (x, y) to pixels."""
        return np.array(self._size[::-1] if self._is_normalized else (1, 1))

    def _encode_masks(self) -> list[Rle]:
        size, rles = self._size, []
        for instance in self._masks:
            segmentation: Any = instance.segmentation
            if isinstance(segmentation, list):
                segmentation = [polygon * self._scale for polygon in segmentation]
            rles.append(encode_segmentation(segmentation, size, self._description))
        return rles

    def _list_boxes(self, rles: list[Rle]) -> list[tuple[Instance, list[float]]]:
        """Returns the non-empty boxes in pixels, without those that repeat a mask's box.

        Label Studio exports an imported object as both a polygon and a box.
        """
        pairs = zip(self._masks, rles, strict=True)
        mask_boxes = np.array([coco_mask.toBbox(rle) for mask, rle in pairs if not mask.is_crowd])
        boxes = []
        for instance in self._boxes:
            box = np.array(instance.box, float) * np.tile(self._scale, 2)
            _check_coordinates(box, self._size, self._description)
            ious = coco_mask.iou(mask_boxes, box[None], [0]) if len(mask_boxes) else 0
            if box[2:].min() > 0 and np.max(ious) < _DUPLICATE_BOX_IOU:
                boxes.append((instance, box.tolist()))
        return boxes

    def _render_box_mask(self) -> np.ndarray:
        mask = np.zeros(self._size, bool)
        for _, box in self._list_boxes(self._encode_masks()):
            mask |= coco_mask.decode(encode_box(box, self._size)) > 0
        return mask

    def _render_ground_truth(self) -> Labels:
        pairs = zip(self._masks, self._encode_masks(), strict=True)
        labels = render_label_map([rle for mask, rle in pairs if not mask.is_crowd], self._size)
        if self._boxes:
            labels[self._render_box_mask() & (labels == 0)] = IGNORED
        return labels

    def _list_objects(self) -> list[LabelledObject]:
        rles = self._encode_masks()
        objects = [
            LabelledObject.from_rle(self._get_class_name(mask.category), rle, mask.is_crowd)
            for mask, rle in zip(self._masks, rles, strict=True)
            if coco_mask.area(rle)
        ]
        for instance, box in self._list_boxes(rles):
            name = self._get_class_name(instance.category)
            objects.append(LabelledObject(name, box, is_crowd=instance.is_crowd))
        return objects


def build_annotation(rle: Rle, is_crowd: bool = False, area: float = 0) -> Annotation:
    """Returns a pycocotools annotation. An `area` of 0 is replaced by the mask's pixel count."""
    return {"segmentation": rle, "area": area or float(coco_mask.area(rle)), "iscrowd": is_crowd}


def encode_box(box: Sequence[float], size: Sequence[int]) -> Rle:
    """Returns the RLE of a filled (left, top, width, height) box in an image of `size`."""
    return coco_mask.frPyObjects(np.array([box], float), *size)[0]


def encode_segmentation(segmentation: Segmentation, size: Sequence[int], image_name: str) -> Rle:
    """Converts a validated segmentation to an RLE.

    Args:
        segmentation: An RLE, or polygons in pixels. Polygons of under three vertices are empty.
        size: The image's (height, width).
        image_name: The image, for error messages.

    Raises:
        SlotsegError: If an RLE has another size, or a polygon is out of range or too long.
    """
    if isinstance(segmentation, dict):
        check_annotation_size(image_name, segmentation["size"], size)
        return segmentation
    outline_length = 0.0
    for polygon in segmentation:
        _check_coordinates(polygon, size, image_name)
        outline_length += np.abs(polygon - np.roll(polygon, 1, axis=0)).max(1, initial=0).sum()
    if outline_length > _MAX_OUTLINE_PIXELS:
        raise SlotsegError(
            f"A polygon of {image_name} is {outline_length:,.0f} pixels long, past the limit of "
            f"{_MAX_OUTLINE_PIXELS:,}. Export it as an RLE."
        )
    polygons = [polygon.ravel() for polygon in segmentation if len(polygon) >= 3]
    if not polygons:
        return coco_mask.frPyObjects({"size": list(size), "counts": [size[0] * size[1]]}, *size)
    return coco_mask.merge(coco_mask.frPyObjects(polygons, *size))


def render_label_map(rles: Sequence[Rle], size: Sequence[int]) -> Labels:
    """Returns a label map of `size` in which mask n has label n + 1.

    Instances have no depth order, so a pixel in several masks is `IGNORED`.
    """
    labels = np.zeros(size, np.int32)
    for label, rle in enumerate(rles, start=1):
        left, top, width, height = coco_mask.toBbox(rle).astype(int)
        region = np.s_[top : top + height, left : left + width]
        mask, crop = coco_mask.decode(rle)[region] > 0, labels[region]
        crop[mask] = np.where(crop[mask] == 0, label, IGNORED)
    return labels


def _check_coordinates(coordinates: np.ndarray, size: Sequence[int], image_name: str) -> None:
    magnitude = np.abs(coordinates).max(initial=0)
    if not magnitude <= _MAX_COORDINATE_IN_IMAGE_SIZES * max(size):
        raise SlotsegError(
            f"An annotation of {image_name} has a coordinate of magnitude {magnitude:g}, far "
            f"outside the {size[1]}x{size[0]} image. Export the annotations again."
        )
