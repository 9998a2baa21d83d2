"""Unshaded scenes for sanity checks, whose expected results are known by construction."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slotseg.core.types import resize_labels
from slotseg.synthetic.scenes.render import Scene

COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "magenta": (255, 0, 255),
    "cyan": (0, 255, 255),
}
_TETROMINOES = {
    "I": [[1, 1, 1, 1]],
    "O": [[1, 1], [1, 1]],
    "T": [[1, 1, 1], [0, 1, 0]],
    "L": [[1, 1, 1], [1, 0, 0]],
    "J": [[1, 1, 1], [0, 0, 1]],
    "S": [[0, 1, 1], [1, 1, 0]],
    "Z": [[1, 1, 0], [0, 1, 1]],
}
_OBJECT_COUNT = 3
_GRID_SIZE = 32
_CELL_SIZE = 4
# Lengths are fractions of the image size.
_BALL_RADIUS = 0.09
_TURN_Y = 0.3
_PATH_LENGTH = 0.75


class FlatObject(NamedTuple):
    """The attributes that `scenes.json` lists for an unshaded object."""

    kind: str
    colour: str


def generate_flat_scene(seed: int, index: int, size: int) -> Scene:
    """Generates three tetrominoes on black, which may touch and share a colour but never overlap.

    Args:
        seed: Selects the series of scenes.
        index: The scene's index in that series.
        size: Width and height in pixels.
    """
    rng = np.random.default_rng([seed, index])
    mask = np.zeros((_GRID_SIZE, _GRID_SIZE), np.uint8)
    objects: list[FlatObject] = []
    while len(objects) < _OBJECT_COUNT:
        kind = str(rng.choice(list(_TETROMINOES)))
        cells = np.rot90(_TETROMINOES[kind], rng.integers(4))
        object_mask = cells.repeat(_CELL_SIZE, 0).repeat(_CELL_SIZE, 1) > 0
        top, left = (rng.integers(_GRID_SIZE - extent + 1) for extent in object_mask.shape)
        window = mask[top : top + object_mask.shape[0], left : left + object_mask.shape[1]]
        if not window[object_mask].any():
            objects.append(FlatObject(kind, str(rng.choice(list(COLOURS)))))
            window[object_mask] = len(objects)
    return _render_scene(resize_labels(mask, size, size), objects)


def generate_turning_clip(seed: int, index: int, size: int, frame_count: int) -> Iterator[Scene]:
    """Yields frames of a ball that rises for half of the clip, then turns left or right at random.

    Args:
        seed: Selects the series of clips.
        index: The clip's index in that series.
        size: Width and height in pixels.
        frame_count: The length of the clip.
    """
    rng = np.random.default_rng([seed, index])
    ball = FlatObject("ball", str(rng.choice(list(COLOURS))))
    start_x = rng.uniform(0.42, 0.58)
    direction = rng.choice([-1, 1])
    centres = (np.arange(size) + 0.5) / size
    for distance in np.linspace(-_PATH_LENGTH / 2, _PATH_LENGTH / 2, frame_count):
        x = start_x + direction * max(distance, 0)
        y = _TURN_Y - min(distance, 0)
        mask = np.hypot(centres - x, centres[:, None] - y) < _BALL_RADIUS
        yield _render_scene(mask.astype(np.uint8), [ball])


def _render_scene(mask: np.ndarray, objects: list[FlatObject]) -> Scene:
    palette = np.array([(0, 0, 0), *(COLOURS[item.colour] for item in objects)], np.uint8)
    return Scene(palette[mask], mask, objects)
