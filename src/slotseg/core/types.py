"""The array and tensor types that pass between components, and their coordinate helpers."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor

Pixels = UInt8[np.ndarray, "height width 3"]
Labels = Int[np.ndarray, "height width"]
Images = UInt8[Tensor, "batch 3 height width"]
Clips = UInt8[Tensor, "batch time 3 height width"]
Masks = Float[Tensor, "batch slots height width"]

IGNORED = -1
"""Marks unscored pixels in a ground-truth label map, where 0 is the background."""
MAX_SLOTS = 100

_STANDARD_DEVIATIONS_PER_UNIT = 5


class FeatureGrid(NamedTuple):
    """An encoder's output.

    Attributes:
        features: One vector for each grid cell.
        positions: The (x, y) of each cell.
        previous_masks: In a clip, the previous frame's slot masks, propagated to this frame.
    """

    features: Float[Tensor, "batch height width channels"]
    positions: Float[Tensor, "batch height width 2"]
    previous_masks: Masks | None = None


class TeacherGrid(NamedTuple):
    """The frozen teacher's projected features of some images.

    Attributes:
        features: Unit vectors of the late, semantic layers.
        appearance: Unit vectors of an early layer.
        positions: The (x, y) of each cell.
    """

    features: Float[Tensor, "batch height width channels"]
    appearance: Float[Tensor, "batch height width appearance_channels"]
    positions: Float[Tensor, "batch height width 2"]


class Batch(NamedTuple):
    """The input of a slot model.

    Attributes:
        images: The pixels, or None if no component reads them.
        teacher: The teacher's features, or None if no component reads them.
        previous_masks: In a clip, the previous frame's slot masks, propagated to this frame.
        targets: What the decoder reconstructs instead of the pixels, if computed in advance.
    """

    images: Images | None
    teacher: TeacherGrid | None
    previous_masks: Masks | None = None
    targets: Tensor | None = None


class SlotPose(NamedTuple):
    """The position and extent of each slot.

    Attributes:
        centers: The (x, y) of the mean of its attention.
        scales: The standard deviations along x and y.
    """

    centers: Float[Tensor, "batch slots 2"]
    scales: Float[Tensor, "batch slots 2"]

    def compute_relative_positions(
        self, positions: Float[Tensor, "#batch points 2"]
    ) -> Float[Tensor, "batch slots points 2"]:
        """Returns `positions` relative to each slot, in units of five standard deviations."""
        return (positions[:, None] - self.centers[:, :, None]) / (
            _STANDARD_DEVIATIONS_PER_UNIT * self.scales[:, :, None]
        )

    def compute_axis_positions(self, size: int) -> Float[Tensor, "2 batch slots size"]:
        """Returns the relative x of each column and y of each row of a `size` by `size` grid."""
        coordinates = compute_cell_centers(1, size, self.centers.device)[..., :1]
        return self.compute_relative_positions(coordinates).movedim(-1, 0)

    @staticmethod
    def compute_log_density(relative_positions: Tensor) -> Tensor:
        """Returns the Gaussian log density of each of `relative_positions`, up to a constant."""
        return (_STANDARD_DEVIATIONS_PER_UNIT * relative_positions).square() / -2


class Slots(NamedTuple):
    """The output of a grouping module.

    Attributes:
        vectors: One vector for each slot.
        attention: The distribution over the slots at each grid cell.
        pose: The slots' poses, if the grouping estimates them.
    """

    vectors: Float[Tensor, "batch slots channels"]
    attention: Masks
    pose: SlotPose | None = None

    def select(self, image_indices: Any, slot_indices: Any) -> "Slots":
        """Gathers slots, with their attention and poses, for a new batch of images.

        Args:
            image_indices: The source image of each new slot.
            slot_indices: Its slot index in that image. Both are integer tensors or nested lists
                that broadcast to (batch, slots).
        """
        index = torch.as_tensor(image_indices), torch.as_tensor(slot_indices)
        pose = None
        if self.pose is not None:
            pose = SlotPose(self.pose.centers[index], self.pose.scales[index])
        return Slots(self.vectors[index], self.attention[index], pose)


def to_image_tensor(pixels: np.ndarray) -> Images:
    """Copies `pixels` of shape (..., height, width, 3) to a tensor (..., 3, height, width)."""
    return torch.from_numpy(np.array(pixels)).movedim(-1, -3)


def resize_labels(labels: Labels, height: int, width: int) -> Labels:
    """Resizes `labels` to `height` by `width`, taking the label under each new pixel's centre."""
    rows, columns = (
        (2 * np.arange(new_size) + 1) * old_size // (2 * new_size)
        for old_size, new_size in zip(labels.shape[:2], (height, width), strict=True)
    )
    return labels[rows][:, columns]


def compute_cell_centers(
    height: int, width: int, device: torch.device
) -> Float[Tensor, "height width 2"]:
    """Returns, on `device`, the (x, y) of each cell of a grid whose edges are at -1 and 1."""
    x, y = ((torch.arange(size, device=device) + 0.5) * (2 / size) - 1 for size in (width, height))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)


def compute_grid_positions(grid: Tensor) -> Float[Tensor, "batch height width 2"]:
    """Returns the cell centres of `grid`, of shape (batch, height, width, ...).

    They keep the grid's aspect ratio and span an area of four, as on a square.
    """
    batch_size, height, width, *_ = grid.shape
    x, y = compute_cell_centers(height, width, grid.device).unbind(-1)
    stretch = (width / height) ** 0.5
    return torch.stack([x * stretch, y / stretch], -1).expand(batch_size, -1, -1, -1)
