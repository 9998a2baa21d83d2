"""Frames of a fixed camera: coloured rectangles that move over a textured background."""

import numpy as np
from scipy import ndimage

SHAPE = 120, 160
FIGURE_COLOURS = (200, 30, 30), (20, 40, 190), (240, 230, 60), (15, 15, 15)


def generate_background(seed=0, margin=0):
    noise = np.random.default_rng(seed).normal(size=(*np.add(SHAPE, 2 * margin), 3))
    blurred = ndimage.gaussian_filter(noise, (3, 3, 1))
    return (130 + 22 * blurred / blurred.std()).clip(0, 255).astype(np.uint8)


def draw_figures(pixels, corners, colours=FIGURE_COLOURS):
    """Returns a copy of `pixels` with an 8 x 18 rectangle at each (left, top) in `corners`."""
    pixels = pixels.copy()
    for (left, top), colour in zip(corners, colours, strict=False):
        pixels[top : top + 18, max(0, left) : max(0, left + 8)] = colour
    return pixels


def get_figure_positions(frame):
    """Returns the (left, top) of three figures, of which the first two cross."""
    return [(10 + 3 * frame, 30), (140 - 3 * frame, 34), (20 + 2 * frame, 80)]


def generate_street_frames(frames=40, shake=0, dusk=0):
    """Yields frames with up to `shake` pixels of jitter, which darken by the fraction `dusk`."""
    background = generate_background(margin=8)
    rng = np.random.default_rng(1)
    for frame in range(frames):
        x, y = 8 + rng.integers(-shake, shake + 1, 2)
        pixels = draw_figures(background, np.add(get_figure_positions(frame), 8))[
            y : y + SHAPE[0], x : x + SHAPE[1]
        ]
        yield (pixels * (1 - dusk * frame / frames)).astype(np.uint8)
