"""Samples non-convex shapes as lists of overlapping polygons: jointed, symmetric and branching."""

import cmath
import math

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from slotseg.synthetic.instances.noise import sample_log_uniform, sample_uniform_or_zero
from slotseg.synthetic.instances.shapes import sample_shape_family

Parts = list[np.ndarray]
"""Polygons at any scale, each as complex vertices of shape (vertices,)."""

_ANGLES = np.linspace(0, math.tau, 48, endpoint=False)


def sample_box(rng: Generator) -> Parts:
    """Returns a rectangle with sharp or round corners, which may be sheared."""
    power = rng.choice([3, 5, 10, 200, 200])
    radii = (abs(np.cos(_ANGLES)) ** power + abs(np.sin(_ANGLES)) ** power) ** (-1 / power)
    x, y = radii * np.cos(_ANGLES), radii * np.sin(_ANGLES) * sample_log_uniform(rng, 0.4, 2.5)
    shear = rng.normal(0, 0.2) if rng.random() < 0.4 else 0
    return [x + shear * y + 1j * y]


def sample_jointed_shape(rng: Generator) -> Parts:
    """Returns a body with one to five smaller parts on its outline."""
    parts = sample_box(rng) if rng.random() < 0.4 else [sample_shape_family(rng)(rng).points]
    parts[0] = parts[0] / abs(parts[0]).max()
    for _ in range(rng.integers(1, 6)):
        points = sample_shape_family(rng)(rng).points
        transform = cmath.rect(rng.uniform(0.2, 0.8) / abs(points).max(), rng.uniform(0, math.tau))
        parts.append(points * transform + 0.9 * rng.choice(parts[rng.integers(len(parts))]))
    return parts


def sample_symmetric_shape(rng: Generator) -> Parts:
    """Returns a body of varying width, with up to three mirrored pairs of tapered limbs."""
    limb_count = rng.integers(4)
    y = np.linspace(-1, 1, 24)
    widths = np.interp(y, np.linspace(-1, 1, 5), rng.uniform(0.4, 1, 5))
    widths *= sample_log_uniform(rng, *((0.1, 0.45) if limb_count else (0.3, 0.9)))
    widths *= (1 - y**2) ** rng.uniform(0, 0.4)
    parts = [np.concatenate([widths + 1j * y, (-widths + 1j * y)[::-1]])]
    for _ in range(limb_count):
        root, width = 1j * rng.uniform(-0.85, 0.85), rng.uniform(0.06, 0.25)
        tip = root + cmath.rect(rng.uniform(0.3, 1.1), rng.normal(0, 0.45))
        offsets = 1j * width * np.array([1, -1, -rng.uniform(0.1, 0.6), rng.uniform(0.1, 0.6)])
        limb = np.array([root, root, tip, tip]) + offsets
        parts += [limb, -limb.conj()]
    return parts


def sample_branching_shape(rng: Generator) -> Parts:
    """Returns a body whose outline is drawn out into two to seven curved, pointed branches."""
    count = rng.integers(2, 8)
    angles = math.tau * (np.arange(count) + rng.uniform(-0.35, 0.35, count)) / count
    tips = rng.uniform(0.45, 1, count) * np.exp(1j * angles)
    tip_widths = 1j * np.exp(1j * angles) * rng.uniform(0.1, 0.4, count) ** 2
    steps = np.linspace(0, 1, 10)[:, None]
    starts, ends = tips + tip_widths, np.roll(tips - tip_widths, -1)
    controls = (starts + ends) / 2 * (rng.uniform(-0.1, 0.8) + rng.normal(0, 0.25, count))
    curves = (1 - steps) ** 2 * starts + 2 * steps * (1 - steps) * controls + steps**2 * ends
    outline = curves.T.ravel()
    outline += 0.012 * rng.normal(size=2 * len(outline)).view(complex)
    body = (np.cos(_ANGLES) * rng.uniform(1, 2) + 1j * np.sin(_ANGLES)) * rng.uniform(0.12, 0.3)
    aspect_ratio, bend = rng.uniform(0.35, 1), rng.normal(0, 0.2)
    return [
        part.real + 1j * (aspect_ratio * part.imag + bend * part.real**2)
        for part in (outline, body)
    ]


def sample_round_assembly(rng: Generator) -> Parts:
    """Returns an ellipse or a box with one to five ellipses and rods attached to its parts."""
    circle = np.exp(1j * _ANGLES)
    body = circle.real + 1j * circle.imag * sample_log_uniform(rng, 0.45, 1.6)
    parts = sample_box(rng) if rng.random() < 0.3 else [body]
    for _ in range(rng.integers(1, 6)):
        points = circle.real + 1j * circle.imag * min(1, sample_log_uniform(rng, 0.15, 2))
        transform = cmath.rect(rng.uniform(0.25, 0.9), rng.uniform(0, math.tau))
        parts.append(points * transform + rng.choice(parts[rng.integers(len(parts)) // 2]))
    return parts


def sample_stack(rng: Generator) -> Parts:
    """Returns two to four tiers on one vertical axis, with up to two mirrored pairs of fittings."""
    parts, top = [], 0.0
    for _ in range(rng.integers(2, 5)):
        (outline,) = sample_box(rng) if rng.random() < 0.5 else [np.exp(1j * _ANGLES)]
        x, y = outline.real / outline.real.max(), outline.imag / outline.imag.max()
        half_width, half_height = sample_log_uniform(rng, 0.25, 1), rng.uniform(0.12, 0.6)
        taper = 1 + sample_uniform_or_zero(rng, 0.5, -0.6, 0.6) * y
        parts.append(half_width * taper * x + 1j * (top + half_height * (1 + y)))
        top += half_height * rng.uniform(1.3, 1.9)
    for tier_index in rng.integers(len(parts), size=rng.integers(3)):
        outline = sample_shape_family(rng)(rng).points
        fitting = outline * rng.uniform(0.15, 0.5) / abs(outline).max()
        fitting += rng.choice(parts[tier_index])
        parts += [fitting, -fitting.conj()]
    return parts


def sample_parts(rng: Generator) -> Parts:
    """Returns a box, a plain outline, or a jointed, symmetric or branching shape."""
    samplers = [sample_box, sample_jointed_shape, sample_symmetric_shape, sample_branching_shape]
    index = rng.choice(len(samplers) + 1, p=[0.27, 0.2, 0.26, 0.05, 0.22])
    if index < len(samplers):
        return samplers[index](rng)
    return [sample_shape_family(rng)(rng).points]


def rasterize_parts(parts: Parts, size: int) -> list[Image.Image]:
    """Returns an antialiased mask of `size` x `size` pixels for each of `parts`, at one scale."""
    points = np.concatenate(parts)
    low = complex(points.real.min(), points.imag.min())
    extent = complex(points.real.max(), points.imag.max()) - low
    scale = (2 * size - 4) / max(extent.real, extent.imag)
    masks = []
    for part in parts:
        mask = Image.new("L", (2 * size, 2 * size))
        vertices = (part - low - extent / 2) * scale + size * (1 + 1j)
        ImageDraw.Draw(mask).polygon(vertices.view(float).tolist(), 255)
        masks.append(mask.reduce(2))
    return masks
