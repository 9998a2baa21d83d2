"""Samples instance positions. A position is the complex number x + iy, in pixels."""

import cmath
import math

import numpy as np
from numpy.random import Generator

from slotseg.synthetic.instances.noise import sample_log_uniform, sample_uniform_or_zero

MAX_INSTANCES = 260

Layout = list[tuple[complex, float]]
"""The centre and radius of each instance."""


def sample_layout(rng: Generator, size: int, radius: float) -> Layout:
    """Samples a scattered, clustered, lattice or heavily overlapping layout.

    Args:
        rng: The random generator.
        size: Image width and height in pixels.
        radius: The median instance radius in pixels.

    Returns:
        The centre and radius of each instance.
    """
    selector = rng.random()
    if selector < 0.1:
        return _sample_lattice(rng, size, radius)
    is_overlapping = selector < 0.2
    coverage = rng.uniform(0.5, 2) if is_overlapping else sample_log_uniform(rng, 0.02, 0.9)
    expected_count = coverage * size**2 / (math.pi * radius**2)
    count = int(np.clip(expected_count + rng.random(), 1, MAX_INSTANCES))
    if rng.random() < 0.12:
        count = int(rng.integers(1, 9))
    radii = radius * np.exp(rng.normal(0, rng.choice([0.05, 0.15, 0.25, 0.5]), count))
    cluster_probability = sample_uniform_or_zero(rng, 0.65, 0.1, 0.95)
    min_spacing = 0.55 if is_overlapping else rng.uniform(0.75, 1.05)

    # Rejection sampling, with two candidates for each instance.
    centres = np.zeros(count, complex)
    accepted = 0
    candidates = zip(radii.tolist() * 2, rng.random((2 * count, 6)).tolist(), strict=True)
    for candidate_radius, (x, y, cluster_draw, neighbour_draw, angle, gap) in candidates:
        if accepted == count:
            break
        centre = size * complex(x, y)
        if accepted and cluster_draw < cluster_probability:
            neighbour = int(neighbour_draw * accepted)
            distance = (candidate_radius + radii[neighbour]) * (min_spacing + 0.15 * gap)
            centre = centres[neighbour] + cmath.rect(distance, math.tau * angle)
        min_distances = min_spacing * (radii[:accepted] + candidate_radius)
        if (np.abs(centres[:accepted] - centre) >= min_distances).all():
            centres[accepted] = centre
            radii[accepted] = candidate_radius
            accepted += 1
    return list(zip(centres[:accepted].tolist(), radii[:accepted].tolist(), strict=True))


def sample_central_layout(rng: Generator, size: int, radius: float, max_count: int) -> Layout:
    """Returns the `max_count` instances of `sample_layout` nearest to the centre, shuffled."""
    layout = sample_layout(rng, size, radius)
    layout.sort(key=lambda instance: abs(instance[0] - size * (0.5 + 0.5j)))
    return [layout[index] for index in rng.permutation(min(len(layout), max_count))]


def _sample_lattice(rng: Generator, size: int, radius: float) -> Layout:
    """Samples a square or hexagonal lattice with jitter, rotation and vacancies."""
    spacing = 2 * radius * (rng.uniform(0.95, 1.1) + sample_uniform_or_zero(rng, 0.4, 0, 0.8))
    indices = np.arange(-int(size / spacing) - 1, int(size / spacing) + 2)
    second_axis = cmath.exp(1j * math.pi / rng.choice([2, 3]))
    points = (indices + second_axis * indices[:, None] + complex(*rng.random(2))).ravel()
    jitter = sample_uniform_or_zero(rng, 0.6, 0, 0.06)
    points += rng.normal(0, jitter, 2 * len(points)).view(complex)
    points = spacing * points * cmath.exp(1j * sample_uniform_or_zero(rng, 0.6, 0, math.pi))
    is_visible = np.maximum(abs(points.real), abs(points.imag)) < size / 2 + radius
    is_occupied = rng.random(len(points)) >= sample_uniform_or_zero(rng, 0.5, 0, 0.3)
    points = points[is_visible & is_occupied]
    centres = points[np.argsort(abs(points))][: 2 * MAX_INSTANCES] + size * (0.5 + 0.5j)
    return [(centre, radius) for centre in centres.tolist()]
