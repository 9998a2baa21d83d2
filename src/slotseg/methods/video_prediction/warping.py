"""Differentiable image warping, and a closed-form estimate of optical flow."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from slotseg.core.hardware import disable_autocast
from slotseg.core.types import compute_cell_centers

FeatureMaps = Float[Tensor, "batch channels height width"]
Flow = Float[Tensor, "batch 2 height width"]
"""The (x, y) displacement at each pixel, in pixels."""

_FLOW_WINDOW_SIZE = 5
# Added to the diagonal of the structure tensor, so that textureless regions have zero flow.
_FLOW_REGULARIZATION = 1e-3
_MAX_FLOW = 4.0


class Motion(NamedTuple):
    """The motion between two frames, in pixels."""

    flow: Flow
    translation: Float[Tensor, "batch 2"]
    """The dominant (x, y) displacement of the pixels that changed."""


def splat_forward(values: FeatureMaps, flow: Flow) -> FeatureMaps:
    """Warps forward: adds each value bilinearly to the four pixels around its target position.

    Args:
        values: Maps of shape (batch, channels, height, width).
        flow: The displacement of each source pixel, of shape (batch, 2, height, width).

    Returns:
        Maps with the shape of `values`. Values that leave the frame are dropped.
    """
    batch_size, channel_count, height, width = values.shape
    x = (flow[:, 0] + torch.arange(width, device=values.device)).clamp(-1, width) + 1
    y = (flow[:, 1] + torch.arange(height, device=values.device)[:, None]).clamp(-1, height) + 1
    left, top = x.detach().floor(), y.detach().floor()
    # Padding receives what leaves the frame: one pixel before each axis, and two after.
    padded_height, padded_width = height + 3, width + 3
    top_left = (top * padded_width + left).long().view(batch_size, 1, 1, -1)
    corner_offsets = (0, 1, padded_width, padded_width + 1)
    corners = torch.cat([top_left + offset for offset in corner_offsets], 2)
    x_weights, y_weights = (
        torch.stack([1 - fraction, fraction], 1).flatten(2) for fraction in (x - left, y - top)
    )
    weights = (y_weights[:, :, None] * x_weights[:, None]).view(batch_size, 1, 4, -1)
    contributions = (values.flatten(2)[:, :, None] * weights).flatten(2)
    padded = contributions.new_zeros(batch_size, channel_count, padded_height * padded_width)
    padded = padded.scatter_add(2, corners.flatten(2).expand(-1, channel_count, -1), contributions)
    return padded.unflatten(2, (padded_height, padded_width))[..., 1:-2, 1:-2]


def warp_backward(images: FeatureMaps, flow: Flow, mode: str = "bicubic") -> FeatureMaps:
    """Warps backward: each output pixel is sampled at its own position minus its flow.

    Args:
        images: Images of shape (batch, channels, height, width).
        flow: The displacement that ends at each output pixel, of shape (batch, 2, height, width).
        mode: The interpolation, "bicubic" or "bilinear".

    Returns:
        Images with the shape of `images`. The border is extended where the flow leaves the frame.
    """
    height, width = images.shape[2:]
    offsets = torch.stack([flow[:, 0] * (2 / width), flow[:, 1] * (2 / height)], -1)
    grid = compute_cell_centers(height, width, images.device) - offsets
    with disable_autocast(images):
        return F.grid_sample(images, grid, mode, "border", align_corners=False)


@torch.no_grad()
def estimate_motion(previous: FeatureMaps, current: FeatureMaps) -> Motion:
    """Estimates optical flow by one Lucas-Kanade step, which holds for up to about two pixels.

    Args:
        previous: Images from 0 to 1, of shape (batch, channels, height, width).
        current: The next images, of the same shape.

    Returns:
        The flow in a small window around each pixel, and the dominant translation.
    """
    with disable_autocast(current):
        products = _compute_gradient_products(previous, current)
        change = (current - previous).square().sum(1, keepdim=True)
        weights = change / (change.sum((2, 3), keepdim=True) + _FLOW_REGULARIZATION)
        return Motion(_solve_flow(products), _solve_flow((products * weights).sum((2, 3))))


def _compute_gradient_products(previous: FeatureMaps, current: FeatureMaps) -> FeatureMaps:
    """Returns the window means of dx*dx, dx*dy, dy*dy, dx*dt and dy*dt, as five channels."""
    mean = F.pad((previous + current) / 2, (1, 1, 1, 1), "replicate")
    dx = (mean[..., 1:-1, 2:] - mean[..., 1:-1, :-2]) / 2
    dy = (mean[..., 2:, 1:-1] - mean[..., :-2, 1:-1]) / 2
    dt = current - previous
    factors = (dx, dx), (dx, dy), (dy, dy), (dx, dt), (dy, dt)
    products = torch.stack([(first * second).sum(1) for first, second in factors], 1)
    return _average_last_axis(_average_last_axis(products).mT).mT


def _average_last_axis(values: Tensor) -> Tensor:
    """Applies a box filter with zero padding. As a matrix product, it is faster than pooling."""
    positions = torch.arange(values.shape[-1], device=values.device)
    is_in_window = (positions[:, None] - positions).abs() <= _FLOW_WINDOW_SIZE // 2
    return values @ (is_in_window / _FLOW_WINDOW_SIZE)


def _solve_flow(products: Tensor) -> Tensor:
    """Solves the 2 x 2 normal equations whose five coefficients lie along axis 1."""
    xx, xy, yy, xt, yt = products.unbind(1)
    xx, yy = xx + _FLOW_REGULARIZATION, yy + _FLOW_REGULARIZATION
    determinant = xx * yy - xy * xy
    flow = torch.stack([xy * yt - yy * xt, xy * xt - xx * yt], 1) / determinant[:, None]
    return flow.clamp(-_MAX_FLOW, _MAX_FLOW)
