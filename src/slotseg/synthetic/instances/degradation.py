"""Simulates blur, sensor noise, contrast loss, JPEG compression and upsampling."""

import io

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter

from slotseg.synthetic.instances.noise import (
    convert_to_image,
    sample_log_uniform,
    sample_uniform_or_zero,
)


def degrade_image(
    rng: Generator, image: Image.Image, min_feature_size: float, is_grayscale: bool
) -> Image.Image:
    """Applies a random subset of the degradations.

    Args:
        rng: The random generator.
        image: An RGB image.
        min_feature_size: Size in pixels of the smallest feature that must stay visible.
        is_grayscale: Whether to remove the colour.

    Returns:
        An RGB image of the same size.
    """
    width, height = image.size
    if is_grayscale:
        image = image.convert("L")
    if sigma := sample_uniform_or_zero(rng, 0.45, 0, min(3.5, min_feature_size / 10)):
        image = image.filter(ImageFilter.GaussianBlur(sigma))
    # Noise is added at a lower resolution, because tiled inference upsamples the noise too.
    max_factor = min(5, max(1, min_feature_size / 7))
    factor = sample_log_uniform(rng, 1, max_factor) if rng.random() < 0.6 else 1
    image = image.resize((round(width / factor), round(height / factor)), reducing_gap=2)
    values = np.asarray(image, np.float32) / 255
    if rng.random() < 0.7:
        noise = rng.standard_normal(values.shape[:2], np.float32)
        noise = noise * sample_log_uniform(rng, 0.003, 0.1)
        noise_gain = np.sqrt(values + 0.02) if rng.random() < 0.5 else np.float32(0.7)
        values += noise_gain * (noise if is_grayscale else noise[..., None])
    if rng.random() < 0.2:
        contrast = rng.uniform(0.25, 0.8)
        values = contrast * values + sample_uniform_or_zero(rng, 0.5, 0, 1 - contrast)
    image = convert_to_image(values)
    if rng.random() < 0.3:
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=int(rng.integers(35, 92)))
        image = Image.open(buffer)
    return image.resize((width, height), Image.Resampling.BICUBIC).convert("RGB")
