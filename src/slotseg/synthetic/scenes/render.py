"""Renders a layout: shaded parts, cast shadows and an exact mask."""

from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from slotseg.synthetic.scenes.catalogue import ARM, ARM_PARTS, CATEGORY_PARTS, PART_COLOURS, Part
from slotseg.synthetic.scenes.layout import SceneObject, sample_objects
from slotseg.synthetic.scenes.surfaces import compute_pattern, compute_surface, render_background

# The supersampling factor, for antialiasing.
_SUPERSAMPLING = 2
_WINDOW_RADII = 1.3


class Scene(NamedTuple):
    """A rendered image with its ground truth."""

    image: np.ndarray
    """uint8 RGB of shape (size, size, 3)."""
    mask: np.ndarray
    """Labels of shape (size, size): 0 for the background, and k for `objects[k - 1]`."""
    objects: list[Any]
    """A named tuple of attributes for each object."""


class _Sprite(NamedTuple):
    window: tuple[slice, slice]
    colours: np.ndarray
    coverage: np.ndarray
    shadow_window: tuple[slice, slice]
    attenuation: np.ndarray


class SceneRenderer:
    """Renders layouts under one random background and light.

    Args:
        rng: Samples the background and the light direction.
        size: Width and height in pixels.
    """

    def __init__(self, rng: np.random.Generator, size: int) -> None:
        resolution = size * _SUPERSAMPLING
        self._x, self._y = np.meshgrid(
            *[(np.arange(resolution, dtype=np.float32) + 0.5) / resolution] * 2
        )
        self._light_x = rng.uniform(-0.7, 0.7)
        self._background = render_background(rng, self._x, self._y)
        self._sprites: dict[SceneObject, _Sprite | None] = {}

    def render_objects(self, objects: list[SceneObject]) -> Scene:
        """Returns the scene that shows `objects`, labelled from 1 in the given order."""
        # In a clip, most objects have not moved since the last frame.
        self._sprites = {
            item: self._sprites.get(item) or self._build_sprite(item) for item in objects
        }
        image = self._background.copy()
        mask = np.zeros(self._x.shape, np.uint8)
        for label, item in sorted(enumerate(objects, start=1), key=lambda pair: pair[1].depth):
            if sprite := self._sprites[item]:
                window, colours, coverage, shadow_window, attenuation = sprite
                image[shadow_window] *= attenuation
                image[window][coverage] = colours[coverage]
                mask[window][coverage] = label
        offsets = range(_SUPERSAMPLING)
        total = sum(image[r::_SUPERSAMPLING, c::_SUPERSAMPLING] for r in offsets for c in offsets)
        pixels = np.clip(total * (255 / _SUPERSAMPLING**2) + 0.5, 0, 255).astype(np.uint8)
        return Scene(pixels, mask[::_SUPERSAMPLING, ::_SUPERSAMPLING].copy(), objects)

    def _build_sprite(self, item: SceneObject) -> _Sprite | None:
        """Returns None for an object outside the image."""
        resolution = len(self._background)
        window = _compute_window(item, resolution)
        colours, coverage = _render_object(item, self._x[window], self._y[window], self._light_x)
        if not coverage.any():
            return None
        shadow = _render_shadow(item, coverage, window, self._light_x, resolution)
        return _Sprite(window, colours, coverage, *shadow)


def generate_scene(seed: int, index: int, size: int) -> Scene:
    """Generates one scene, whose layout is independent of `size`.

    Args:
        seed: Selects the series of scenes.
        index: The scene's index in that series.
        size: Width and height in pixels.
    """
    rng = np.random.default_rng([seed, index])
    objects = sample_objects(rng)
    return SceneRenderer(rng, size).render_objects(objects)


def _compute_window(item: SceneObject, resolution: int) -> tuple[slice, slice]:
    half_extent = 2 if item.kind == ARM else _WINDOW_RADII * item.radius
    rows, columns = (
        slice(
            max(0, int((centre - half_extent) * resolution)),
            max(0, int((centre + half_extent) * resolution) + 1),
        )
        for centre in (item.y, item.x)
    )
    return rows, columns


def _render_object(
    item: SceneObject, x: np.ndarray, y: np.ndarray, light_x: float
) -> tuple[np.ndarray, np.ndarray]:
    mirror_sign = -1 if item.mirrored else 1
    dx, dy = (x - item.x) / item.radius, (y - item.y) / item.radius
    cos, sin = float(np.cos(item.tilt)), float(np.sin(item.tilt))
    local_x, local_y = mirror_sign * (cos * dx + sin * dy), cos * dy - sin * dx
    colours = np.zeros((*x.shape, 3), np.float32)
    coverage = np.zeros(x.shape, bool)
    for part in ARM_PARTS if item.kind == ARM else CATEGORY_PARTS[item.kind]:
        u, v = (local_x - part.x) / part.half_width, (local_y - part.y) / part.half_height
        box = np.nonzero((abs(u) < 1) & (abs(v) < 1))
        distance, normal_x, normal_y = compute_surface(part.shape, u[box], v[box])
        inside = distance < 1
        pixels = box[0][inside], box[1][inside]
        albedo = _compute_albedo(part, item, local_x[pixels], local_y[pixels])
        colours[pixels] = _apply_lighting(
            albedo, mirror_sign * normal_x[inside], normal_y[inside], light_x, item
        )
        coverage[pixels] = True
    return colours, coverage


def _compute_albedo(part: Part, item: SceneObject, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    albedo = np.array(PART_COLOURS[part.colour or item.colour], np.float32) / 255
    second_colour = 0.55 * albedo if albedo.mean() > 0.55 else 0.35 + 0.65 * albedo
    return albedo + (second_colour - albedo) * compute_pattern(part.texture, x, y)[:, None]


def _apply_lighting(
    albedo: np.ndarray,
    normal_x: np.ndarray,
    normal_y: np.ndarray,
    light_x: float,
    item: SceneObject,
) -> np.ndarray:
    normal_z = np.sqrt(np.maximum(1 - normal_x**2 - normal_y**2, 0))
    incidence = (light_x * normal_x - 0.5 * normal_y + 0.75 * normal_z) / np.hypot(light_x, 0.9)
    incidence = np.clip(incidence, 0, 1)[:, None]
    highlight = 0.55 * incidence**24 if item.material == "glossy" else 0
    return np.minimum(albedo * (0.45 + 0.62 * incidence) + highlight, 1)


def _render_shadow(
    item: SceneObject,
    coverage: np.ndarray,
    window: tuple[slice, slice],
    light_x: float,
    resolution: int,
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Returns the shadow's window, and the attenuation factor of each pixel in it."""
    rows, columns = np.nonzero(coverage)
    rows, columns = rows + window[0].start, columns + window[1].start
    base_row = rows.max()
    height = base_row - rows
    rows = (base_row - 0.45 * height).astype(int)
    columns = np.clip(columns - 0.9 * light_x * height, 0, resolution - 1).astype(int)
    sigma = 0.07 * item.radius * resolution
    top, left = (max(0, int(values.min() - 3 * sigma)) for values in (rows, columns))
    bottom, right = (
        min(resolution, int(edge + 3 * sigma) + 1) for edge in (base_row, columns.max())
    )
    shadow = np.zeros((bottom - top, right - left), np.float32)
    shadow[rows - top, columns - left] = 0.45
    shadow_window = slice(top, bottom), slice(left, right)
    return shadow_window, 1 - gaussian_filter(shadow, sigma, truncate=3)[..., None]
