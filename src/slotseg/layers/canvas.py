"""Resampling between an image and slot canvases.

A canvas is a small square grid aligned with a slot's pose, five standard deviations wide. An object
looks the same on it at any position and scale, so a decoder learns the object once.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from slotseg.core.hardware import disable_autocast
from slotseg.core.types import Masks, SlotPose

SlotLayers = Float[Tensor, "batch slots channels size size"]


def paste_canvases(canvases: SlotLayers, pose: SlotPose, image_size: int) -> SlotLayers:
    """Resamples each canvas bilinearly onto the image. Outside a canvas, its border repeats.

    Args:
        canvases: Shape (batch, slots, channels, canvas_size, canvas_size).
        pose: The position and scale of each slot.
        image_size: The height and width of the result.

    Returns:
        Layers of shape (batch, slots, channels, image_size, image_size).
    """
    weights = _compute_bilinear_weights(pose, image_size, canvases.shape[-1])
    x_weights, y_weights = weights.to(canvases.dtype)
    rows = (canvases.flatten(2, 3) @ x_weights.mT).unflatten(2, canvases.shape[2:4])
    return y_weights[:, :, None] @ rows


def crop_canvases(
    pixels: Float[Tensor, "batch channels size size"], pose: SlotPose, canvas_size: int
) -> SlotLayers:
    """Averages the image into the cells of each slot's canvas.

    Args:
        pixels: Square images of shape (batch, channels, size, size).
        pose: The position and scale of each slot.
        canvas_size: The height and width of a canvas.

    Returns:
        Canvases of shape (batch, slots, channels, canvas_size, canvas_size).
    """
    image_size = pixels.shape[-1]
    is_inside = pose.compute_axis_positions(image_size).abs()[..., None] < 0.5
    weights = _compute_bilinear_weights(pose, image_size, canvas_size) * is_inside
    x_weights, y_weights = F.normalize(weights, p=1, dim=3)
    rows = y_weights.mT.flatten(1, 2) @ pixels.transpose(1, 2).flatten(2)
    cells = rows.view(*x_weights.shape[:2], -1, image_size) @ x_weights
    return cells.unflatten(2, (canvas_size, -1)).transpose(2, 3)


class CanvasReader(nn.Module):
    """Pools a slot's inputs into the cells of its canvas, which keeps their spatial layout.

    Args:
        width: The width of the inputs and of a slot.
        canvas_size: The height and width of a canvas.
        channels: The number of channels in each canvas cell.
    """

    def __init__(self, width: int, canvas_size: int, channels: int = 16) -> None:
        super().__init__()
        self._canvas_size = canvas_size
        self.narrow = nn.Linear(width, channels)
        self.to_slot = nn.Linear(channels * canvas_size**2, width)

    def forward(
        self, values: Float[Tensor, "batch points width"], weights: Masks, pose: SlotPose
    ) -> Float[Tensor, "batch slots width"]:
        """Returns a slot update, given attention `weights` that sum to 1 over each slot's map."""
        batch_size, slot_count, grid_size, _ = weights.shape
        x_weights, y_weights = _compute_bilinear_weights(pose, grid_size, self._canvas_size)
        point_weights = (self._canvas_size**2 * weights).flatten(2)[..., None]
        weighted = point_weights * self.narrow(values)[:, None]
        rows = y_weights.mT @ weighted.view(batch_size, slot_count, grid_size, -1)
        rows = rows.unflatten(3, (grid_size, -1)).transpose(2, 3).flatten(3)
        return self.to_slot((x_weights.mT @ rows).flatten(2)).float()


def _compute_bilinear_weights(
    pose: SlotPose, image_size: int, canvas_size: int
) -> Float[Tensor, "2 batch slots image_size canvas_size"]:
    """Returns the weight of each canvas cell at each image column, and at each image row."""
    with disable_autocast(pose.centers):
        coordinates = (pose.compute_axis_positions(image_size) + 0.5) * canvas_size - 0.5
        coordinates = coordinates.clamp(0, canvas_size - 1)
        cells = torch.arange(canvas_size, device=coordinates.device)
        return F.relu(1 - (coordinates[..., None] - cells).abs())
