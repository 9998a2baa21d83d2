"""The reduced copy, outlines and object crops by which the page shows one image."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from slotseg.core.drawing import downscale_image, downscale_with_labels
from slotseg.core.palette import get_label_colors
from slotseg.core.regions import find_object_windows
from slotseg.core.segmentation import Box, Segment, Segmentation, crop_to_box
from slotseg.core.types import Labels, Pixels
from slotseg.editing.decisions import to_percentage
from slotseg.io.sources import subsample_indices
from slotseg.pipeline.renderer import Product
from slotseg.postprocess.polygons import trace_pixel_boundaries
from slotseg.reporting.rendering import encode_data_url, encode_webp

_PREVIEW_SIZE = 512
_CROP_SIZE = 120
_SCENE_SIZE = 720
_MAX_CROPS = 24
_SURROUND_BRIGHTNESS = 0.4
_MIN_CROP_PEAK = 160
_MAX_CROP_GAIN = 5
# If the typical object of a dense image would be under half this many preview pixels wide, the
# preview shows a part of the image in which it has this width.
_LEGIBLE_OBJECT_SIZE = 16

Preview = dict[str, Any]
"""The JSON object that the page's scripts read. `objects` has one JSON object for each object."""


def render_preview(pixels: Pixels, result: Segmentation) -> Preview:
    """Renders an image's preview. The caller adds `class_key` and `typicality` to its objects.

    Args:
        pixels: The image, of shape (height, width, 3).
        result: Its objects.
    """
    height, width = result.labels.shape
    box = _select_preview_box(result.objects, (height, width))
    window = box or (0, 0, width, height)
    small_pixels, small_labels = downscale_with_labels(
        crop_to_box(pixels, window), crop_to_box(result.labels, window), _PREVIEW_SIZE
    )
    paths = trace_outlines(small_labels)
    crops = {
        segment.id: encode_data_url(render_object_crop(pixels, result.labels, segment))
        for segment in select_cropped_objects(result.objects)
    }
    return {
        "url": encode_data_url(Image.fromarray(small_pixels)),
        "width": small_labels.shape[1],
        "height": small_labels.shape[0],
        "is_cropped": box is not None,
        "object_count": len(result.objects),
        "objects": [
            describe_object(segment.id, segment.confidence)
            | {"path": paths.get(segment.id), "crop": crops.get(segment.id)}
            for segment in result.objects
            if segment.id in paths or segment.id in crops
        ],
    }


def describe_object(object_id: int, confidence: float) -> dict[str, Any]:
    """Returns the JSON fields that every object on the page has."""
    color = get_label_colors(object_id).tobytes().hex()
    return {"id": object_id, "percentage": to_percentage(confidence), "color": color}


def trace_outlines(labels: Labels) -> dict[int, str]:
    """Returns the exact outline of each object in `labels` as SVG path data, by object id."""
    paths = {}
    for object_id, (rows, columns) in find_object_windows(labels).items():
        mask, origin = labels[rows, columns] == object_id, (columns.start, rows.start)
        paths[object_id] = _trace_path(np.packbits(mask).tobytes(), mask.shape, origin)
    return paths


@lru_cache(maxsize=512)
def _trace_path(mask_bits: bytes, shape: tuple[int, int], origin: tuple[int, int]) -> str:
    """Returns a packed mask's SVG path data. An edit changes few masks, hence the cache."""
    mask = np.unpackbits(np.frombuffer(mask_bits, np.uint8), count=shape[0] * shape[1])
    contours = trace_pixel_boundaries(mask.reshape(shape).view(bool), origin)
    return "".join(map(_format_contour, contours))


def select_cropped_objects(objects: list[Segment]) -> list[Segment]:
    """Returns the `objects` that get a crop: the least confident, and a sample of the others."""
    ranked = sorted(objects, key=lambda segment: segment.confidence)
    least_confident, remaining = ranked[: _MAX_CROPS // 2], ranked[_MAX_CROPS // 2 :]
    sampled_indices = subsample_indices(len(remaining), _MAX_CROPS // 2)
    return least_confident + [remaining[index] for index in sampled_indices]


def render_object_crop(pixels: Pixels, labels: Labels, segment: Segment) -> Image.Image:
    """Returns the part of `pixels` around `segment`, brightened if dim, and darker off its mask."""
    left, top, width, height = segment.box
    margin = 2 + max(width, height) // 6
    rows = slice(max(0, top - margin), top + height + margin)
    columns = slice(max(0, left - margin), left + width + margin)
    crop, crop_labels = downscale_with_labels(
        pixels[rows, columns], labels[rows, columns], _CROP_SIZE
    )
    gain = min(_MAX_CROP_GAIN, max(1, _MIN_CROP_PEAK / max(1, int(crop.max()))))
    crop = (gain * crop.astype(np.float32)).astype(np.uint8)
    darkened = (crop * _SURROUND_BRIGHTNESS).astype(np.uint8)
    return Image.fromarray(np.where(crop_labels[..., None] == segment.id, crop, darkened))


def _select_preview_box(objects: list[Segment], shape: Sequence[int]) -> Box | None:
    """Returns a box around the median object of a dense image, or None for the whole image."""
    if len(objects) <= _MAX_CROPS:
        return None
    median = sorted(objects, key=lambda segment: segment.area)[len(objects) // 2]
    size = round(_PREVIEW_SIZE * median.area**0.5 / _LEGIBLE_OBJECT_SIZE)
    if 2 * size > max(shape):
        return None
    height, width = (min(size, length) for length in shape)
    left = min(max(0, median.box[0] - width // 2), shape[1] - width)
    top = min(max(0, median.box[1] - height // 2), shape[0] - height)
    return left, top, width, height


def _format_contour(contour: np.ndarray) -> str:
    """Returns the SVG path data of a rectilinear `contour`."""
    steps = (f"h{x}" if x else f"v{y}" for x, y in np.diff(contour, axis=0).tolist())
    return f"M{contour[0, 0]} {contour[0, 1]}{''.join(steps)}z"


def _encode_preview(pixels: Pixels, result: Segmentation) -> bytes:
    return json.dumps(render_preview(pixels, result)).encode()


def _encode_scene(pixels: Pixels, _: Segmentation) -> bytes:
    return encode_webp(downscale_image(Image.fromarray(pixels), _SCENE_SIZE))


PREVIEW = Product("page-preview", _encode_preview)
"""A `Preview` as JSON."""
SCENE = Product("scene", _encode_scene)
"""The WebP image that a clip's tracks are drawn on."""
