"""Estimates each mask's translation between two frames, by matching the colors of its pixels."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from slotseg.core.types import Pixels

_MAX_REDUCED_PIXEL_COUNT = 160_000
_MIN_REDUCTION_PIXEL_COUNT = 40_000
SAMPLE_COUNT = 96
"""The number of points that represent one mask."""
# A larger sum of channel differences counts as an occlusion, and adds no further cost.
_MAX_DIFFERENCE = 90
_SEARCH_RADIUS = 4
# The first search step, as a fraction of the square root of the mask's area.
_STEP_FRACTION = 1 / 14
# The cost of one search step, which resolves ties in favor of the predicted shift.
_DEVIATION_COST = 0.004
_SCALES = (0.92, 0.96, 1, 1.04, 1.08)
_SCALING_COST = 0.02


class ReducedFrame(NamedTuple):
    """A frame at the resolution of the matching."""

    pixels: Pixels
    factor: int
    """The number of frame pixels along the side of one of its pixels."""

    @classmethod
    def from_pixels(cls, pixels: Pixels) -> "ReducedFrame":
        """Averages blocks of `pixels`, of shape (height, width, 3), which also removes noise."""
        pixel_count = pixels.shape[0] * pixels.shape[1]
        factor = math.ceil(math.sqrt(pixel_count / _MAX_REDUCED_PIXEL_COUNT))
        factor = max(factor, 2 if pixel_count > _MIN_REDUCTION_PIXEL_COUNT else 1)
        return cls(np.array(Image.fromarray(pixels).reduce(factor)), factor)


class Matches(NamedTuple):
    """One row for each mask."""

    shifts: np.ndarray
    """(x, y) in frame pixels."""
    costs: np.ndarray
    """The mean color difference at that shift, from 0 to 1."""
    static_costs: np.ndarray
    """The same without any shift."""


def sample_points(mask: np.ndarray, origin: tuple[int, int]) -> np.ndarray:
    """Returns `SAMPLE_COUNT` (x, y) of the non-empty boolean `mask` whose corner is at `origin`."""
    indices = np.flatnonzero(mask)
    # Multiples of the golden ratio do not alias with the mask's width.
    fractions = np.arange(1, SAMPLE_COUNT + 1) * (math.sqrt(5) - 1) / 2 % 1
    rows, columns = np.divmod(indices[(fractions * len(indices)).astype(int)], mask.shape[1])
    return np.stack([columns, rows], 1) + origin


def match_points(
    previous: Pixels,
    current: ReducedFrame,
    points: np.ndarray,
    areas: np.ndarray,
    predicted_shifts: np.ndarray,
) -> Matches:
    """Searches a grid around each predicted shift, and then ever finer grids around the best.

    Args:
        previous: The pixels of the previous `ReducedFrame`, of the same shape as `current`'s.
        current: The frame to search.
        points: Each mask's (x, y) in the previous frame, of shape (masks, SAMPLE_COUNT, 2).
        areas: The pixel count of each mask, which scales its search range.
        predicted_shifts: (x, y) in frame pixels, of shape (masks, 2).
    """
    factor, rows = current.factor, np.arange(len(points))
    cells = points // factor
    colors = previous[cells[..., 1], cells[..., 0]].astype(np.int16)
    shifts = np.rint(predicted_shifts / factor).astype(int)
    steps = np.ceil(_STEP_FRACTION * np.sqrt(areas) / factor).astype(int)
    radius = _SEARCH_RADIUS
    while True:
        grid = _build_grid(radius)
        candidates = shifts[:, None] + steps[:, None, None] * grid
        costs = _compute_costs(current.pixels, cells, colors, candidates)
        penalties = _DEVIATION_COST * np.hypot(*grid.T) * (radius / _SEARCH_RADIUS) ** 2
        shifts = candidates[rows, (costs + penalties).argmin(1)]
        if steps.max() == 1:
            break
        steps, radius = (steps + 1) // 2, 1
    neighbors = np.array([[0, 0], [-1, 0], [0, -1], [1, 0], [0, 1]])
    costs = _compute_costs(current.pixels, cells, colors, shifts[:, None] + neighbors)
    center, before, after = costs[:, :1], costs[:, 1:3], costs[:, 3:]
    # The vertex of a V through three costs gives the fraction of a cell.
    slopes = (np.maximum(before, after) - center).clip(1e-6)
    fractions = ((before - after) / (2 * slopes)).clip(-0.5, 0.5) * (center > 0)
    static_costs = _compute_costs(current.pixels, cells, colors, 0 * shifts[:, None])
    return Matches(factor * (shifts + fractions), center[:, 0], static_costs[:, 0])


def match_scales(
    previous: Pixels, current: ReducedFrame, points: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Returns the factor by which each mask grows about the mean of its `points`.

    The arguments are those of `match_points`, with the `shifts` that it found.
    """
    cells = points // current.factor
    colors = previous[cells[..., 1], cells[..., 0]].astype(np.int16)
    centers = cells.mean(1, keepdims=True)
    candidates = np.rint(shifts / current.factor).astype(int)[:, None] + _build_grid(1)
    costs = []
    for scale in _SCALES:
        scaled_cells = np.rint(centers + scale * (cells - centers)).astype(int)
        cost = _compute_costs(current.pixels, scaled_cells, colors, candidates).min(1)
        costs.append(cost + _SCALING_COST * (scale != 1))
    return np.take(_SCALES, np.argmin(costs, 0))


def _build_grid(radius: int) -> np.ndarray:
    """Returns the integer (x, y) whose magnitudes are at most `radius`."""
    return np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T


def _compute_costs(
    pixels: Pixels, cells: np.ndarray, colors: np.ndarray, shifts: np.ndarray
) -> np.ndarray:
    """Returns the cost of each of `shifts` (masks, candidates, 2). The frame's border extends."""
    height, width = pixels.shape[:2]
    x = (cells[:, None, :, 0] + shifts[..., :1]).clip(0, width - 1)
    y = (cells[:, None, :, 1] + shifts[..., 1:]).clip(0, height - 1)
    differences = np.abs(pixels.reshape(-1, 3).take(y * width + x, 0) - colors[:, None])
    sums = differences[..., 0] + differences[..., 1] + differences[..., 2]
    return np.minimum(sums, _MAX_DIFFERENCE).mean(2) / _MAX_DIFFERENCE
