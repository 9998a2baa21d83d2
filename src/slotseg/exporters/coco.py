"""Writes instance annotations in COCO's JSON format."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from slotseg.core.segmentation import Box
from slotseg.postprocess.polygons import mask_to_polygon

JsonObject = dict[str, Any]
_SCORE_DIGITS = 6


def write_coco(path: Path, info: JsonObject, arrays: Mapping[str, Iterable[JsonObject]]) -> None:
    """Writes a COCO file, with one array element in memory at a time.

    Args:
        path: The file to write.
        info: The `info` object.
        arrays: The elements of `categories`, `images`, `annotations` and any other array. Each
            element gets its position, from 1, as its `id`.
    """
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"info": {json.dumps(info)}')
        for name, elements in arrays.items():
            file.write(f", {json.dumps(name)}: ")
            _write_array(file, elements)
        file.write("}\n")


def build_annotation(
    image_id: int, class_id: int | None, segmentation: Any, area: int, box: Box, confidence: float
) -> JsonObject:
    """Returns an annotation without its `id`.

    Args:
        image_id: The position of the object's image, from 1.
        class_id: The category, from 1.
        segmentation: The result of `build_rle_segmentation` or `build_polygon_segmentation`.
        area: The mask's pixel count.
        box: Left, top, width and height in pixels.
        confidence: The `score`.
    """
    return {
        "image_id": image_id,
        "category_id": class_id,
        "segmentation": segmentation,
        "area": area,
        "bbox": box,
        "iscrowd": 0,
        "score": round(confidence, _SCORE_DIGITS),
    }


def build_rle_segmentation(counts: str, shape: Sequence[int]) -> JsonObject:
    """Returns the `segmentation` for compressed RLE `counts` in an image of (height, width)."""
    return {"size": shape, "counts": counts}


def build_polygon_segmentation(
    mask: np.ndarray, box: Box, shape: Sequence[int]
) -> list[list[float]]:
    """Returns the `segmentation` of a mask as a single polygon.

    Args:
        mask: Booleans of shape (box height, box width).
        box: The mask's left, top, width and height in the image.
        shape: The image's height and width.
    """
    height, width = shape
    return [mask_to_polygon(mask, box[:2]).clip(0, (width, height)).ravel().tolist()]


def _write_array(file: IO[str], elements: Iterable[JsonObject]) -> None:
    file.write("[")
    for element_id, element in enumerate(elements, 1):
        if element_id > 1:
            file.write(",")
        file.write(json.dumps({"id": element_id} | element))
    file.write("]")
