"""Overlays of label maps, downscaling for display, and image grids."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageEnhance

from slotseg.core.palette import get_label_colors
from slotseg.core.rle import encode_label_runs
from slotseg.core.types import Labels, Pixels, resize_labels

_OVERLAY_OPACITY = 0.45
_OVERLAY_SATURATION = 0.4
_GRID_GAP = 2
_PIXELS_PER_BAND = 2**21


def draw_overlay(pixels: Pixels, labels: Labels) -> Image.Image:
    """Tints and outlines each segment. Pixels with label 0 keep their color.

    Args:
        pixels: uint8 of shape (height, width, 3).
        labels: Segment ids of shape (height, width).
    """
    canvas = np.array(pixels, order="C")
    band_height = 1 + _PIXELS_PER_BAND // labels.shape[1]
    for top in range(0, len(labels), band_height):
        rows = slice(top, top + band_height)
        _tint_objects(canvas[rows], labels[rows])
    is_edge = np.zeros(labels.shape, bool)
    is_edge[1:] = labels[1:] != labels[:-1]
    is_edge[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    canvas.reshape(-1, 3)[np.flatnonzero(is_edge)] = 255
    return Image.fromarray(canvas)


def _tint_objects(pixels: Pixels, labels: Labels) -> None:
    """Blends each pixel whose label is not 0 with that label's color, in place."""
    indices = np.flatnonzero(labels != 0)
    if not len(indices):
        return
    # Whole pixels as scalars are indexed several times as fast as rows of three bytes.
    flat_pixels = pixels.reshape(-1).view("V3")
    foreground = Image.frombytes("RGB", (len(indices), 1), flat_pixels[indices].tobytes())
    desaturated = ImageEnhance.Color(foreground).enhance(_OVERLAY_SATURATION)
    run_labels, run_lengths = encode_label_runs(labels)
    colors = get_label_colors(run_labels).repeat(run_lengths * (run_labels != 0), 0)
    tinted = Image.blend(desaturated, Image.fromarray(colors[None]), _OVERLAY_OPACITY)
    flat_pixels[indices] = np.frombuffer(tinted.tobytes(), "V3")


def compute_fitted_size(size: tuple[int, ...], max_size: int) -> tuple[int, int]:
    """Returns (width, height) `size` scaled down to at most `max_size`, and at least 1 pixel."""
    scale = min(1, max_size / max(size))
    width, height = (max(1, round(length * scale)) for length in size)
    return width, height


def downscale_image(image: Image.Image, max_size: int) -> Image.Image:
    """Returns `image` with its longer side reduced to at most `max_size` pixels."""
    size = compute_fitted_size(image.size, max_size)
    return image if size == image.size else image.resize(size, reducing_gap=2)


def downscale_with_labels(pixels: Pixels, labels: Labels, max_size: int) -> tuple[Pixels, Labels]:
    """Reduces the longer side of an image and of its label map to at most `max_size` pixels.

    Args:
        pixels: uint8 of shape (height, width, 3).
        labels: Segment ids of shape (height, width).
        max_size: The limit in pixels.
    """
    if max(labels.shape) <= max_size:
        return pixels, labels
    width, height = compute_fitted_size(labels.shape[::-1], max_size)
    # Pillow copies its input, so a very large image is subsampled first.
    stride = 1 + max(labels.shape) // (8 * max_size)
    image = Image.fromarray(pixels[::stride, ::stride]).resize((width, height), reducing_gap=2)
    return np.asarray(image), resize_labels(labels, height, width)


def concatenate_horizontally(images: Sequence[Pixels]) -> Image.Image:
    """Returns a row of `images`, each of shape (height, width, 3), with white gaps between."""
    padding = (0, 0), (0, _GRID_GAP), (0, 0)
    row = np.hstack([np.pad(image, padding, constant_values=255) for image in images])
    return Image.fromarray(row[:, :-_GRID_GAP])


def concatenate_vertically(rows: Sequence[Image.Image]) -> Image.Image:
    """Returns a left-aligned column of `rows` of equal height, with white gaps between."""
    stride = rows[0].height + _GRID_GAP
    size = max(row.width for row in rows), stride * len(rows) - _GRID_GAP
    grid = Image.new("RGB", size, "white")
    for index, row in enumerate(rows):
        grid.paste(row, (0, index * stride))
    return grid
