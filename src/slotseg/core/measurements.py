"""Shape and intensity measurements of objects, as scikit-image's `regionprops` defines them.

The tests compare every value with `regionprops`, which takes several times as long.
"""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

MICROMETER = "um"
METER = "m"
SHAPE_COLUMNS = ("perimeter", "major_axis", "minor_axis", "eccentricity", "solidity")
PHYSICAL_COLUMNS = (
    "unit",
    "pixel_width",
    "pixel_height",
    "physical_area",
    "physical_diameter",
    "physical_perimeter",
    "physical_major_axis",
    "physical_minor_axis",
)
# Gray and RGB images get the same columns, so that their rows fit one table.
_MIN_INTENSITY_CHANNELS = 3
# Files round their calibration, and so do the sizes of pyramid levels.
_SQUARE_PIXEL_TOLERANCE = 1e-3
_ROUNDING_TOLERANCE = 1e-7

# A boundary pixel's share of the perimeter (Benkrid and Crookes 2000), by the number of its edge
# neighbours and of its corner neighbours that are boundary pixels too.
_PERIMETER_WEIGHTS = np.zeros((5, 5))
_PERIMETER_WEIGHTS[2:4, :3] = 1
_PERIMETER_WEIGHTS[[0, 1], [2, 3]] = math.sqrt(2)
_PERIMETER_WEIGHTS[1, 1:3] = (1 + math.sqrt(2)) / 2


class PixelSize(NamedTuple):
    """The physical `width` and `height` of one pixel, in `unit`, such as `um` or `m`."""

    width: float
    height: float
    unit: str


class Intensity(NamedTuple):
    """An object's original values, with one entry for each channel of its file.

    Attributes:
        means: The mean over the mask. None for a channel that has only no-data there.
        totals: The sum over the mask.
    """

    means: tuple[float | None, ...]
    totals: tuple[float, ...]


class _Ellipse(NamedTuple):
    major_axis: float
    minor_axis: float
    eccentricity: float


def measure_shape(mask: np.ndarray, pixel_size: PixelSize | None) -> dict[str, Any]:
    """Measures one object.

    Args:
        mask: Booleans of shape (height, width), cropped to the object's box.
        pixel_size: The image's calibration, if it has one.

    Returns:
        A value for each of `SHAPE_COLUMNS`, with lengths in pixels, and for each of
        `PHYSICAL_COLUMNS`, which are None without a calibration. With one, the eccentricity is that
        of the physical shape. Non-square pixels define no physical perimeter.
    """
    area = int(np.count_nonzero(mask))
    covariance = _compute_covariance(mask)
    ellipse = _fit_ellipse(covariance)
    shape = {
        "perimeter": _compute_perimeter(mask),
        "major_axis": ellipse.major_axis,
        "minor_axis": ellipse.minor_axis,
        "eccentricity": ellipse.eccentricity,
        "solidity": area / _count_convex_hull_pixels(mask),
    }
    if pixel_size is None:
        return shape | dict.fromkeys(PHYSICAL_COLUMNS)
    width, height, unit = pixel_size
    physical_ellipse = _fit_ellipse(covariance * np.outer((height, width), (height, width)))
    has_square_pixels = math.isclose(width, height, rel_tol=_SQUARE_PIXEL_TOLERANCE)
    return shape | {
        "eccentricity": physical_ellipse.eccentricity,
        "unit": unit,
        "pixel_width": width,
        "pixel_height": height,
        "physical_area": area * width * height,
        "physical_diameter": 2 * math.sqrt(area * width * height / math.pi),
        "physical_perimeter": shape["perimeter"] * width if has_square_pixels else None,
        "physical_major_axis": physical_ellipse.major_axis,
        "physical_minor_axis": physical_ellipse.minor_axis,
    }


def list_intensity_columns(channel_count: int) -> list[str]:
    """Returns the mean and total columns for `channel_count` channels, and at least for three."""
    channels = range(1, max(channel_count, _MIN_INTENSITY_CHANNELS) + 1)
    return [f"{name}_intensity_{channel}" for channel in channels for name in ("mean", "total")]


def format_intensity(intensity: Intensity | None) -> dict[str, float | None]:
    """Returns `intensity` by the names of `list_intensity_columns`. Absent channels are None."""
    means, totals = intensity or ((), ())
    values: Iterable[float | None] = (v for pair in zip(means, totals, strict=True) for v in pair)
    return dict(zip_longest(list_intensity_columns(len(means)), values))


def _compute_covariance(mask: np.ndarray) -> np.ndarray:
    """Returns the 2 x 2 covariance of the (row, column) coordinates of the mask's pixels."""
    row_areas, column_areas = mask.sum(1), mask.sum(0)
    area = row_areas.sum()
    y, x = np.arange(len(row_areas)), np.arange(len(column_areas))
    y, x = y - y @ row_areas / area, x - x @ column_areas / area
    cross_moment = y @ np.einsum("ij,j->i", mask, x)
    return np.array([[y**2 @ row_areas, cross_moment], [cross_moment, x**2 @ column_areas]]) / area


def _fit_ellipse(covariance: np.ndarray) -> _Ellipse:
    minor_variance, major_variance = np.linalg.eigvalsh(covariance).clip(0).tolist()
    eccentricity = math.sqrt(1 - minor_variance / major_variance) if major_variance else 0.0
    return _Ellipse(4 * math.sqrt(major_variance), 4 * math.sqrt(minor_variance), eccentricity)


def _compute_perimeter(mask: np.ndarray) -> float:
    is_boundary = np.zeros((mask.shape[0] + 2, mask.shape[1] + 2), bool)
    is_boundary[1:-1, 1:-1] = mask
    is_interior = mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
    is_boundary[2:-2, 2:-2] &= ~is_interior
    indices, stride = np.flatnonzero(is_boundary), is_boundary.shape[1]
    edge_offsets = [-stride, -1, 1, stride]
    corner_offsets = [-stride - 1, -stride + 1, stride - 1, stride + 1]
    edge_counts = is_boundary.take(np.add.outer(edge_offsets, indices)).sum(0)
    corner_counts = is_boundary.take(np.add.outer(corner_offsets, indices)).sum(0)
    return float(_PERIMETER_WEIGHTS[edge_counts, corner_counts].sum())


def _count_convex_hull_pixels(mask: np.ndarray) -> int:
    """Counts the pixel centres in the convex hull of the midpoints of the mask's pixel edges."""
    left_margins, right_margins = _compute_hull_margins(mask), _compute_hull_margins(mask[:, ::-1])
    return int((mask.shape[1] - left_margins - right_margins).clip(0).sum())


def _compute_hull_margins(mask: np.ndarray) -> np.ndarray:
    """Returns the first column inside the hull, for each row from the mask's first to its last."""
    rows = np.flatnonzero(mask.any(1))
    columns = mask.argmax(1)[rows]
    # Midpoints lie on half rows, so entry 2 * row + 1 is the leftmost one at that row's centre.
    lefts = np.full(2 * len(mask) + 1, np.inf)
    lefts[2 * rows] = columns
    lefts[2 * rows + 1] = columns - 0.5
    lefts[2 * rows + 2] = np.minimum(lefts[2 * rows + 2], columns)
    # A vertex is further left than all points above it, or than all points below it.
    minima_above = np.minimum.accumulate(lefts)[:-2]
    minima_below = np.minimum.accumulate(lefts[::-1])[-3::-1]
    is_candidate = np.isfinite(lefts)
    is_candidate[1:-1] &= lefts[1:-1] < np.maximum(minima_above, minima_below)
    candidates = np.flatnonzero(is_candidate)
    vertices: list[tuple[int, float]] = []
    for y, x in zip(candidates.tolist(), lefts[candidates].tolist(), strict=True):
        while len(vertices) > 1:
            (first_y, first_x), (second_y, second_x) = vertices[-2:]
            if (second_x - first_x) * (y - first_y) < (x - first_x) * (second_y - first_y):
                break
            vertices.pop()
        vertices.append((y, x))
    row_centers = 2 * np.arange(rows[0], rows[-1] + 1) + 1
    return np.ceil(np.interp(row_centers, *np.transpose(vertices)) - _ROUNDING_TOLERANCE)
