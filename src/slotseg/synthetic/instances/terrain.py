"""Generates groups of small objects on a cluttered ground, as seen from above."""

import cmath
import math
from functools import partial, reduce

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw

from slotseg.core.types import Labels, Pixels, resize_labels
from slotseg.synthetic.instances.clutter import render_patterned_sprite
from slotseg.synthetic.instances.compound_shapes import (
    rasterize_parts,
    sample_box,
    sample_symmetric_shape,
)
from slotseg.synthetic.instances.degradation import degrade_image
from slotseg.synthetic.instances.layouts import Layout
from slotseg.synthetic.instances.noise import (
    convert_to_image,
    generate_smooth_noise,
    sample_log_uniform,
    sample_uniform_or_zero,
)
from slotseg.synthetic.instances.render import composite_instances
from slotseg.synthetic.instances.shapes import sample_shape_family
from slotseg.synthetic.instances.sprites import (
    Sprite,
    TextureSampler,
    render_sprite,
    sample_appearance,
)

_RADIUS_RANGES = (2.5, 9), (9, 26)
_SMALL_PROBABILITY = 0.25
# Objects below this radius are rendered on a canvas of twice the size, which is then shrunk.
_MIN_RENDERED_RADIUS = 7
_MAX_SPRITE_SIZE = 96
_MAX_GROUP_SIDE = 8
_PAD_PROBABILITY = 0.5
_SHADOW_PROBABILITY = 0.5
_SQUARE = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j])


def generate_terrain_instances(
    rng: Generator, size: int, sample_texture: TextureSampler
) -> tuple[Pixels, Labels]:
    """Generates rows and scatters of similar objects among unlabelled parcels, lines and specks.

    Args:
        rng: The random generator.
        size: Width and height in pixels.
        sample_texture: A source of photographic textures that show no objects.

    Returns:
        uint8 pixels of shape (size, size, 3), and labels of shape (size, size) with 0 for the
        background.
    """
    radius = sample_log_uniform(rng, *_RADIUS_RANGES[rng.random() >= _SMALL_PROBABILITY])
    factor = 2 if radius < _MIN_RENDERED_RADIUS else 1
    canvas_size, radius = factor * size, factor * radius
    direction = cmath.exp(1j * sample_uniform_or_zero(rng, 0.75, 0, math.pi))
    image = _render_ground(rng, canvas_size, radius, direction, sample_texture)
    labels = Image.new("I", image.size)
    sun_direction = cmath.exp(1j * rng.uniform(0, math.tau))
    for _ in range(rng.integers(1, 4) + int(canvas_size / radius / 25)):
        own_radius = radius * math.exp(rng.normal(0, 0.3))
        sprite = _render_object(rng, own_radius, sample_texture)
        left, top, right, bottom = sprite.mask.getbbox() or (0, 0, 1, 1)
        area = max(0.2, sprite.foreground_fraction) * sprite.mask.width**2
        extent = own_radius * math.sqrt(math.pi / area) * np.array([right - left, bottom - top])
        layout = _sample_group(rng, canvas_size, own_radius, extent, direction)
        occupied = np.asarray(labels.resize((size // 4,) * 2, Image.Resampling.NEAREST)).nonzero()
        positions = 4 * factor * (occupied[1] + 1j * occupied[0])
        layout = [item for item in layout if (abs(positions - item[0]) > own_radius).all()]
        is_aligned = rng.random() < 0.7
        if is_aligned:
            degrees = -math.degrees(cmath.phase(direction))
            layers = sprite.image, sprite.mask
            sprite = Sprite(
                *(layer.rotate(degrees, Image.Resampling.BILINEAR, True) for layer in layers)
            )
        if layout and rng.random() < _PAD_PROBABILITY:
            _draw_pad(rng, image, labels, layout, direction, sample_texture)
        if is_aligned and rng.random() < _SHADOW_PROBABILITY:
            _cast_shadows(rng, image, sprite, layout, sun_direction)
        composite_instances(rng, image, labels, [sprite], layout, is_aligned, is_flat=False)
    image = image.reduce(factor)
    if rng.random() < 0.5:
        image = degrade_image(rng, image, radius / factor, rng.random() < 0.1)
    return np.asarray(image), resize_labels(np.asarray(labels), size, size)


def _sample_colour(rng: Generator) -> np.ndarray:
    """Returns a muted RGB colour in [0, 1]."""
    saturation = sample_uniform_or_zero(rng, 0.8, 0, 0.4)
    return (rng.uniform(0.15, 0.7) * (1 + saturation * rng.uniform(-1, 1, 3))).astype(np.float32)


def _render_surface(
    rng: Generator, size: int, radius: float, sample_texture: TextureSampler
) -> Image.Image:
    """Returns a muted colour with noise, and with a photo that is tiled to fine detail."""
    noise = generate_smooth_noise(rng, size, max(1.5, radius * sample_log_uniform(rng, 0.1, 0.6)))
    shading = 1 + sample_log_uniform(rng, 0.02, 0.45) * noise
    image = convert_to_image(_sample_colour(rng) * shading[..., None])
    if weight := sample_uniform_or_zero(rng, 0.65, 0.2, 0.95):
        side = min(size, max(size // 4, round(radius * rng.uniform(5, 20))))
        padding = (0, size - side), (0, size - side), (0, 0)
        texture = np.pad(np.asarray(sample_texture(side, rng)), padding, "symmetric")
        image = Image.blend(image, Image.fromarray(texture), weight)
    return image


def _draw_rectangle(
    direction: complex,
    image: Image.Image,
    centre: complex,
    extent: complex,
    fill: int | tuple[int, ...],
) -> None:
    """Fills a rectangle along `direction`, whose half sides are the parts of `extent`."""
    corners = _SQUARE.real * extent.real + 1j * _SQUARE.imag * extent.imag
    ImageDraw.Draw(image).polygon((centre + corners * direction).view(float).tolist(), fill)


def _draw_pad(
    rng: Generator,
    image: Image.Image,
    labels: Image.Image,
    layout: Layout,
    direction: complex,
    sample_texture: TextureSampler,
) -> None:
    """Draws a bordered parcel under the group `layout`, in place. It is ground, not an object."""
    radius = layout[0][1]
    points = np.array([centre for centre, _ in layout]) / direction
    low = complex(points.real.min(), points.imag.min())
    high = complex(points.real.max(), points.imag.max())
    inner_margin = rng.uniform(1.2, 2.2)
    for margin in inner_margin + rng.uniform(0.1, 0.8), inner_margin:
        mask = Image.new("L", image.size)
        extent = (high - low) / 2 + margin * radius * (1 + 1j)
        _draw_rectangle(direction, mask, direction * (low + high) / 2, extent, 255)
        mask.paste(0, mask=Image.fromarray(np.asarray(labels) > 0))
        image.paste(_render_surface(rng, image.width, radius, sample_texture), mask=mask)


def _cast_shadows(
    rng: Generator, image: Image.Image, sprite: Sprite, layout: Layout, sun_direction: complex
) -> None:
    """Darkens `image` beside each position of `layout`, as tall copies of `sprite` would."""
    offset = sun_direction * rng.uniform(0.25, 0.9)
    shifted_layout = [(centre - offset * radius, radius) for centre, radius in layout]
    shadows = image.copy()
    silhouette = Sprite(Image.new("RGB", sprite.mask.size), sprite.mask)
    composite_instances(
        rng, shadows, Image.new("I", image.size), [silhouette], shifted_layout, True, True
    )
    image.paste(Image.blend(image, shadows, rng.uniform(0.4, 0.95)))


def _render_ground(
    rng: Generator, size: int, radius: float, direction: complex, sample_texture: TextureSampler
) -> Image.Image:
    """Renders parcels, lines along `direction`, and specks that are far smaller than `radius`."""
    draw_rectangle = partial(_draw_rectangle, direction)

    def sample_fill() -> tuple[int, ...]:
        return tuple((255 * _sample_colour(rng) * rng.uniform(0.3, 1.8)).astype(int).tolist())

    image = _render_surface(rng, size, radius, sample_texture)
    for _ in range(rng.integers(4)):
        mask = Image.new("L", image.size)
        if rng.random() < 0.35:
            field = generate_smooth_noise(rng, size, size / 3) - rng.uniform(0, 1)
            mask = convert_to_image(10 * field + 2 * generate_smooth_noise(rng, size, radius / 2))
        else:
            extent = size * complex(
                *rng.permutation([rng.uniform(0.08, 0.4), rng.uniform(0.5, 1.5)])
            )
            draw_rectangle(mask, size * complex(*rng.random(2)), extent, 255)
        image.paste(_render_surface(rng, size, radius, sample_texture), mask=mask)
    for _ in range(rng.integers(5)):
        fill, width = sample_fill(), radius * sample_log_uniform(rng, 0.02, 0.5)
        extent = complex(*rng.permutation([width, size * rng.uniform(0.4, 1.5)]))
        for _ in range(rng.integers(1, 5)):
            draw_rectangle(image, size * complex(*rng.random(2)), extent, fill)
    for _ in range(rng.integers(5)):
        centre, spread = size * complex(*rng.random(2)), radius * rng.uniform(1, 6)
        fills = [sample_fill() for _ in range(4)]
        for index in range(rng.integers(5, 90)):
            position = centre + spread * direction * complex(*rng.uniform(-1, 1, 2))
            extent = radius * complex(*rng.uniform(0.02, 0.2, 2))
            draw_rectangle(image, position, extent, fills[index % len(fills)])
    return image


def _sample_group(
    rng: Generator, size: int, radius: float, extent: np.ndarray, direction: complex
) -> Layout:
    """Samples tight or loose rows along `direction`, of objects of `extent` (width, height)."""
    column_count, row_count = (
        int(sample_log_uniform(rng, 1, _MAX_GROUP_SIDE + 1)) for _ in range(2)
    )
    is_loose = rng.random() < 0.4
    spacing = extent + radius * (rng.uniform(2, 6, 2) if is_loose else rng.uniform(0.1, 1.6, 2))
    x = (np.arange(column_count) - (column_count - 1) / 2) * spacing[0]
    y = (np.arange(row_count) - (row_count - 1) / 2) * spacing[1]
    points = (x + 1j * y[:, None]).ravel()
    points += radius * rng.normal(0, 0.8 if is_loose else 0.03, 2 * len(points)).view(complex)
    centres = size * complex(*rng.uniform(0.1, 0.9, 2)) + direction * points
    return [
        (centre, radius * rng.uniform(0.93, 1.07))
        for centre in centres.tolist()
        if -radius < min(centre.real, centre.imag) and max(centre.real, centre.imag) < size + radius
    ]


def _render_object(rng: Generator, radius: float, sample_texture: TextureSampler) -> Sprite:
    size = int(np.clip(3.5 * radius, 16, _MAX_SPRITE_SIZE))
    selector = rng.random()
    if selector < 0.3:
        return render_patterned_sprite(rng, size, sample_texture, is_flat=False)
    if selector < 0.55:
        parts = sample_symmetric_shape(rng)
    else:
        parts = sample_box(rng) if selector < 0.65 else [sample_shape_family(rng)(rng).points]
    ground_colour = _sample_colour(rng)
    appearance = sample_appearance(rng, ground_colour, rng.random() < 0.3, is_flat=False)
    if rng.random() < 0.45:
        appearance = appearance._replace(
            colour=np.full(3, rng.uniform(0.75, 1), np.float32), colour_std=0.02
        )
    appearance = appearance._replace(dome_strength=0.3 * appearance.dome_strength)
    mask = reduce(ImageChops.lighter, rasterize_parts(parts, size))
    return render_sprite(rng, mask, appearance, ground_colour, None)
