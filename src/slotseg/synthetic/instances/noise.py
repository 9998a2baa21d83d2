"""Scalar distributions and smooth random fields for synthetic images."""

import math

import numpy as np
from numpy.random import Generator
from PIL import Image


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Returns a value in [low, high) whose logarithm is uniform."""
    return low * (high / low) ** rng.random()


def sample_uniform_or_zero(rng: Generator, probability: float, low: float, high: float) -> float:
    """Returns a uniform value in [low, high) with `probability`, and 0 otherwise."""
    return rng.uniform(low, high) if rng.random() < probability else 0.0


def generate_smooth_noise(
    rng: Generator, size: int, scale: float, aspect_ratio: float = 1
) -> np.ndarray:
    """Generates Gaussian noise on a coarse grid and upsamples it bicubically.

    Args:
        rng: The random generator.
        size: Output width and height in pixels.
        scale: Vertical correlation length in pixels.
        aspect_ratio: Horizontal correlation length as a multiple of `scale`.

    Returns:
        Floats of shape (size, size), with a standard deviation near 1.
    """
    shape = [min(size, int(size / extent) + 2) for extent in (scale, scale * aspect_ratio)]
    coarse = Image.fromarray(rng.standard_normal(shape, np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))


def generate_gradient(rng: Generator, size: int) -> np.ndarray:
    """Returns a linear ramp of shape (size, size), from -1 to 1 in a random direction."""
    coordinates = np.linspace(-1, 1, size, dtype=np.float32)
    angle = rng.uniform(0, math.tau)
    return math.cos(angle) * coordinates + math.sin(angle) * coordinates[:, None]


def convert_to_image(values: np.ndarray) -> Image.Image:
    """Quantises floats in [0, 1], of shape (height, width[, 3]), to an 8-bit image."""
    return Image.fromarray((values * 255 + 0.5).clip(0, 255).astype(np.uint8))
