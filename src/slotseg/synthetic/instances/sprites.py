"""Shades a mask into a sprite, with procedural or photographic texture."""

import cmath
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from slotseg.synthetic.instances.noise import (
    convert_to_image,
    generate_gradient,
    generate_smooth_noise,
    sample_log_uniform,
    sample_uniform_or_zero,
)

TextureSampler = Callable[[int, Generator], Image.Image]
"""Returns a square crop of the given size from a real image."""


class Sprite:
    """An RGB image with an alpha mask.

    Args:
        image: The colours.
        mask: Alpha values of the same size, in mode "L".
    """

    def __init__(self, image: Image.Image, mask: Image.Image) -> None:
        self.image = image
        self.mask = mask
        self.foreground_fraction = float(np.asarray(mask).mean()) / 255


class Appearance(NamedTuple):
    """Shading parameters of one synthetic class. Strengths are relative to its contrast."""

    colour: np.ndarray
    colour_std: float
    dome_strength: float
    rim_strength: float
    rim_width: float
    light_direction: complex
    facet_strength: float
    noise_strength: float
    noise_scale: float
    spot_strength: float
    core_strength: float
    texture_weight: float


def sample_appearance(
    rng: Generator, background_colour: np.ndarray, is_grayscale: bool, is_flat: bool
) -> Appearance:
    """Samples the shading parameters of one class.

    Args:
        rng: The random generator.
        background_colour: RGB in [0, 1], of shape (3,), which the class must contrast with.
        is_grayscale: Whether all three channels are equal.
        is_flat: Disables all shading except the rim.

    Returns:
        The parameters for `render_sprite`.
    """
    while True:
        colour = rng.random(1 if is_grayscale else 3).astype(np.float32) * np.ones(3, np.float32)
        if np.abs(colour - background_colour).max() > rng.uniform(0.08, 0.4):
            break

    def sample_strength(probability: float, low: float, high: float) -> float:
        return sample_uniform_or_zero(rng, 0 if is_flat else probability, low, high)

    rim_strength = sample_uniform_or_zero(rng, 0.4, 0.15, 0.9) * rng.choice([-1, 1])
    if rng.random() < 0.06:
        # A nearly transparent object, of which only the rim is visible.
        colour = background_colour + 0.1 * (colour - background_colour)
        rim_strength = math.copysign(0.8, 0.45 - background_colour.mean())
    return Appearance(
        colour,
        colour_std=0 if is_grayscale else sample_uniform_or_zero(rng, 0.5, 0, 0.4),
        dome_strength=sample_strength(0.55, 0.1, 0.8),
        rim_strength=rim_strength,
        rim_width=sample_log_uniform(rng, 0.03, 0.25),
        light_direction=sample_strength(0.4, 0.1, 0.5) * cmath.exp(1j * rng.uniform(0, math.tau)),
        facet_strength=sample_strength(0.22, 0.05, 0.25),
        noise_strength=sample_strength(0.7, 0.02, 0.3),
        noise_scale=sample_log_uniform(rng, 0.03, 0.35),
        spot_strength=sample_strength(0.2, -0.7, 0.9),
        core_strength=sample_strength(0.1, -0.5, 0.8),
        texture_weight=sample_strength(0.12 if is_grayscale else 0.35, 0.3, 1),
    )


def render_sprite(
    rng: Generator,
    mask: Image.Image,
    appearance: Appearance,
    background_colour: np.ndarray,
    sample_texture: TextureSampler | None,
) -> Sprite:
    """Shades `mask`, using its distance transform as a height map.

    Args:
        rng: The random generator.
        mask: A square alpha mask, in mode "L".
        appearance: The shading parameters.
        background_colour: RGB in [0, 1], of shape (3,).
        sample_texture: A source of photographic textures, if any.

    Returns:
        A sprite of the same size as `mask`.
    """
    size = mask.width
    distance = ndimage.distance_transform_edt(np.asarray(mask) > 127).astype(np.float32)
    depth = distance / max(1, distance.max())
    height = np.sqrt(1 - (1 - depth) ** 2)

    is_core = depth > rng.uniform(0.25, 0.6)
    contrast = 1 + appearance.dome_strength * (height - 1) + appearance.core_strength * is_core
    noise = generate_smooth_noise(rng, size, max(1.2, appearance.noise_scale * size))
    contrast += appearance.noise_strength * noise
    if appearance.spot_strength:
        spots = (generate_smooth_noise(rng, size, max(1.5, size / 9)) - 0.9).clip(0, 0.5)
        contrast += appearance.spot_strength * spots * 2

    rim_width = max(1.3, appearance.rim_width * distance.max())
    shading = appearance.rim_strength * np.exp(-((distance / rim_width) ** 2))
    if light := appearance.light_direction:
        slope_y, slope_x = np.gradient(ndimage.uniform_filter(height, 3) * distance.max())
        shading += (light.real * slope_x + light.imag * slope_y).clip(-0.6, 0.6)
    if appearance.facet_strength:
        planes = [generate_gradient(rng, size) + rng.normal(0, 0.2) for _ in range(4)]
        facet_shades = rng.normal(0, appearance.facet_strength, 4).astype(np.float32)
        shading += facet_shades[np.argmax(planes, 0)]

    jitter = appearance.colour_std * rng.standard_normal(3, np.float32)
    colour = (appearance.colour + jitter).clip(0, 1)
    values = background_colour + (colour - background_colour) * contrast[..., None]
    if sample_texture and appearance.texture_weight:
        texture = np.asarray(sample_texture(size, rng), np.float32) / 255
        values += appearance.texture_weight * (texture - values)
    values += shading[..., None] * (0.25 + 0.6 * values)
    return Sprite(convert_to_image(values), mask)
