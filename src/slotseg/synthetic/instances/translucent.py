"""Generates translucent objects with halos, as phase-contrast and relief microscopy show them."""

from functools import reduce

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops
from scipy import ndimage

from slotseg.core.types import Labels, Pixels, resize_labels
from slotseg.synthetic.instances.compound_shapes import (
    rasterize_parts,
    sample_branching_shape,
    sample_parts,
)
from slotseg.synthetic.instances.degradation import degrade_image
from slotseg.synthetic.instances.layouts import sample_central_layout, sample_layout
from slotseg.synthetic.instances.noise import (
    convert_to_image,
    generate_gradient,
    generate_smooth_noise,
    sample_log_uniform,
    sample_uniform_or_zero,
)

_MIN_THICKNESS = 0.02
_CROWD_RADIUS_RANGES = (3.5, 12), (12, 28)
_SMALL_CROWD_PROBABILITY = 0.2
# Smaller objects are rendered on a larger canvas, which is then shrunk.
_MIN_RENDERED_RADIUS = 16
_MAX_CANVAS_FACTOR = 2.2
_MAX_TEMPLATES = 10
_MAX_SPECKS = 16


def generate_translucent_instances(rng: Generator, size: int) -> tuple[Pixels, Labels]:
    """Generates objects that show only by their halos, relief and granular texture.

    The image is a high-pass or a directional derivative of the objects' summed thickness.

    Args:
        rng: The random generator.
        size: Width and height in pixels.

    Returns:
        uint8 pixels of shape (size, size, 3), and labels of shape (size, size) with 0 for the
        background.
    """
    radius = size * sample_log_uniform(rng, 0.09, 0.22)
    thickness, labels = np.zeros((size, size), np.float32), np.zeros((size, size), np.int32)
    for label, (centre, own_radius) in enumerate(sample_central_layout(rng, size, radius, 6), 1):
        patch = _render_thickness(rng, min(size, round(4 * own_radius)))
        _add_object(thickness, labels, _rotate_patch(patch, rng.uniform(0, 360)), centre, label)
    debris = (generate_smooth_noise(rng, size, rng.uniform(2, 6)) - rng.uniform(1.8, 3)).clip(0)
    thickness = ndimage.gaussian_filter(thickness + debris, rng.uniform(0.3, 1.1))
    # An object includes the inner part of its halo.
    labels = np.where(labels > 0, labels, ndimage.maximum_filter(labels, 3))
    image = _render_halos(rng, thickness, sample_log_uniform(rng, 1.5, 6))
    if rng.random() < 0.4:
        image = degrade_image(rng, image, 10, is_grayscale=True)
    return np.asarray(image), labels


def generate_translucent_crowd(rng: Generator, size: int) -> tuple[Pixels, Labels]:
    """Generates up to hundreds of translucent objects with cores, among unlabelled debris.

    The arguments and the result are those of `generate_translucent_instances`.
    """
    is_small = rng.random() < _SMALL_CROWD_PROBABILITY
    radius = sample_log_uniform(rng, *_CROWD_RADIUS_RANGES[0 if is_small else 1])
    factor = min(_MAX_CANVAS_FACTOR, max(1, _MIN_RENDERED_RADIUS / radius))
    canvas_size, radius = round(factor * size), factor * radius
    # The longer of two layouts, since a nearly empty image supervises little.
    layout = max((sample_layout(rng, canvas_size, 1.35 * radius) for _ in range(2)), key=len)
    templates = [_render_cored_thickness(rng, radius) for _ in layout[:_MAX_TEMPLATES]]
    thickness = np.zeros((canvas_size, canvas_size), np.float32)
    labels = np.zeros(thickness.shape, np.int32)
    for label, (centre, _) in enumerate(layout, 1):
        patch = _rotate_patch(templates[label % len(templates)], rng.uniform(0, 360))
        _add_object(thickness, labels, patch, centre, label)
    debris = generate_smooth_noise(rng, canvas_size, radius * rng.uniform(0.12, 0.5))
    thickness += rng.uniform(0.2, 1) * (debris - rng.uniform(1.7, 2.8)).clip(0)
    for position in canvas_size * rng.random((rng.integers(_MAX_SPECKS), 2)):
        speck = _render_thickness(rng, 24) * rng.uniform(0.3, 2)
        speck_size = max(3, round(radius * rng.uniform(0.25, 0.9)))
        patch = Image.fromarray(speck).resize((speck_size, speck_size), Image.Resampling.BILINEAR)
        _add_object(thickness, np.zeros_like(labels), patch, complex(*position), 0)
    thickness = ndimage.gaussian_filter(thickness, radius * rng.uniform(0.015, 0.05))
    image = _render_halos(rng, thickness, radius * sample_log_uniform(rng, 0.08, 0.3))
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    if rng.random() < 0.35:
        image = degrade_image(rng, image, 8, is_grayscale=True)
    return np.asarray(image), resize_labels(labels, size, size)


def _rotate_patch(patch: np.ndarray, degrees: float) -> Image.Image:
    return Image.fromarray(patch).rotate(degrees, Image.Resampling.BILINEAR, expand=True)


def _add_object(
    thickness: np.ndarray, labels: Labels, patch: Image.Image, centre: complex, label: int
) -> None:
    """Adds `patch` to `thickness`, and labels the pixels that it dominates, in place."""
    left, top = int(centre.real - patch.width / 2), int(centre.imag - patch.height / 2)
    window = np.s_[
        max(0, top) : max(0, top + patch.height), max(0, left) : max(0, left + patch.width)
    ]
    below = thickness[window]
    values = np.asarray(patch)[max(0, -top) :, max(0, -left) :][: len(below), : below.shape[1]]
    labels[window][(values > _MIN_THICKNESS / 2) & (values > 0.5 * below)] = label
    thickness[window] = np.maximum(below, values) + 0.3 * np.minimum(below, values)


def _render_halos(rng: Generator, thickness: np.ndarray, halo_width: float) -> Image.Image:
    """Returns a high-pass or a directional derivative of the square `thickness`, in RGB."""
    size = len(thickness)
    halo = ndimage.gaussian_filter(thickness, halo_width)
    values = rng.uniform(0.85, 1.1) * halo - thickness
    if rng.random() < 0.15:
        values = 0.3 * values + 2 * np.gradient(thickness, axis=int(rng.integers(2)))
    values += 0.5 * sample_uniform_or_zero(rng, 0.5, 0, 1) * (halo - 0.6).clip(0) ** 2
    gain = sample_log_uniform(rng, 0.7, 2.2) * (1 if rng.random() < 0.85 else -1)
    illumination = rng.uniform(0.35, 0.6) + 0.03 * generate_gradient(rng, size)
    grain = rng.uniform(0, 0.015) * generate_smooth_noise(rng, size, rng.uniform(1.5, 8))
    return convert_to_image(illumination + grain + gain * values).convert("RGB")


def _render_cored_thickness(rng: Generator, radius: float) -> np.ndarray:
    """Returns the thickness of a spread object with a core, or of a thick, round one."""
    if rng.random() < 0.12:
        size = max(6, round(radius * rng.uniform(1, 1.7)))
        x, y = np.meshgrid(*[np.linspace(-1.1, 1.1, size, dtype=np.float32)] * 2)
        height = np.sqrt((1 - x**2 - y**2).clip(0))
        return height * (rng.uniform(0.8, 2.5) + 0.15 * generate_smooth_noise(rng, size, size / 6))
    patch = _render_thickness(rng, max(16, round(radius * rng.uniform(3.5, 6.5))))
    size = len(patch)
    row_count = round(size * min(1, rng.uniform(0.35, 1.3)))
    patch = np.asarray(Image.fromarray(patch).resize((size, row_count), Image.Resampling.BILINEAR))
    distance = ndimage.distance_transform_edt(patch > _MIN_THICKNESS / 2)
    row, column = divmod(int(distance.argmax()), size)
    rows, columns = np.indices(patch.shape)
    core_radius = max(1, min(0.5 * radius, distance.max() * rng.uniform(0.5, 0.9)))
    core_distance = np.hypot((columns - column) / rng.uniform(1, 1.7), rows - row) / core_radius
    spots = (generate_smooth_noise(rng, size, max(1.5, core_radius / 2.5)) - 0.6).clip(0)
    core = (core_distance < 1) * (
        rng.uniform(-0.12, 0.15) + rng.uniform(0, 0.3) * spots[:row_count]
    )
    mound = sample_uniform_or_zero(rng, 0.6, 0, 0.6) * np.exp(-(core_distance**2) / 5)
    values = (patch * sample_log_uniform(rng, 0.6, 2) + core + mound).clip(3 * _MIN_THICKNESS)
    return (values * (distance > 0)).astype(np.float32)


def _render_thickness(rng: Generator, size: int) -> np.ndarray:
    """Returns one translucent object's thickness, of shape (size, size), which is 0 outside it."""
    parts = sample_branching_shape(rng) if rng.random() < 0.8 else sample_parts(rng)
    size = size if len(parts) > 1 else max(8, size // 2)
    alpha = np.asarray(reduce(ImageChops.lighter, rasterize_parts(parts, size)), np.float32) / 255
    distance = ndimage.distance_transform_edt(alpha > 0.5).astype(np.float32)
    depth = distance / max(1, distance.max())
    mean_edge_height = sample_log_uniform(rng, 0.03, 0.5)
    edge_noise = generate_smooth_noise(rng, size, size / 4).clip(max=1.3)
    edge_height = mean_edge_height * np.exp(0.9 * edge_noise)
    granules = generate_smooth_noise(rng, size, rng.uniform(2, 6), rng.uniform(1, 2.5))
    body = rng.uniform(0.2, 1) * depth ** rng.uniform(0.6, 2.5)
    texture = rng.uniform(0.03, 0.25) * granules * (0.1 + depth**2)
    return alpha * (edge_height + body + texture).clip(_MIN_THICKNESS).astype(np.float32)
