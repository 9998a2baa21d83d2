"""The pair term of the Predictive Prior paper's Equation 6, and the sampling of its positions."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8
from torch import Tensor

from slotseg.core.hardware import disable_autocast
from slotseg.core.types import Masks, compute_cell_centers

_UINT8_VALUE_COUNT = 256

PairPositions = Float[Tensor, "batch pairs 2 2"]
"""The (x, y) of each pair's two points, in [-1, 1] from edge to edge of the image."""


def sample_pair_positions(
    batch_size: int,
    pair_count: int,
    near_fraction: float = 0.0,
    near_deviation: float = 0.15,
    generator: torch.Generator | None = None,
    device: torch.device | None = None,
) -> PairPositions:
    """Draws independent pairs of continuous positions.

    Args:
        batch_size: The number of images.
        pair_count: The number of pairs in each image.
        near_fraction: The probability that a pair's second point is drawn near its first, instead
            of uniformly. Few uniform pairs lie on one object or across one boundary.
        near_deviation: The standard deviation of the offset within a nearby pair.
        generator: The random generator, which must be on `device`. By default, the global one.
        device: The device of the result.

    Returns:
        Positions of shape (batch_size, pair_count, 2, 2).
    """
    positions = 2 * torch.rand(batch_size, pair_count, 2, 2, generator=generator, device=device) - 1
    return _move_pairs_together(positions, near_fraction, near_deviation, generator)


def sample_balanced_pair_positions(
    labels: UInt8[Tensor, "batch height width"],
    pair_count: int,
    area_exponent: float,
    near_fraction: float = 0.0,
    near_deviation: float = 0.15,
) -> PairPositions:
    """Draws pairs of pixel centres that favour small segments, with the global generator.

    Args:
        labels: The segment of each pixel.
        pair_count: The number of pairs in each image.
        area_exponent: A segment's probability is proportional to its area to this power: 1 is
            uniform over the pixels, and 0 is uniform over the segments.
        near_fraction: As in `sample_pair_positions`.
        near_deviation: As in `sample_pair_positions`.

    Returns:
        Positions of shape (batch, pair_count, 2, 2).
    """
    batch_size, height, width = labels.shape
    indices = labels.flatten(1).long()
    areas = torch.zeros(batch_size, _UINT8_VALUE_COUNT, device=labels.device)
    areas.scatter_add_(1, indices, torch.ones_like(indices, dtype=areas.dtype))
    cumulative = areas.gather(1, indices).pow(area_exponent - 1).cumsum(1)
    draws = cumulative[:, -1:] * torch.rand(batch_size, 2 * pair_count, device=labels.device)
    pixel_indices = torch.searchsorted(cumulative, draws).view(batch_size, pair_count, 2)
    positions = compute_cell_centers(height, width, labels.device).view(-1, 2)[pixel_indices]
    return _move_pairs_together(positions, near_fraction, near_deviation, None)


def _move_pairs_together(
    positions: PairPositions, fraction: float, deviation: float, generator: torch.Generator | None
) -> PairPositions:
    """Replaces the second point of a random `fraction` of the pairs with one near the first."""
    if not fraction:
        return positions
    first, second = positions.unbind(2)
    shape, device = positions.shape[:2], positions.device
    offsets = deviation * torch.randn(*shape, 2, generator=generator, device=device)
    is_near = torch.rand(*shape, 1, generator=generator, device=device) < fraction
    second = torch.where(is_near, (first + offsets).clamp(-1, 1), second)
    return torch.stack([first, second], 2)


def sample_maps(
    maps: Float[Tensor, "batch channels height width"],
    positions: Float[Tensor, "batch rows columns 2"],
    mode: str = "bilinear",
) -> Float[Tensor, "batch rows columns channels"]:
    """Interpolates `maps` at `positions` in fp32, by `mode` (bilinear or nearest)."""
    with disable_autocast(maps):
        samples = F.grid_sample(
            maps.float(), positions, mode=mode, padding_mode="border", align_corners=False
        )
    return samples.permute(0, 2, 3, 1).contiguous()


def compare_labels(
    labels: Int[Tensor, "batch height width"], positions: PairPositions
) -> Float[Tensor, "batch pairs"]:
    """Returns 1 for each pair whose two points have the same label, and -1 for the others."""
    first, second = sample_maps(labels[:, None], positions, "nearest")[..., 0].unbind(2)
    return 2 * (first == second).float() - 1


def compute_cosine(first: Tensor, second: Tensor) -> Float[Tensor, "batch first second"]:
    """Returns fp32 cosines of vectors (batch, #first, #second, channels), which broadcast."""
    with disable_autocast(first):
        first = F.normalize(first.float(), dim=-1)
        second = F.normalize(second.float(), dim=-1)
        if first.shape == second.shape:
            return (first * second).sum(-1)
        # einsum turns the broadcast into one matrix product.
        return torch.einsum("bijc,bijc->bij", first, second)


def compute_weighted_distance(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Returns the mean of `weights` times the cosine distance between two sets of vectors.

    Args:
        first: Vectors of shape (batch, #first, #second, channels).
        second: Vectors that broadcast against `first`.
        weights: Weights of shape (batch, first, second).
    """
    return (weights * (1 - compute_cosine(first, second))).mean()


def compute_pair_loss(
    masks: Masks, positions: PairPositions, weights: Float[Tensor, "batch pairs"]
) -> Tensor:
    """Pulls the masks of a pair together where its weight is positive, and else apart.

    Args:
        masks: Soft masks of shape (batch, slots, height, width).
        positions: Pairs of shape (batch, pairs, 2, 2).
        weights: Signed weights of shape (batch, pairs).

    Returns:
        A scalar, which may be negative.
    """
    first, second = sample_maps(masks, positions).split(1, 2)
    return compute_weighted_distance(first, second, weights[..., None])
