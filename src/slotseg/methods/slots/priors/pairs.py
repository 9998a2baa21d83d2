"""Pairs of points in an image, and the teacher's features at them."""

from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from pydantic import Field, model_validator
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.types import TeacherGrid, compute_cell_centers
from slotseg.layers.pair_loss import PairPositions, sample_maps, sample_pair_positions

Grid = Float[Tensor, "batch height width channels"]
Scores = Float[Tensor, "batch first second"]


class Points(NamedTuple):
    """One side of each pair. The two middle axes broadcast against the other side's."""

    features: Float[Tensor, "batch #first #second channels"]
    """The teacher's semantic features."""
    appearance: Float[Tensor, "batch #first #second appearance_channels"]
    """The teacher's early features."""
    positions: Float[Tensor, "batch #first #second 2"]
    """The (x, y) of each point."""


class Pairs(NamedTuple):
    """Pairs of (x, y) positions in [-1, 1]."""

    first: Float[Tensor, "batch count 1 2"]
    """The first point of each pair."""
    second: Float[Tensor, "batch count 1 2"] | None
    """The second point. With None, every point of `first` is paired with every point."""

    @classmethod
    def from_positions(cls, positions: PairPositions) -> Self:
        """Splits positions of shape (batch, count, 2, 2)."""
        return cls(*positions.split(1, 2))

    def to_positions(self) -> PairPositions:
        """Returns the positions (batch, count, 2, 2) of pairs that are not dense."""
        assert self.second is not None
        return torch.cat([self.first, self.second], 2)

    def sample_grid(self, grid: Grid, mode: str = "bilinear") -> tuple[Tensor, Tensor]:
        """Interpolates `grid` (batch, height, width, channels) at both sides of the pairs.

        Args:
            grid: The values.
            mode: The interpolation: bilinear or nearest.

        Returns:
            Two tensors that broadcast to (batch, first, second, channels).
        """
        maps = grid.permute(0, 3, 1, 2)
        if self.second is None:
            first = sample_maps(maps, self.first, mode)
            return first, first.transpose(1, 2)
        first, second = sample_maps(maps, self.to_positions(), mode).split(1, 2)
        return first, second

    def sample_points(self, teacher: TeacherGrid) -> tuple[Points, Points]:
        """Returns the teacher's features and positions at both sides of the pairs."""
        first, second = zip(*map(self.sample_grid, teacher), strict=True)
        return Points(*first), Points(*second)


class PairsConfig(Config):
    """The distribution of pairs."""

    count: int = Field(400, ge=2, le=65536)
    """The number of pairs in each image, or of points if `dense`."""
    dense: bool = False
    """Takes all pairs among `count` patch centres, instead of pairs of continuous positions."""
    near_fraction: float = Field(0.0, ge=0, le=1)
    """The fraction of pairs whose second point is drawn near the first."""
    near_deviation: float = Field(0.15, gt=0)
    """The standard deviation of a nearby pair's offset. The image is 2 wide."""

    @model_validator(mode="after")
    def _validate_near_fraction(self) -> Self:
        if self.dense and self.near_fraction:
            raise ValueError("near_fraction needs dense=false")
        return self

    def sample_pairs(self, grid: Grid) -> Pairs:
        """Draws pairs for each image of `grid` (batch, height, width, channels), on its device."""
        batch_size, height, width, _ = grid.shape
        if self.dense:
            centers = compute_cell_centers(height, width, grid.device).view(-1, 1, 2)
            order = torch.rand(batch_size, len(centers), device=grid.device).argsort(1)
            return Pairs(centers[order[:, : self.count]], None)
        positions = sample_pair_positions(
            batch_size, self.count, self.near_fraction, self.near_deviation, device=grid.device
        )
        return Pairs.from_positions(positions)
