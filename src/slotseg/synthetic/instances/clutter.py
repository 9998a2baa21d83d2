"""Generates opaque objects of several parts and colours, on photos and on each other."""

import cmath
import math
from functools import reduce

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw
from scipy import ndimage

from slotseg.core.types import Labels, Pixels
from slotseg.synthetic.instances.backgrounds import render_background
from slotseg.synthetic.instances.compound_shapes import (
    rasterize_parts,
    sample_box,
    sample_parts,
    sample_round_assembly,
    sample_stack,
)
from slotseg.synthetic.instances.degradation import degrade_image
from slotseg.synthetic.instances.layouts import sample_central_layout
from slotseg.synthetic.instances.noise import (
    convert_to_image,
    generate_gradient,
    sample_log_uniform,
    sample_uniform_or_zero,
)
from slotseg.synthetic.instances.render import CutoutSampler, composite_instances
from slotseg.synthetic.instances.sprites import (
    Sprite,
    TextureSampler,
    render_sprite,
    sample_appearance,
)

_MAX_SPRITES = 4
_MAX_ASSEMBLY_SPRITES = 7
_ASSEMBLY_RADIUS_RANGE = 12, 45
_SUPPORT_PROBABILITY = 0.3
_MAX_SPRITE_SIZE = 128


def generate_cluttered_instances(
    rng: Generator, size: int, sample_texture: TextureSampler, sample_cutouts: CutoutSampler | None
) -> tuple[Pixels, Labels]:
    """Generates opaque objects of several parts and colours, mostly on a photo.

    Args:
        rng: The random generator.
        size: Width and height in pixels.
        sample_texture: A source of photographic textures for objects and backgrounds.
        sample_cutouts: A source of real objects, which replace some of the procedural ones.

    Returns:
        uint8 pixels of shape (size, size, 3), and labels of shape (size, size) with 0 for the
        background.
    """
    radius = size * sample_log_uniform(rng, 0.075, 0.28)
    is_flat = rng.random() < 0.06
    image = render_background(rng, size, rng.random(3, np.float32), is_flat)
    if not is_flat and rng.random() < 0.85:
        image = Image.blend(image, sample_texture(size, rng), min(1, rng.uniform(0.3, 2)))
    layout = sample_central_layout(rng, size, radius, 9)
    sprite_size = min(_MAX_SPRITE_SIZE, round(3 * radius))
    sprites = [
        sample_cutouts(1, rng)[0]
        if sample_cutouts and rng.random() < 0.22
        else render_patterned_sprite(rng, sprite_size, sample_texture, is_flat)
        for _ in range(min(len(layout), _MAX_SPRITES))
    ]
    labels = Image.new("I", image.size)
    composite_instances(rng, image, labels, sprites, layout, rng.random() < 0.55, is_flat)
    if not is_flat and rng.random() < 0.6:
        image = degrade_image(rng, image, 12, rng.random() < 0.1)
    return np.asarray(image), np.asarray(labels)


def generate_assemblies(
    rng: Generator, size: int, sample_texture: TextureSampler, sample_cutouts: CutoutSampler | None
) -> tuple[Pixels, Labels]:
    """Generates overlapping objects of several parts, which sometimes lie on a larger object.

    The arguments and the result are those of `generate_cluttered_instances`.
    """
    radius = sample_log_uniform(rng, *_ASSEMBLY_RADIUS_RANGE)
    colour = rng.uniform(0.1, 0.9) + rng.normal(0, 0.12, 3).astype(np.float32)
    image = render_background(rng, size, colour, is_flat=False)
    if weight := min(1, sample_uniform_or_zero(rng, 0.65, 0.2, 1.6)):
        image = Image.blend(image, sample_texture(size, rng), weight)
    labels = Image.new("I", image.size)
    layouts = (sample_central_layout(rng, size, radius, int(rng.integers(4, 15))) for _ in range(3))
    layout = max(layouts, key=len)
    if radius < size / 9 and rng.random() < _SUPPORT_PROBABILITY:
        mask = rasterize_parts(sample_box(rng), _MAX_SPRITE_SIZE)[0]
        appearance = sample_appearance(rng, colour, is_grayscale=False, is_flat=False)
        support = render_sprite(rng, mask, appearance, colour, None)
        position = size * complex(*rng.uniform(0.4, 0.6, 2)), size * rng.uniform(0.27, 0.4)
        composite_instances(rng, image, labels, [support], [position], True, False)
    sprite_size = min(_MAX_SPRITE_SIZE, round(3 * radius))
    sprites = []
    for draw in rng.random(min(len(layout), _MAX_ASSEMBLY_SPRITES)):
        if draw < 0.65:
            sprites.append(_render_assembly_sprite(rng, sprite_size, colour, sample_texture))
        elif draw < 0.8 and sample_cutouts:
            sprites += sample_cutouts(1, rng)
        else:
            sprites.append(render_patterned_sprite(rng, sprite_size, sample_texture, False))
    composite_instances(rng, image, labels, sprites, layout, rng.random() < 0.8, False)
    if rng.random() < 0.5:
        image = degrade_image(rng, image, 14, is_grayscale=False)
    return np.asarray(image), np.asarray(labels)


def _render_assembly_sprite(
    rng: Generator, size: int, background_colour: np.ndarray, sample_texture: TextureSampler
) -> Sprite:
    """Shades each part of an object as a solid of its own, which may differ in its material."""
    samplers = sample_round_assembly, sample_stack, sample_parts
    parts = samplers[rng.choice(len(samplers), p=[0.35, 0.4, 0.25])](rng)
    part_masks = rasterize_parts(parts, size)
    appearance = sample_appearance(rng, background_colour, is_grayscale=False, is_flat=False)
    appearance = appearance._replace(
        colour_std=0,
        dome_strength=0,
        rim_strength=-rng.uniform(0, 0.35),
        light_direction=cmath.rect(rng.uniform(0.1, 0.5), rng.normal(math.pi / 2, 0.8)),
        noise_strength=0.3 * appearance.noise_strength,
    )
    image = convert_to_image(np.broadcast_to(appearance.colour, (size, size, 3)))
    own_material_probability = min(1, rng.uniform(0, 1.4))
    for index in rng.permutation(len(parts)):
        shading = appearance
        if rng.random() < own_material_probability:
            shading = appearance._replace(
                colour=_sample_colour(rng).astype(np.float32),
                texture_weight=sample_uniform_or_zero(rng, 0.4, 0.2, 0.9),
            )
        part = render_sprite(rng, part_masks[index], shading, background_colour, sample_texture)
        image.paste(part.image, mask=part.mask)
    return Sprite(image, reduce(ImageChops.lighter, part_masks))


def render_patterned_sprite(
    rng: Generator, size: int, sample_texture: TextureSampler, is_flat: bool
) -> Sprite:
    """Colours each part of a random shape, and adds markings whose edges are not its outline.

    Args:
        rng: The random generator.
        size: The sprite's width and height in pixels.
        sample_texture: A source of photographic textures.
        is_flat: Whether the sprite has a single colour.
    """

    def sample_fill() -> Image.Image:
        colour = _sample_colour(rng)
        fill = Image.new("RGB", (size, size), tuple((255 * colour).astype(int).tolist()))
        weight = 0 if is_flat else min(1, sample_uniform_or_zero(rng, 0.8, 0.05, 1.5))
        return Image.blend(fill, sample_texture(size, rng), weight) if weight else fill

    part_masks = rasterize_parts(sample_parts(rng), size)
    mask, image = reduce(ImageChops.lighter, part_masks), sample_fill()
    if is_flat:
        return Sprite(image, mask)
    for part_mask in part_masks[1:] if rng.random() < 0.4 else ():
        image.paste(sample_fill(), mask=part_mask)
    for _ in range(rng.choice(4, p=[0.45, 0.25, 0.2, 0.1])):
        image.paste(sample_fill(), mask=_draw_marking(rng, mask))
    blurred_mask = ndimage.uniform_filter(np.asarray(mask, np.float32) / 255, max(2, size // 8))
    shading = 1 + sample_uniform_or_zero(rng, 0.5, -0.3, 1) * (blurred_mask - 1)
    shading += sample_uniform_or_zero(rng, 0.6, 0, 0.4) * generate_gradient(rng, size)
    return Sprite(convert_to_image(np.asarray(image) * shading[..., None] / 255), mask)


def _sample_colour(rng: Generator) -> np.ndarray:
    """Returns any colour, or a grey that is often near black or white."""
    return rng.random(3) if rng.random() < 0.6 else np.full(3, rng.beta(0.6, 0.6))


def _draw_marking(rng: Generator, mask: Image.Image) -> Image.Image:
    """Returns the mask of a band, a patch, or a shrunk copy of the object's `mask`."""
    size = mask.width
    marking = Image.new("L", mask.size)
    selector = rng.random()
    if selector < 0.2:
        inset = math.ceil(size * rng.uniform(0.03, 0.25))
        marking.paste(mask.resize((size - 2 * inset,) * 2), (inset, inset))
        return marking
    (left, right), (top, bottom) = np.sort(rng.uniform(-0.1, 1.1, (2, 2)) * size).tolist()
    if selector < 0.6:
        ImageDraw.Draw(marking).rectangle((0, top, size, bottom), 255)
    elif selector < 0.8:
        ImageDraw.Draw(marking).rectangle((left, top, right, bottom), 255)
    else:
        ImageDraw.Draw(marking).ellipse((left, top, right, bottom), 255)
    return marking
