"""Mask contours."""

import numpy as np
import pytest
from matplotlib.path import Path

from slotseg.postprocess.polygons import trace_pixel_boundaries


@pytest.mark.parametrize("seed", range(5))
def test_pixel_boundaries_enclose_exactly_the_mask(seed):
    mask = np.random.default_rng(seed).random((13, 17)) < 0.55
    contours = trace_pixel_boundaries(mask, origin=(5, 3))
    # Points near the pixel corners would be outside a contour with beveled corners.
    rows, columns = np.indices(mask.shape)
    points = np.stack([columns.ravel() + 5.05, rows.ravel() + 3.05], 1)
    crossing_counts = sum(Path(contour).contains_points(points).astype(int) for contour in contours)
    assert np.array_equal(crossing_counts.reshape(mask.shape) % 2, mask)
