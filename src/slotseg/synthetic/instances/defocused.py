"""Generates grey solids whose edges are blurred over several pixels, as in enlarged micrographs."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageFilter
from skimage.segmentation import expand_labels

from slotseg.core.types import Labels, Pixels, resize_labels
from slotseg.synthetic.instances.backgrounds import render_background
from slotseg.synthetic.instances.degradation import degrade_image
from slotseg.synthetic.instances.layouts import sample_central_layout
from slotseg.synthetic.instances.noise import convert_to_image, sample_log_uniform
from slotseg.synthetic.instances.render import composite_instances
from slotseg.synthetic.instances.shapes import rasterize_outline, sample_shape_family
from slotseg.synthetic.instances.sprites import render_sprite, sample_appearance

_SUPERSAMPLING = 2
_RADIUS_RANGE = 5, 26
_BLUR_RANGE = 0.7, 1.9
_FLUORESCENT_PROBABILITY = 0.42
_DARK_PROBABILITY = 0.8
# An annotator draws the outline where the edge fades out, which is beyond its half maximum.
_GROWTH_PER_SIGMA = 0.9
_MAX_INSTANCES = 30
_SPRITE_COUNT = 4
_SPRITE_SIZE = 64


def generate_defocused_instances(rng: Generator, size: int) -> tuple[Pixels, Labels]:
    """Generates solids that absorb, scatter or fluoresce.

    A label includes the blurred edge, except in fluorescence, where shot noise hides its tail.

    Args:
        rng: The random generator.
        size: Width and height in pixels.

    Returns:
        uint8 pixels of shape (size, size, 3), and labels of shape (size, size) with 0 for the
        background.
    """
    canvas_size = _SUPERSAMPLING * size
    background_level, object_level = rng.uniform(0, 0.4), rng.uniform(0.55, 0.95)
    is_fluorescent = rng.random() < _FLUORESCENT_PROBABILITY
    if is_fluorescent:
        background_level, object_level = rng.uniform(0, 0.08), sample_log_uniform(rng, 0.12, 0.6)
    elif rng.random() < _DARK_PROBABILITY:
        background_level, object_level = object_level, background_level
    background_colour = np.full(3, background_level, np.float32)
    image = render_background(rng, size, background_colour, is_flat=is_fluorescent)
    image = image.resize((canvas_size, canvas_size))
    appearance = sample_appearance(rng, background_colour, is_grayscale=True, is_flat=False)
    appearance = appearance._replace(colour=np.full(3, object_level, np.float32))
    sample_outline = sample_shape_family(rng)
    masks = [rasterize_outline(sample_outline(rng), _SPRITE_SIZE) for _ in range(_SPRITE_COUNT)]
    sprites = [render_sprite(rng, mask, appearance, background_colour, None) for mask in masks]
    radius = _SUPERSAMPLING * sample_log_uniform(rng, *_RADIUS_RANGE)
    layout = sample_central_layout(rng, canvas_size, radius, _MAX_INSTANCES)
    labels = Image.new("I", image.size)
    composite_instances(rng, image, labels, sprites, layout, is_upright=False, is_flat=True)

    sigma = rng.uniform(*_BLUR_RANGE)
    blur, image = ImageFilter.GaussianBlur(sigma), image.reduce(_SUPERSAMPLING)
    if is_fluorescent:
        pixels = _add_shot_noise(rng, image.filter(blur))
        return pixels, resize_labels(np.asarray(labels), size, size)
    pixels = np.asarray(degrade_image(rng, image, 7, is_grayscale=True).filter(blur))
    grown_labels = expand_labels(np.asarray(labels), _SUPERSAMPLING * _GROWTH_PER_SIGMA * sigma)
    return pixels, resize_labels(grown_labels, size, size)


def _add_shot_noise(rng: Generator, image: Image.Image) -> Pixels:
    values = np.asarray(image.convert("L"), np.float32) / 255
    noise = rng.standard_normal(values.shape, np.float32) * sample_log_uniform(rng, 0.005, 0.04)
    return np.asarray(convert_to_image(values + np.sqrt(values + 0.02) * noise).convert("RGB"))
