"""Samples closed outlines: round, polygonal, elongated and annular."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from slotseg.synthetic.instances.noise import sample_log_uniform, sample_uniform_or_zero

_ANGLES = np.linspace(0, math.tau, 48, endpoint=False)


class Outline(NamedTuple):
    """A polygon around the origin, at any scale."""

    points: np.ndarray
    """Vertices as complex numbers, of shape (vertices,)."""
    hole_scale: float = 0
    """Size of a concentric hole of the same shape, as a fraction of the outline's."""


def _sample_disc(rng: Generator) -> Outline:
    return Outline(_scale_y(np.exp(1j * _ANGLES), rng.uniform(0.92, 1)))


def _sample_oval(rng: Generator) -> Outline:
    return Outline(_scale_y(_sample_fourier_contour(rng, 0.05, 4), rng.uniform(0.45, 0.95)))


def _sample_blob(rng: Generator) -> Outline:
    contour = _sample_fourier_contour(rng, rng.uniform(0.05, 0.3), int(rng.integers(4, 14)))
    return Outline(_scale_y(contour, rng.uniform(0.5, 1)))


def _sample_regular_polygon(rng: Generator) -> Outline:
    vertex_count = rng.choice([3, 4, 4, 5, 6, 6, 8])
    vertices = np.exp(1j * math.tau * (np.arange(vertex_count) + 0.5) / vertex_count)
    vertices = _scale_y(vertices, 1 - sample_uniform_or_zero(rng, 0.4, 0, 0.6))
    chamfer = sample_uniform_or_zero(rng, 0.5, 0.05, 0.25)
    edges = np.roll(vertices, -1) - vertices
    return Outline((vertices[:, None] + np.array([chamfer, 1 - chamfer]) * edges[:, None]).ravel())


def _sample_irregular_polygon(rng: Generator) -> Outline:
    vertex_count = rng.integers(4, 11)
    jitter = rng.uniform(-0.4, 0.4, vertex_count)
    angles = math.tau * (np.arange(vertex_count) + jitter) / vertex_count
    vertices = rng.uniform(0.6, 1, vertex_count) * np.exp(1j * angles)
    return Outline(_scale_y(vertices, rng.uniform(0.45, 1)))


def _sample_star(rng: Generator) -> Outline:
    vertex_count = 2 * rng.integers(3, 9)
    indices = np.arange(vertex_count)
    radii = np.where(indices % 2, rng.uniform(0.3, 0.7), 1)
    return Outline(radii * np.exp(1j * math.tau * indices / vertex_count))


def _sample_rod(rng: Generator, curvature: float = 0) -> Outline:
    headings = np.cumsum(curvature * (rng.normal() + np.cos(_ANGLES[::2] + rng.uniform(0, 7))))
    centreline = np.cumsum(np.exp(1j * headings))
    offsets = sample_log_uniform(rng, 0.7, 6) * (1j * np.exp(1j * headings))
    cap = np.exp(-1j * np.linspace(0, math.pi, 7))
    if rng.random() >= 0.7:
        cap = cap[::6]  # Square ends.
    points = [
        centreline + offsets,
        centreline[-1] + offsets[-1] * cap,
        (centreline - offsets)[::-1],
        centreline[0] - offsets[0] * cap,
    ]
    return Outline(np.concatenate(points) - centreline.mean())


def _sample_curved_rod(rng: Generator) -> Outline:
    return _sample_rod(rng, rng.uniform(0.02, 0.12))


def _sample_ring(rng: Generator) -> Outline:
    sample_solid = (_sample_disc, _sample_oval, _sample_regular_polygon)[rng.integers(3)]
    return Outline(sample_solid(rng).points, rng.uniform(0.35, 0.8))


_FAMILY_WEIGHTS: dict[Callable[[Generator], Outline], int] = {
    _sample_disc: 20,
    _sample_oval: 22,
    _sample_blob: 16,
    _sample_regular_polygon: 17,
    _sample_irregular_polygon: 8,
    _sample_rod: 8,
    _sample_curved_rod: 3,
    _sample_ring: 4,
    _sample_star: 2,
}


def sample_shape_family(rng: Generator) -> Callable[[Generator], Outline]:
    """Returns a function that samples outlines of one randomly chosen family."""
    weights = np.array(list(_FAMILY_WEIGHTS.values()))
    return list(_FAMILY_WEIGHTS)[rng.choice(len(weights), p=weights / weights.sum())]


def rasterize_outline(outline: Outline, size: int) -> Image.Image:
    """Returns an antialiased mask of `size` x `size` pixels, with `outline` scaled to fit."""
    image = Image.new("L", (2 * size, 2 * size))
    draw = ImageDraw.Draw(image)
    points = outline.points / np.abs(outline.points).max() * (size - 2)
    centre = size * (1 + 1j)
    draw.polygon((points + centre).view(float).tolist(), 255)
    if outline.hole_scale:
        draw.polygon((outline.hole_scale * points + centre).view(float).tolist(), 0)
    return image.reduce(2)


def _sample_fourier_contour(rng: Generator, amplitude: float, max_order: int) -> np.ndarray:
    orders = np.arange(2, max_order + 1)[:, None]
    phases = rng.uniform(0, math.tau, orders.shape)
    coefficients = rng.normal(size=orders.shape) * 1.5 / orders
    radii = np.exp(amplitude * (coefficients * np.cos(orders * _ANGLES + phases)).sum(0))
    return radii * np.exp(1j * _ANGLES)


def _scale_y(points: np.ndarray, factor: float) -> np.ndarray:
    return points.real + 1j * factor * points.imag
