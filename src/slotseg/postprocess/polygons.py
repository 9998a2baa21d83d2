"""Converts binary masks to contours and polygons."""

import math
from collections.abc import Sequence
from itertools import batched

import contourpy
import numpy as np
from scipy.spatial import KDTree

# Tracing needs about 12 bytes for each pixel, so a larger mask is downsampled first.
_MAX_TRACED_PIXELS = 16_000_000
_MAX_TREE_BUILDS = 32


def trace_contours(mask: np.ndarray, origin: Sequence[int]) -> list[np.ndarray]:
    """Traces each component and hole of `mask` through the midpoints of its boundary pixel edges.

    Args:
        mask: Booleans of shape (height, width).
        origin: The image coordinates (x, y) of the mask's top left corner.

    Returns:
        Contours of shape (vertices, 2) in image coordinates, by descending vertex count.
    """
    lines, stride = _trace_edge_midpoints(mask)
    contours = (stride * _drop_collinear_vertices(line) + origin for line in lines)
    return sorted(contours, key=len, reverse=True)


def trace_pixel_boundaries(mask: np.ndarray, origin: Sequence[int]) -> list[np.ndarray]:
    """Traces each component and hole of `mask` exactly along its boundary pixel edges.

    Args:
        mask: Booleans of shape (height, width).
        origin: The image coordinates (x, y) of the mask's top left corner.

    Returns:
        Rectilinear contours of shape (vertices, 2) in integer image coordinates.
    """
    lines, stride = _trace_edge_midpoints(mask)
    contours = []
    for line in lines:
        starts, ends = line[:-1], line[1:]
        is_turn = (starts != ends).all(1)
        # The midpoint of a pixel edge has one integer coordinate. Two perpendicular edges meet
        # at their two integer coordinates.
        corners = np.where(starts % 1 == 0, starts, ends)[is_turn]
        contours.append(stride * corners.astype(int) + origin)
    return contours


def mask_to_polygon(mask: np.ndarray, origin: Sequence[int]) -> np.ndarray:
    """Converts `mask` to one polygon, with components and holes joined by zero-width bridges.

    Args:
        mask: Booleans of shape (height, width), not all false.
        origin: The image coordinates (x, y) of the mask's top left corner.

    Returns:
        Image coordinates of shape (vertices, 2).
    """
    polygon, *contours = trace_contours(mask, origin)
    for batch in batched(contours, 1 + len(contours) // _MAX_TREE_BUILDS):
        polygon = _bridge_contours(polygon, batch)
    return polygon


def _trace_edge_midpoints(mask: np.ndarray) -> tuple[list[np.ndarray], int]:
    """Returns closed marching-squares lines, and the stride by which `mask` was downsampled."""
    stride = math.ceil(math.sqrt(mask.size / _MAX_TRACED_PIXELS))
    if stride > 1:
        for axis in 0, 1:
            mask = np.logical_or.reduceat(mask, np.arange(0, mask.shape[axis], stride), axis)
    lines = contourpy.contour_generator(z=np.pad(mask, 1), line_type="Separate").lines(0.5)
    return [np.asarray(line) - 0.5 for line in lines], stride


def _bridge_contours(polygon: np.ndarray, contours: tuple[np.ndarray, ...]) -> np.ndarray:
    """Inserts each of `contours` into `polygon` at their closest pair of vertices."""
    tree = KDTree(polygon)
    insert_indices, inserted_vertices = [], []
    for contour in contours:
        distances, nearest_indices = tree.query(contour)
        start = int(distances.argmin())
        anchor = int(nearest_indices[start])
        vertices = np.vstack([polygon[anchor], contour[start:], contour[: start + 1]])
        insert_indices.append(np.full(len(vertices), anchor))
        inserted_vertices.append(vertices)
    return np.insert(polygon, np.concatenate(insert_indices), np.vstack(inserted_vertices), 0)


def _drop_collinear_vertices(line: np.ndarray) -> np.ndarray:
    steps = np.diff(line, axis=0)
    return line[:-1][(steps != np.roll(steps, 1, 0)).any(1)]
