"""The schema of COCO files. It validates everything that does not need the images."""

import math
from collections import Counter
from typing import Annotated, Any, Self

import numpy as np
from pycocotools import mask as coco_mask
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    FiniteFloat,
    PlainValidator,
    model_validator,
)

from slotseg.datasets.instances import Instance, Rle, Segmentation
from slotseg.io.decoding import MAX_PIXELS

# A compressed RLE stores each run in 5-bit groups, offset to printable characters.
_RLE_CHARACTER_OFFSET = 48
_RLE_GROUP_BITS = 5
_RLE_CONTINUATION_BIT = 0x20
_RLE_SIGN_BIT = 0x10
_RLE_MAX_GROUPS = 7


def _parse_id(value: object) -> int | str:
    """Makes 1, 1.0 and "1" equal."""
    if isinstance(value, str):
        return int(value) if value.isascii() and value.isdigit() else value
    if isinstance(value, int | float) and value % 1 == 0:
        return int(value)
    raise ValueError("expected an integer or a string")


def _replace_empty_with_none(value: object) -> object:
    return value or None


def _check_box_size(box: tuple[float, ...]) -> tuple[float, ...]:
    if min(box[2:]) < 0:
        raise ValueError("width and height must not be negative")
    return box


def _decompress_counts(text: str) -> list[int]:
    runs: list[int] = []
    value = group_count = 0
    for character in text:
        code = ord(character) - _RLE_CHARACTER_OFFSET
        if not 0 <= code < 2 * _RLE_CONTINUATION_BIT or group_count == _RLE_MAX_GROUPS:
            raise ValueError("`counts` is not a compressed RLE string")
        value |= (code % _RLE_CONTINUATION_BIT) << (_RLE_GROUP_BITS * group_count)
        group_count += 1
        if code & _RLE_CONTINUATION_BIT:
            continue
        if code & _RLE_SIGN_BIT:
            value -= 1 << (_RLE_GROUP_BITS * group_count)
        # From the fourth run on, the value is a difference from the run before last.
        runs.append(value + runs[-2] if len(runs) > 2 else value)
        value = group_count = 0
    if group_count:
        raise ValueError("`counts` ends in the middle of a run")
    return runs


def _check_pixel_count(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit of {MAX_PIXELS // 10**6} megapixels")


class _EncodedMask(BaseModel):
    size: tuple[Annotated[int, Field(gt=0)], Annotated[int, Field(gt=0)]]
    counts: str | list[int]


def parse_rle(value: Any) -> Rle:
    """Validates an RLE whose `counts` is a list or a compressed string, and compresses it.

    Raises:
        ValueError: If it is malformed, or does not cover its declared size exactly.
    """
    mask = _EncodedMask.model_validate(value)
    height, width = mask.size
    _check_pixel_count(height, width)
    runs = _decompress_counts(mask.counts) if isinstance(mask.counts, str) else mask.counts
    if min(runs, default=0) < 0:
        raise ValueError(f"`counts` has the negative run {min(runs)}")
    if sum(runs) != height * width:
        raise ValueError(f"`counts` covers {sum(runs):,} of {height * width:,} pixels")
    return coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)


def parse_segmentation(value: Any) -> Segmentation | None:
    """Validates a COCO `segmentation`: an RLE, one polygon or a list of polygons.

    Returns:
        None if `value` is empty.

    Raises:
        ValueError: If it is malformed.
    """
    if isinstance(value, dict) and value:
        return parse_rle(value)
    if not value:
        return None
    if not isinstance(value, list):
        raise ValueError("expected an RLE or a list of polygons")
    outlines = value if isinstance(value[0], list) else [value]
    try:
        polygons = [np.array(outline, float).reshape(-1, 2) for outline in outlines]
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a polygon is not a list of x, y pairs") from None
    if not all(np.isfinite(polygon).all() for polygon in polygons):
        raise ValueError("a polygon has a coordinate that is not a finite number")
    return [polygon for polygon in polygons if len(polygon)] or None


_Id = Annotated[int | str, PlainValidator(_parse_id)]
_EmptyIsNone = BeforeValidator(_replace_empty_with_none)
_Length = Annotated[Annotated[int, Field(gt=0)] | None, _EmptyIsNone]
_Box = Annotated[
    tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat], AfterValidator(_check_box_size)
]


class CocoImageEntry(BaseModel):
    """An element of `images`."""

    id: _Id
    file_name: str = Field(min_length=1)
    height: _Length = None
    width: _Length = None
    mask_file: str | None = None
    """The label map, in the files that slotseg writes."""

    @property
    def declared_size(self) -> tuple[int, int] | None:
        """The (height, width), unless the file omits either."""
        return (self.height, self.width) if self.height and self.width else None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.declared_size:
            _check_pixel_count(*self.declared_size)
        return self


class _CvatAttributes(BaseModel):
    occluded: Any = None
    rotation: Annotated[FiniteFloat | None, _EmptyIsNone] = None


class CocoAnnotation(BaseModel):
    """An element of `annotations`, or of a results file."""

    image_id: _Id
    category_id: _Id | None = None
    segmentation: Annotated[Any, PlainValidator(parse_segmentation)] = None
    bbox: Annotated[_Box | None, _EmptyIsNone] = None
    area: Annotated[float | None, _EmptyIsNone] = None
    iscrowd: Annotated[int | None, _EmptyIsNone] = None
    attributes: _CvatAttributes | list[Any] | None = None
    score: FiniteFloat | None = None
    """The confidence of a prediction."""
    label: Any = None
    """The value in the label map, in the files that slotseg writes."""
    proposal: Any = None
    """True for a mask that the label map omits, in the files that slotseg writes."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_box(cls, fields: Any) -> Any:
        """Tools write placeholder boxes beside masks, and the mask's own box is used instead."""
        if isinstance(fields, dict) and fields.get("segmentation") not in (None, [], [[]], {}, ""):
            return fields | {"bbox": None}
        return fields

    def to_instance(self) -> Instance:
        """Returns the instance, with CVAT's `rotation` applied to its box."""
        attributes = self.attributes
        if not isinstance(attributes, _CvatAttributes):
            attributes = _CvatAttributes()
        # CVAT marks every painted mask as a crowd. Its annotations all have `occluded`.
        is_crowd = bool(self.iscrowd) and "occluded" not in attributes.model_fields_set
        box = self.bbox and _bound_rotated_box(self.bbox, attributes.rotation or 0)
        area = self.area if self.area and 0 < self.area < math.inf else 0
        return Instance(self.category_id, self.segmentation, box, is_crowd, area)


class CocoCategory(BaseModel):
    """An element of `categories`."""

    id: _Id
    name: str | int | float | None = None
    supercategory: Any = None


class CocoFile(BaseModel):
    """A COCO instances file."""

    images: list[CocoImageEntry]
    annotations: list[CocoAnnotation]
    categories: Annotated[list[CocoCategory] | None, _EmptyIsNone] = None

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        for kind, entries in ("image", self.images), ("category", self.categories or []):
            for entry_id, count in Counter(entry.id for entry in entries).items():
                if count > 1:
                    raise ValueError(f"the {kind} id {entry_id!r} is listed {count} times")
        image_ids = {image.id for image in self.images}
        for annotation in self.annotations:
            if annotation.image_id not in image_ids:
                raise ValueError(
                    f"an annotation has image_id {annotation.image_id!r}, which `images` lacks"
                )
        return self


def _bound_rotated_box(box: tuple[float, ...], degrees: float) -> tuple[float, ...]:
    """Returns the axis-aligned bounds of `box` after a rotation about its centre."""
    if not degrees:
        return box
    left, top, width, height = box
    cosine, sine = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    new_width, new_height = width * cosine + height * sine, width * sine + height * cosine
    return left + (width - new_width) / 2, top + (height - new_height) / 2, new_width, new_height
