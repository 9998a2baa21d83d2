"""Clips in which an arm follows a random walk and pushes the objects of a scene."""

import math
from collections.abc import Iterator

import numpy as np

from slotseg.synthetic.scenes.catalogue import ARM, COLOURS
from slotseg.synthetic.scenes.layout import SceneObject, sample_objects
from slotseg.synthetic.scenes.render import Scene, SceneRenderer

# Lengths are fractions of the image size, and times are in frames.
_EFFECTOR_RADIUS = 0.07
_ARM_BASE = 0.5, -0.6
_ACCELERATION_STD = 0.007
_MOMENTUM = 0.9
_SPRING_CONSTANT = 0.012
_CONTACT_SPACING = 0.7
_WARMUP_FRAMES = 10


def generate_clip(seed: int, index: int, size: int, frame_count: int) -> Iterator[Scene]:
    """Yields the frames of one clip. Labels are constant over time, and the arm has the highest.

    Args:
        seed: Selects the series of clips.
        index: The clip's index in that series.
        size: Width and height in pixels.
        frame_count: The length of the clip.
    """
    rng = np.random.default_rng([seed, index])
    objects = sample_objects(rng)
    colour = str(rng.choice(list(COLOURS)))
    position = rng.uniform(0.2, 0.8, 2)
    velocity = np.zeros(2)
    motion_rng = rng.spawn(1)[0]
    renderer = SceneRenderer(rng, size)
    for frame in range(-_WARMUP_FRAMES, frame_count):
        noise = motion_rng.normal(0, _ACCELERATION_STD, 2)
        velocity = _MOMENTUM * velocity + noise + _SPRING_CONSTANT * (0.5 - position)
        position = (position + velocity).clip(0, 1)
        x, y = position.tolist()
        tilt = math.atan2(_ARM_BASE[0] - x, y - _ARM_BASE[1])
        arm = SceneObject(ARM, colour, "large", "glossy", x, y, _EFFECTOR_RADIUS, tilt, False)
        objects = _resolve_collisions(objects, arm)
        if frame >= 0:
            yield renderer.render_objects([*objects, arm])


def _resolve_collisions(objects: list[SceneObject], arm: SceneObject) -> list[SceneObject]:
    """Propagates contacts breadth-first from `arm`, displacing each object at most once."""
    objects = list(objects)
    queue = [arm]
    unmoved = set(range(len(objects)))
    for source in queue:
        for index in sorted(unmoved):
            target = objects[index]
            dx, dy = target.x - source.x, target.y - source.y
            distance = math.hypot(dx, dy)
            min_distance = _CONTACT_SPACING * (target.radius + source.radius)
            if 0 < distance < min_distance:
                x = source.x + dx * min_distance / distance
                y = source.y + dy * min_distance / distance
                objects[index] = target._replace(x=x, y=y)
                unmoved.remove(index)
                queue.append(objects[index])
    return objects
