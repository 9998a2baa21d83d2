"""Upsamples coarse masks to label maps, either bilinearly or guided by the image's colours."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from PIL import Image
from pydantic import Field, PositiveInt
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.types import Labels, Pixels
from slotseg.io.images import compute_bounded_size

_MAX_BILINEAR_PIXELS = 1024 * 1024
# Luminance, and two chroma axes that get more weight because shading does not change them.
_OPPONENT_MATRIX = torch.tensor([[2, 2, 2], [10, -5, -5], [-5, -5, 10]]) / 6
_PIXELS_PER_CHUNK = 2**17
_NEIGHBOR_OFFSETS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]


class RefinementConfig(Config):
    """Colour-guided mask refinement."""

    working_pixels: PositiveInt = 160 * 160
    """The pixel count of the downscaled image on which masks are propagated."""
    dilations: tuple[PositiveInt, ...] = Field((1, 2, 4, 7), min_length=1)
    """The dilations of the 3 x 3 neighbourhoods."""
    rounds: PositiveInt = 10
    """The number of propagation steps."""
    temperature: float = Field(0.2, gt=0)
    """The softmax temperature of the relative colour distances."""
    colour_scale: float = Field(25.0, gt=0)
    """The colour distance that divides a neighbour's weight by e during upsampling."""


def refine_masks(
    masks: Float[Tensor, "slots rows columns"], pixels: Pixels, config: RefinementConfig
) -> Labels:
    """Snaps mask boundaries to colour edges, after PAMR (Araslanov and Roth 2020).

    Masks are propagated between similar colours in a downscaled image. Pixels near a boundary
    are then labelled by joint bilateral upsampling.

    Args:
        masks: Probabilities of shape (slots, rows, columns), for at most 256 slots.
        pixels: The image, of shape (height, width, 3).
        config: The settings.

    Returns:
        The slot of each pixel, of shape (height, width).
    """
    size = compute_bounded_size(pixels, config.working_pixels)
    downscaled = np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BOX))
    colors = _to_opponent_colors(torch.from_numpy(downscaled)).permute(2, 0, 1).contiguous()
    masks = F.interpolate(masks[None].float().cpu(), size, mode="bilinear")[0]
    masks = _propagate_masks(masks, colors, config)
    masks = F.avg_pool2d(masks, 3, stride=1, padding=1, count_include_pad=False)
    return _upsample_bilaterally(masks, colors, pixels, config.colour_scale)


def upsample_masks(masks: Float[Tensor, "slots rows columns"], pixels: Pixels) -> Labels:
    """Returns the argmax of `masks` after bilinear resizing to the height and width of `pixels`."""
    masks, size = masks.float().cpu(), compute_bounded_size(pixels, _MAX_BILINEAR_PIXELS)
    row_weights, column_weights = map(_compute_bilinear_weights, masks.shape[1:], size)
    best_scores, labels = np.zeros(size, np.float32), np.zeros(size, np.uint8)
    # A slot can win only where it reaches the mean, so most are resized within a small box.
    for slot, can_win in enumerate((masks > 0.99 * masks.mean(0)).numpy()):
        if not can_win.any():
            continue
        rows = _find_support(row_weights, can_win.any(1))
        columns = _find_support(column_weights, can_win.any(0))
        scores = (row_weights[rows] @ masks[slot] @ column_weights[columns].T).numpy()
        labels[rows, columns][scores > best_scores[rows, columns]] = slot
        np.maximum(best_scores[rows, columns], scores, out=best_scores[rows, columns])
    return np.asarray(Image.fromarray(labels).resize(pixels.shape[1::-1], Image.Resampling.NEAREST))


def _compute_bilinear_weights(cell_count: int, pixel_count: int) -> Float[Tensor, "pixels cells"]:
    positions = (torch.arange(pixel_count) + 0.5) * cell_count / pixel_count - 0.5
    positions = positions.clamp(0, cell_count - 1)
    return (1 - (positions[:, None] - torch.arange(cell_count)).abs()).relu()


def _find_support(weights: Tensor, cell_mask: np.ndarray) -> slice:
    """Returns the range of pixels in which any cell of `cell_mask` has a weight."""
    indices = np.flatnonzero(weights.numpy()[:, cell_mask].any(1))
    return slice(indices[0], indices[-1] + 1) if len(indices) else slice(0)


def _to_opponent_colors(pixels: Tensor) -> Tensor:
    return pixels.float() @ _OPPONENT_MATRIX.T


def _list_shifted_maps(maps: Tensor, dilations: tuple[int, ...]) -> list[Tensor]:
    margin, (_, height, width) = max(dilations), maps.shape
    padded = F.pad(maps, (margin,) * 4, mode="replicate")
    return [
        padded.narrow(1, margin + y * dilation, height).narrow(2, margin + x * dilation, width)
        for dilation in dilations
        for y, x in _NEIGHBOR_OFFSETS
        if y or x
    ]


def _propagate_masks(masks: Tensor, colors: Tensor, config: RefinementConfig) -> Tensor:
    neighbor_colors = torch.stack(_list_shifted_maps(colors, config.dilations))
    distances = (neighbor_colors - colors).square_().sum(1).sqrt_()
    weights = (distances / (distances.mean(0) + 1) / -config.temperature).softmax(0)
    for _ in range(config.rounds):
        shifted_masks, masks = _list_shifted_maps(masks, config.dilations), torch.zeros_like(masks)
        for shifted_mask, weight in zip(shifted_masks, weights, strict=True):
            masks.addcmul_(shifted_mask, weight)
    return masks


def _upsample_bilaterally(
    masks: Tensor, colors: Tensor, pixels: Pixels, color_scale: float
) -> Labels:
    (height, width, _), (_, row_count, column_count) = pixels.shape, masks.shape
    coarse_labels = masks.max(0).indices[None].float()
    is_boundary = F.max_pool2d(coarse_labels, 3, 1, 1) != -F.max_pool2d(-coarse_labels, 3, 1, 1)
    y = (torch.arange(height) + 0.5) * row_count / height
    x = (torch.arange(width) + 0.5) * column_count / width
    labels, is_undecided = (
        cells[0].byte().numpy()[y.long().numpy()][:, x.long().numpy()]
        for cells in (coarse_labels, is_boundary)
    )
    cell_masks, cell_colors = masks.flatten(1).T.contiguous(), colors.flatten(1).T.contiguous()
    y_offsets, x_offsets = torch.tensor(_NEIGHBOR_OFFSETS).T
    indices = np.flatnonzero(is_undecided)
    for start in range(0, len(indices), _PIXELS_PER_CHUNK):
        positions = np.divmod(indices[start : start + _PIXELS_PER_CHUNK], width)
        pixel_y, pixel_x = y[positions[0], None], x[positions[1], None]
        rows = (pixel_y.long() + y_offsets).clamp_(0, row_count - 1)
        columns = (pixel_x.long() + x_offsets).clamp_(0, column_count - 1)
        cells = rows * column_count + columns
        pixel_colors = _to_opponent_colors(torch.from_numpy(pixels[positions]))
        color_distances = (F.embedding(cells, cell_colors) - pixel_colors[:, None]).norm(dim=2)
        square_distances = (rows + 0.5 - pixel_y).square_() + (columns + 0.5 - pixel_x).square_()
        weights = (-color_distances / color_scale - square_distances / 2).softmax(1)
        scores = F.embedding_bag(cells, cell_masks, per_sample_weights=weights, mode="sum")
        labels[positions] = scores.max(1).indices.numpy()
    return labels
