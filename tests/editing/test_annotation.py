"""Mask operations."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from slotseg.editing.annotation import ImageAnnotation, ObjectInfo, rasterize_stroke

SHAPE = 30, 40


@pytest.mark.parametrize("seed", range(5))
def test_a_stroke_covers_the_pixels_within_its_radius(seed):
    rng = np.random.default_rng(seed)
    points, radius = rng.uniform(-10, 50, (4, 2)), rng.uniform(1, 6)
    samples = np.linspace(points[:-1], points[1:], 2000).reshape(-1, 2)
    centers = np.stack(np.indices(SHAPE)[::-1], -1) + 0.5
    distances = KDTree(samples).query(centers)[0]
    is_certain = np.abs(distances - radius) > 0.01
    stroke = rasterize_stroke(points.tolist(), radius, SHAPE)
    assert np.array_equal(stroke[is_certain], (distances < radius)[is_certain])


@pytest.mark.parametrize("angle", np.linspace(0, np.pi, 9))
def test_a_split_at_any_angle_halves_a_disc_and_loses_no_pixel(angle):
    rows, columns = np.indices(SHAPE)
    disc = np.hypot(rows - 14.5, columns - 19.5) < 12
    annotation = ImageAnnotation(disc * 7, {7: ObjectInfo("a", 0.5)})
    offset = 20 * np.array([np.cos(angle), np.sin(angle)])
    center = np.array([20, 15])
    assert annotation.split_object(7, [center - offset, center + offset]) == [7, 8]
    assert np.array_equal(annotation.labels > 0, disc)
    assert (annotation.labels == 7).sum() == pytest.approx(disc.sum() / 2, rel=0.1)
    assert annotation.objects == {7: ("a", 1.0), 8: ("a", 1.0)}


@pytest.mark.parametrize("seed", range(5))
def test_random_edits_keep_the_objects_equal_to_the_labels(seed):
    rng = np.random.default_rng(seed)
    annotation = ImageAnnotation(np.zeros(SHAPE), {})
    for _ in range(60):
        points = rng.uniform(0, 30, (2, 2)).tolist()
        stroke = rasterize_stroke(points, rng.uniform(1, 8), SHAPE)
        object_ids = rng.permutation(list(annotation.objects)).tolist()[:2]
        operation = rng.integers(6) if object_ids else 0
        if operation < 2:
            annotation.add_object(stroke, "a")
        elif operation == 2:
            annotation.paint_mask(stroke, int(rng.choice([0, object_ids[0]])))
        elif operation == 3:
            annotation.split_object(object_ids[0], points)
        elif operation == 4:
            annotation.merge_objects(object_ids)
        else:
            annotation.delete_objects(object_ids[:1])
        assert set(np.unique(annotation.labels)) - {0} == set(annotation.objects)
