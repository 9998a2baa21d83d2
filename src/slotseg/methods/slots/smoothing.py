"""Smooths masks and features by appearance, which removes their halos.

Late features of the background beside an object describe that object, so masks come out a patch or
two too wide. Those patches still have the background's appearance.
"""

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.types import TeacherGrid

Maps = Float[Tensor, "batch channels height width"]


class SmoothingConfig(Config):
    """The affinity between two patches."""

    temperature: float = Field(0.07, gt=0)
    """Divides the cosine of their appearance."""
    distance_scale: float = Field(0.3, gt=0)
    """Divides their distance. The image is about 2 wide."""


def smooth_by_appearance(
    maps: Maps, teacher: TeacherGrid, config: SmoothingConfig, iterations: int = 2
) -> Maps:
    """Replaces each patch's value with the affinity-weighted mean of the other patches' values.

    Args:
        maps: Values of shape (batch, channels, height, width).
        teacher: Gives the appearance and position of each patch.
        config: The affinity.
        iterations: The number of times to smooth.

    Returns:
        Maps of the same shape.
    """
    appearance = teacher.appearance.flatten(1, 2)
    positions = teacher.positions.flatten(1, 2)
    affinity = appearance @ appearance.mT / config.temperature
    affinity = affinity - torch.cdist(positions, positions) / config.distance_scale
    affinity.diagonal(dim1=1, dim2=2).fill_(-torch.inf)
    weights = affinity.softmax(2)
    smoothed = maps.flatten(2)
    for _ in range(iterations):
        smoothed = smoothed @ weights.mT
    return smoothed.unflatten(2, maps.shape[2:])
