"""The object categories, each a list of geometric parts.

Parts are listed back to front in a box from -1 to 1, with y pointing down. A part without a colour
takes the object's colour attribute, and the other parts have fixed colours, so that colour
clustering cannot recover an object.
"""

from typing import Literal, NamedTuple

Shape = Literal["ball", "box", "tube", "cone", "funnel", "dome", "ring"]
Texture = Literal["plain", "stripes", "bands", "checks", "dots", "grain"]

COLOURS: dict[str, tuple[int, int, int]] = {
    "red": (200, 45, 40),
    "green": (50, 150, 60),
    "blue": (45, 85, 205),
    "yellow": (240, 205, 45),
    "purple": (140, 65, 190),
    "cyan": (55, 195, 205),
    "orange": (240, 135, 35),
    "pink": (240, 135, 185),
}
PART_COLOURS = COLOURS | {
    "black": (42, 42, 48),
    "white": (236, 234, 226),
    "steel": (150, 158, 170),
    "wood": (150, 100, 55),
    "glass": (165, 210, 235),
}


class Part(NamedTuple):
    """One primitive of an object. `colour` is a key of `PART_COLOURS`, or None."""

    shape: Shape
    x: float
    y: float
    half_width: float
    half_height: float
    colour: str | None = None
    texture: Texture = "plain"


def _build_mirrored_pair(part: Part) -> tuple[Part, Part]:
    return part._replace(x=-part.x), part


def _build_wheels(x: float, y: float, radius: float) -> tuple[Part, ...]:
    tyres = _build_mirrored_pair(Part("ball", x, y, radius, radius, "black"))
    return *tyres, *_build_mirrored_pair(Part("ball", x, y, radius / 2, radius / 2, "steel"))


CATEGORY_PARTS: dict[str, tuple[Part, ...]] = {
    "car": (
        Part("dome", -0.08, -0.25, 0.68, 0.36, "white"),
        Part("dome", -0.08, -0.24, 0.52, 0.22, "glass"),
        Part("box", 0, 0.22, 1, 0.3),
        Part("ball", 0.88, 0.12, 0.11, 0.09, "yellow"),
        *_build_wheels(0.56, 0.52, 0.27),
    ),
    "truck": (
        Part("box", 0, 0.42, 0.98, 0.14, "black"),
        Part("box", -0.32, -0.14, 0.68, 0.5, None, "stripes"),
        Part("box", 0.68, 0.06, 0.32, 0.42, "white"),
        Part("box", 0.73, -0.1, 0.19, 0.16, "glass"),
        *_build_wheels(0.6, 0.58, 0.25),
    ),
    "boat": (
        Part("tube", 0, -0.25, 0.06, 0.75, "wood"),
        Part("cone", 0, -0.26, 0.72, 0.64, "white", "bands"),
        Part("funnel", 0, 0.6, 1, 0.28),
        Part("box", 0, 0.34, 0.98, 0.08, "wood", "grain"),
    ),
    "rocket": (
        Part("funnel", 0, 0.78, 0.26, 0.22, "yellow"),
        Part("cone", 0, 0.28, 0.82, 0.44, "black", "stripes"),
        Part("tube", 0, 0.08, 0.42, 0.56),
        Part("cone", 0, -0.72, 0.43, 0.28, "white"),
        Part("ball", 0, -0.1, 0.22, 0.22, "glass"),
    ),
    "robot": (
        *_build_mirrored_pair(Part("tube", 0.27, 0.7, 0.19, 0.3, "black", "bands")),
        *_build_mirrored_pair(Part("tube", 0.64, 0.08, 0.16, 0.38, "steel", "bands")),
        Part("box", 0, 0.06, 0.52, 0.46),
        Part("box", 0, 0.08, 0.26, 0.2, "yellow", "checks"),
        Part("box", 0, -0.66, 0.38, 0.3, "white"),
        *_build_mirrored_pair(Part("ball", 0.16, -0.68, 0.09, 0.09, "black")),
    ),
    "lamp": (
        Part("box", 0, 0.88, 0.5, 0.12, "black"),
        Part("ball", 0, 0.4, 0.44, 0.46, "white", "dots"),
        Part("tube", 0, -0.08, 0.12, 0.14, "steel"),
        Part("dome", 0, -0.52, 0.8, 0.42, None, "stripes"),
    ),
    "armchair": (
        *_build_mirrored_pair(Part("tube", 0.6, 0.76, 0.11, 0.16, "black")),
        Part("box", 0, -0.22, 0.62, 0.62, None, "dots"),
        Part("box", 0, 0.42, 0.66, 0.26, "white", "stripes"),
        *_build_mirrored_pair(Part("tube", 0.72, 0.26, 0.19, 0.42, "wood", "grain")),
    ),
    "house": (
        Part("tube", 0.5, -0.58, 0.13, 0.28, "red", "bands"),
        Part("box", 0, 0.36, 0.72, 0.52),
        Part("cone", 0, -0.48, 0.98, 0.4, "black", "checks"),
        Part("box", -0.3, 0.54, 0.2, 0.34, "wood", "grain"),
        Part("box", 0.32, 0.26, 0.21, 0.2, "glass", "checks"),
    ),
    "teapot": (
        Part("ring", -0.6, 0.06, 0.4, 0.44, "black"),
        Part("funnel", 0.72, -0.02, 0.28, 0.3, "steel"),
        Part("box", 0, 0.72, 0.46, 0.11, "wood"),
        Part("ball", 0, 0.14, 0.68, 0.58, None, "bands"),
        Part("dome", 0, -0.46, 0.44, 0.18, "white"),
        Part("ball", 0, -0.7, 0.13, 0.13, "red"),
    ),
    "mushroom": (
        Part("dome", 0, 0.78, 0.62, 0.16, "green", "grain"),
        Part("tube", 0, 0.34, 0.3, 0.5, "white", "grain"),
        Part("ball", 0, -0.04, 0.76, 0.17, "wood", "stripes"),
        Part("dome", 0, -0.46, 0.92, 0.42, None, "dots"),
    ),
    "cactus": (
        *_build_mirrored_pair(Part("ball", 0.42, -0.34, 0.24, 0.3, "green", "dots")),
        Part("ball", 0, -0.28, 0.32, 0.6, "green", "stripes"),
        Part("ball", 0, -0.85, 0.17, 0.15, "pink"),
        Part("funnel", 0, 0.6, 0.66, 0.38),
        Part("tube", 0, 0.2, 0.7, 0.12, "white", "checks"),
    ),
    "duck": (
        Part("box", 0, 0.74, 0.72, 0.11, "wood", "grain"),
        Part("ball", -0.1, 0.22, 0.82, 0.5),
        Part("ball", -0.24, 0.2, 0.44, 0.24, "black", "bands"),
        Part("ball", 0.76, -0.42, 0.24, 0.11, "orange"),
        Part("ball", 0.34, -0.48, 0.36, 0.38, "white"),
        Part("ball", 0.44, -0.58, 0.07, 0.07, "black"),
    ),
}

ARM = "arm"
# The end effector is at the origin, and the shaft extends upwards out of the image.
ARM_PARTS = (
    Part("tube", 0, -12, 0.42, 12, "steel"),
    Part("tube", 0, -14, 0.62, 10, "white"),
    Part("box", 0, -3.9, 0.78, 0.4, "black"),
    Part("ball", 0, 0, 1, 1),
    Part("ball", 0, 0, 0.5, 0.5, "black"),
)
