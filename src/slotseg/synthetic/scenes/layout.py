"""Samples the attributes and poses of a scene's objects."""

from typing import NamedTuple

import numpy as np

from slotseg.synthetic.scenes.catalogue import ARM, CATEGORY_PARTS, COLOURS

MIN_OBJECTS = 3
MAX_OBJECTS = 10
RADII = {"small": 0.11, "large": 0.165}
MATERIALS = ("matte", "glossy")
# Centre distance as a fraction of the summed radii: objects overlap, but none is fully occluded.
_MIN_SPACING = 0.72
_CANDIDATE_COUNT = 64


class SceneObject(NamedTuple):
    """Attributes and pose. Lengths are fractions of the image size; `tilt` is in radians."""

    kind: str
    colour: str
    size: str
    material: str
    x: float
    y: float
    radius: float
    tilt: float
    mirrored: bool

    @property
    def depth(self) -> float:
        """The drawing order: lower objects are in front, and the arm is in front of all."""
        return np.inf if self.kind == ARM else self.y + self.radius


def sample_objects(rng: np.random.Generator) -> list[SceneObject]:
    """Returns three to ten random objects, ordered back to front."""
    objects: list[SceneObject] = []
    for _ in range(rng.integers(MIN_OBJECTS, MAX_OBJECTS + 1)):
        size = str(rng.choice(list(RADII)))
        radius = RADII[size] * rng.uniform(0.93, 1.07)
        x, y = _sample_free_position(rng, radius, objects)
        objects.append(
            SceneObject(
                kind=str(rng.choice(list(CATEGORY_PARTS))),
                colour=str(rng.choice(list(COLOURS))),
                size=size,
                material=str(rng.choice(MATERIALS)),
                x=x,
                y=y,
                radius=radius,
                tilt=rng.uniform(-0.25, 0.25),
                mirrored=bool(rng.integers(2)),
            )
        )
    return sorted(objects, key=lambda item: item.depth)


def _sample_free_position(
    rng: np.random.Generator, radius: float, others: list[SceneObject]
) -> tuple[float, float]:
    candidates = rng.uniform(0.8 * radius, 1 - 0.8 * radius, (_CANDIDATE_COUNT, 2))
    spacing = np.full(_CANDIDATE_COUNT, _MIN_SPACING)
    for other in others:
        distance = np.hypot(candidates[:, 0] - other.x, candidates[:, 1] - other.y)
        spacing = np.minimum(spacing, distance / (radius + other.radius))
    x, y = candidates[spacing.argmax()]
    return float(x), float(y)
