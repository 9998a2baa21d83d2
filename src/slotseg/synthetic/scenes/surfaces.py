"""Outlines, textures and backgrounds, as functions of coordinates."""

import colorsys
from typing import NamedTuple

import numpy as np
from PIL import Image

from slotseg.synthetic.scenes.catalogue import Shape, Texture


class Surface(NamedTuple):
    """An implicit outline, with the x and y components of the surface normal."""

    distance: np.ndarray
    """Under 1 inside the outline, over 1 outside."""
    normal_x: np.ndarray
    normal_y: np.ndarray


def compute_surface(shape: Shape, u: np.ndarray, v: np.ndarray) -> Surface:
    """Evaluates a primitive that fills the square [-1, 1] x [-1, 1].

    Args:
        shape: The primitive.
        u: x coordinates, of any shape.
        v: y coordinates, of the same shape.

    Returns:
        Arrays of the shape of `u`.
    """
    match shape:
        case "ball":
            return Surface(np.hypot(u, v), u, v)
        case "box":
            return Surface((u**8 + v**8) ** 0.125, 0.7 * u**5, 0.7 * v**5)
        case "tube":
            return Surface((u**8 + v**8) ** 0.125, u, 0.4 * v**5)
        case "cone" | "funnel":
            width = np.maximum(0.53 + 0.47 * v if shape == "cone" else 0.8 - 0.2 * v, 0.02)
            return Surface(np.maximum(abs(u) / width, abs(v)), 0.85 * u / width, 0.1 * v - 0.2)
        case "dome":
            shifted_v = (v - 1) / 2
            return Surface(np.maximum(np.hypot(u, shifted_v), v), u, shifted_v)
        case "ring":
            offset = (np.hypot(u, v) - 0.76) / 0.24
            return Surface(abs(offset), offset * u, offset * v)


def compute_pattern(texture: Texture, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns the blend weight of a second colour, in [0, 1], at each point (x, y)."""
    match texture:
        case "plain":
            return np.zeros_like(x)
        case "stripes":
            signal = np.sin(20 * x)
        case "bands":
            signal = np.sin(20 * y)
        case "checks":
            signal = np.sin(14 * x) * np.sin(14 * y)
        case "dots":
            signal = np.cos(17 * x) + np.cos(17 * y) - 1.1
        case "grain":
            signal = 0.15 * np.sin(42 * x + 3 * np.sin(7 * y))
    return np.clip(0.5 + 2.5 * signal, 0, 1)


def render_background(rng: np.random.Generator, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Renders a textured floor in perspective.

    Args:
        rng: The random generator.
        x: Pixel x coordinates in [0, 1], of shape (size, size).
        y: Pixel y coordinates, of the same shape.

    Returns:
        RGB values in [0, 1], of shape (size, size, 3).
    """
    hue, angle = rng.random(), rng.uniform(0, np.pi)
    light, dark = (
        np.array(colorsys.hsv_to_rgb((hue + shift) % 1, rng.uniform(0.05, 0.45), value), np.float32)
        for shift, value in ((0, rng.uniform(0.6, 0.85)), (0.08, rng.uniform(0.35, 0.55)))
    )
    depth = rng.uniform(0.8, 1.5) / (0.65 + 0.35 * y)
    u = (np.cos(angle) * (x - 0.5) + np.sin(angle) * y) * depth
    v = (np.cos(angle) * y - np.sin(angle) * (x - 0.5)) * depth
    textures: tuple[Texture, ...] = ("checks", "stripes", "grain", "plain")
    blend_weight = 0.4 * compute_pattern(textures[rng.integers(len(textures))], u, v)
    for grid_size, strength in ((3, 0.45), (9, 0.25), (48, 0.15)):
        noise = Image.fromarray(rng.random((grid_size, grid_size), np.float32))
        blend_weight += strength * np.asarray(noise.resize(x.shape, Image.Resampling.BICUBIC))
    return light + (dark - light) * blend_weight[..., None].astype(np.float32)
