"""Negative content for synthetic images: backgrounds, captions and scale bars."""

import string
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont

from slotseg.synthetic.instances.noise import (
    convert_to_image,
    generate_gradient,
    generate_smooth_noise,
    sample_log_uniform,
    sample_uniform_or_zero,
)

_CHARACTERS = list(string.ascii_letters + string.digits * 3 + "  ().:=/")
_FULL_LINE_LENGTH = 40


def render_background(rng: Generator, size: int, colour: np.ndarray, is_flat: bool) -> Image.Image:
    """Renders a background with random illumination, texture and step edges.

    Args:
        rng: The random generator.
        size: Width and height in pixels.
        colour: The base RGB colour in [0, 1], of shape (3,).
        is_flat: Whether to return the base colour alone.

    Returns:
        An RGB image.
    """
    if is_flat:
        return convert_to_image(np.broadcast_to(colour, (size, size, 3)))
    values = colour + _generate_illumination(rng, size)[..., None] * (0.12 + colour)
    # Step edges imitate a horizon, the corner of a wall, or the border of a support film.
    for _ in range(rng.choice(3, p=[0.7, 0.22, 0.08])):
        distance = generate_gradient(rng, size)
        curvature = sample_uniform_or_zero(rng, 0.5, 0, 0.2)
        distance = distance + curvature * generate_smooth_noise(rng, size, size / 2)
        step = ((distance - rng.uniform(-0.4, 0.6)) * sample_log_uniform(rng, 4, 200)).clip(0, 1)
        offset = rng.normal(0, 0.15) + rng.normal(0, sample_uniform_or_zero(rng, 0.4, 0, 0.15), 3)
        values += step[..., None] * offset.astype(np.float32)
    return convert_to_image(values)


def add_captions(rng: Generator, image: Image.Image, labels: Image.Image) -> None:
    """Draws one to three random captions, some with a scale bar, in place.

    Args:
        rng: The random generator.
        image: A square RGB image.
        labels: Its label map, which is set to 0 under each opaque caption box.
    """
    size = image.width
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(1, 4)):
        font_size = int(sample_log_uniform(rng, 5, size / 4))
        colour = ("white", "black")[rng.integers(2)]
        length = rng.choice([1, 3, 6, _FULL_LINE_LENGTH])
        text = "".join(rng.choice(_CHARACTERS, length))
        font = _load_font(font_size)
        x, y = (size * rng.beta(0.4, 0.4, 2) * 0.9).tolist()
        if length == _FULL_LINE_LENGTH:
            x = 0.0
        box = x - 3, y - 3, x + font.getlength(text) + 3, y + 1.6 * font_size + 3
        if rng.random() < 0.4:
            draw.rectangle(box, "black" if colour == "white" else "white")
            ImageDraw.Draw(labels).rectangle(box, 0)
        draw.text((x, y), text, colour, font, stroke_width=font_size // 25 * int(rng.integers(2)))
        if rng.random() < 0.5:
            top = y + 1.25 * font_size
            draw.rectangle((x, top, x + font_size * rng.uniform(2, 6), top + font_size / 6), colour)


def _generate_illumination(rng: Generator, size: int) -> np.ndarray:
    """Sums a ramp, a vignette, three octaves of noise and a periodic pattern, each at random."""
    field = sample_uniform_or_zero(rng, 0.5, 0, 0.35) * generate_gradient(rng, size)
    if vignette := sample_uniform_or_zero(rng, 0.25, 0.1, 0.5):
        squared_radius = generate_gradient(rng, size) ** 2 + generate_gradient(rng, size) ** 2
        field -= vignette * (squared_radius - 0.5)
    for probability, min_scale, max_scale in (0.5, size / 6, size), (0.2, 6, 30), (0.35, 1, 5):
        if amplitude := sample_uniform_or_zero(rng, probability, 0.01, 0.16):
            aspect_ratio = sample_log_uniform(rng, 0.05, 20) if rng.random() < 0.25 else 1
            scale = sample_log_uniform(rng, min_scale, max_scale)
            field += amplitude * generate_smooth_noise(rng, size, scale, aspect_ratio)
    if amplitude := sample_uniform_or_zero(rng, 0.06, 0.03, 0.25):
        frequency = sample_log_uniform(rng, 8, size / 1.5)
        for _ in range(rng.integers(1, 3)):
            sinusoid = np.sin(frequency * generate_gradient(rng, size))
            field += amplitude * sinusoid ** int(rng.choice([1, 16]))
    return field


@cache
def _load_font(size: int) -> Any:
    return ImageFont.load_default(size)
