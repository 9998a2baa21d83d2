"""Composites sprites on a background, and returns the image with its label map."""

import cmath
import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageFilter

from slotseg.core.types import Labels, Pixels
from slotseg.synthetic.instances.backgrounds import add_captions, render_background
from slotseg.synthetic.instances.degradation import degrade_image
from slotseg.synthetic.instances.layouts import Layout, sample_layout
from slotseg.synthetic.instances.noise import sample_log_uniform, sample_uniform_or_zero
from slotseg.synthetic.instances.shapes import rasterize_outline, sample_shape_family
from slotseg.synthetic.instances.sprites import (
    Sprite,
    TextureSampler,
    render_sprite,
    sample_appearance,
)

CutoutSampler = Callable[[int, Generator], list[Sprite]]
"""Returns the given number of objects cut from real images."""

# The probability of each range of instance radii, in pixels.
_RADIUS_RANGES = {(1.2, 7): 0.18, (7, 30): 0.52, (30, 110): 0.3}
_EMPTY_PROBABILITY = 0.06
_FLAT_PROBABILITY = 0.1
_GRAYSCALE_PROBABILITY = 0.55
_CUTOUT_PROBABILITY = 0.2
_CAPTION_PROBABILITY = 0.25
_MAX_SPRITE_SIZE = 112
_MAX_TOTAL_SPRITE_PIXELS = 40_000


def generate_instances(
    rng: Generator,
    size: int,
    sample_texture: TextureSampler | None = None,
    sample_cutouts: CutoutSampler | None = None,
) -> tuple[Pixels, Labels]:
    """Generates one image with zero to several hundred instances.

    Args:
        rng: The random generator.
        size: Width and height in pixels.
        sample_texture: A source of photographic textures for sprites and backgrounds.
        sample_cutouts: A source of real objects, which replace procedural sprites in some images.

    Returns:
        uint8 pixels of shape (size, size, 3), and labels of shape (size, size) with 0 for the
        background.
    """
    range_index = rng.choice(len(_RADIUS_RANGES), p=list(_RADIUS_RANGES.values()))
    radius = sample_log_uniform(rng, *list(_RADIUS_RANGES)[range_index])
    uses_cutouts = sample_cutouts is not None and rng.random() < _CUTOUT_PROBABILITY
    is_flat = rng.random() < _FLAT_PROBABILITY
    is_grayscale = rng.random() < _GRAYSCALE_PROBABILITY and not uses_cutouts
    background_colour = (rng.random(1 if is_grayscale else 3) * np.ones(3)).astype(np.float32)
    if rng.random() < 0.25:
        background_colour *= rng.uniform(0, 0.2)
    # Very small instances are rendered on one quadrant, which is then mirrored.
    is_mirrored = radius < 4 and rng.random() < 0.5
    image = render_background(rng, size // 2 if is_mirrored else size, background_colour, is_flat)
    if sample_texture and rng.random() < 0.12:
        blurred_texture = sample_texture(int(rng.integers(2, 9)), rng).resize(image.size)
        image = Image.blend(image, blurred_texture, rng.uniform(0.3, 0.8))
    labels = Image.new("I", image.size)
    if rng.random() >= _EMPTY_PROBABILITY:
        layout = sample_layout(rng, image.width, radius)
        sprites = []
        if sample_cutouts and uses_cutouts:
            sprites = sample_cutouts(min(len(layout), 6), rng)
        is_upright = bool(sprites) and rng.random() < 0.7
        sprites = sprites or _generate_sprites(
            rng, len(layout), radius, background_colour, is_grayscale, is_flat, sample_texture
        )
        composite_instances(rng, image, labels, sprites, layout, is_upright, is_flat)
    if is_mirrored:
        image, labels = _mirror_quadrant(image, labels, size)
    if rng.random() < _CAPTION_PROBABILITY:
        add_captions(rng, image, labels)
    if not is_flat or rng.random() < 0.4:
        image = degrade_image(rng, image, 2 * radius, is_grayscale)
    return np.asarray(image), np.asarray(labels)


def composite_instances(
    rng: Generator,
    image: Image.Image,
    labels: Image.Image,
    sprites: list[Sprite],
    layout: Layout,
    is_upright: bool,
    is_flat: bool,
) -> None:
    """Pastes a random sprite at each position of `layout`, under a new label, in place.

    Args:
        rng: The random generator.
        image: The RGB image to draw on.
        labels: Its label map, in mode "I".
        sprites: The sprites to choose from.
        layout: The centre and radius of each instance.
        is_upright: Limits rotation to 0.1 radians, and disables fading and translucency.
        is_flat: Disables shadows, fading and translucency.
    """
    max_angle = 0.1
    if not is_upright:
        max_angle = math.pi if rng.random() < 0.75 else 0.0
    max_fade = sample_uniform_or_zero(rng, 0 if is_flat else 0.45, 0.1, 0.75)
    is_translucent = rng.random() < 0.15 and not (is_flat or is_upright)
    shadow_opacity = sample_uniform_or_zero(rng, 0 if is_flat else 0.3, 0.2, 0.8)
    shadow_offset = complex(*rng.normal(0, 0.15, 2))
    background = image.copy()
    first_label = int(np.asarray(labels).max()) + 1
    for label, (centre, radius) in enumerate(layout, first_label):
        sprite = sprites[rng.integers(len(sprites))]
        angle = max_angle * rng.uniform(-1, 1)
        patch, mask, corner = _transform_sprite(sprite, centre, radius, angle)
        box = (*corner, corner[0] + mask.width, corner[1] + mask.height)
        if shadow_opacity and radius > 5:
            shadow = Image.new("L", (2 * mask.width, 2 * mask.height))
            shadow.paste(int(255 * shadow_opacity), (mask.width // 2, mask.height // 2), mask)
            shadow = shadow.filter(ImageFilter.BoxBlur(radius / 6))
            origin = complex(*corner) + shadow_offset * radius - complex(*mask.size) / 2
            image.paste(0, (int(origin.real), int(origin.imag)), shadow)
        if max_fade and not is_upright:
            patch = Image.blend(patch, background.crop(box), max_fade * rng.random())
        if is_translucent:
            contrast = ImageChops.subtract(patch, background.crop(box), offset=128)
            patch = Image.blend(patch, ImageChops.add(image.crop(box), contrast, offset=-128), 0.7)
        image.paste(patch, corner, mask)
        labels.paste(label, corner, mask.convert("1", dither=Image.Dither.NONE))


def _generate_sprites(
    rng: Generator,
    instance_count: int,
    radius: float,
    background_colour: np.ndarray,
    is_grayscale: bool,
    is_flat: bool,
    sample_texture: TextureSampler | None,
) -> list[Sprite]:
    size = int(np.clip(2.6 * radius, 10, _MAX_SPRITE_SIZE))
    has_several_classes = rng.random() < (0.15 if is_grayscale else 0.5)
    sprites: list[Sprite] = []
    for _ in range(max(1, min(instance_count, 7, _MAX_TOTAL_SPRITE_PIXELS // size**2))):
        if not sprites or has_several_classes:
            sample_outline = sample_shape_family(rng)
            appearance = sample_appearance(rng, background_colour, is_grayscale, is_flat)
        mask = rasterize_outline(sample_outline(rng), size)
        sprites.append(render_sprite(rng, mask, appearance, background_colour, sample_texture))
    return sprites


def _transform_sprite(
    sprite: Sprite, centre: complex, radius: float, angle: float
) -> tuple[Image.Image, Image.Image, tuple[int, int]]:
    """Rotates `sprite` and scales it to the area of a disc of `radius`, unless it is very thin."""
    width, height = sprite.mask.size
    area = max(0.2, sprite.foreground_fraction) * width * height
    scale = radius * math.sqrt(math.pi / area)
    half_extent = min(scale * math.hypot(width, height), 1000) / 2
    corner = math.floor(centre.real - half_extent), math.floor(centre.imag - half_extent)
    step = cmath.rect(1 / scale, angle)
    origin = (complex(*corner) - centre) * step + complex(width, height) / 2
    matrix = step.real, -step.imag, origin.real, step.imag, step.real, origin.imag
    size = (math.ceil(2 * half_extent) + 1,) * 2
    patch, mask = (
        layer.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        for layer in (sprite.image, sprite.mask)
    )
    return patch, mask, corner


def _mirror_quadrant(
    image: Image.Image, labels: Image.Image, size: int
) -> tuple[Image.Image, Image.Image]:
    """Pads to `size` by reflection, and gives each reflected instance a new label."""
    padding = [(0, size - image.width)] * 2
    ids = np.pad(np.asarray(labels), padding, "symmetric")
    tile_index = np.arange(size, dtype=np.int32) // image.width
    ids += (ids > 0) * (tile_index + 3 * tile_index[:, None]) * ids.max()
    pixels = np.pad(np.asarray(image), [*padding, (0, 0)], "symmetric")
    return Image.fromarray(pixels).copy(), Image.fromarray(ids).copy()
