"""SSIM and PSNR between images with values from 0 to 1."""

import torch
from jaxtyping import Float
from torch import Tensor

from slotseg.core.hardware import disable_autocast

FloatImages = Float[Tensor, "*frames channels height width"]

_WINDOW_SIGMA = 1.5
_WINDOW_RADIUS = 5
SSIM_WINDOW_SIZE = 2 * _WINDOW_RADIUS + 1
_BLOCK_SIZE = 64
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2
_MAX_PSNR = 100.0


def compute_ssim(first: FloatImages, second: FloatImages) -> Float[Tensor, "*frames"]:
    """Returns the SSIM of each image pair (Wang et al. 2004, Gaussian window). Differentiable."""
    with disable_autocast(first):
        moments = first, second, first.square() + second.square(), first * second
        first_mean, second_mean, energy, correlation = (
            _blur_last_axis(_blur_last_axis(moment).mT) for moment in moments
        )
        mean_product = first_mean * second_mean
        mean_squares = first_mean.square() + second_mean.square()
        numerator = (2 * mean_product + _SSIM_C1) * (2 * (correlation - mean_product) + _SSIM_C2)
        denominator = (mean_squares + _SSIM_C1) * (energy - mean_squares + _SSIM_C2)
        return (numerator / denominator).mean((-3, -2, -1))


def compute_psnr(first: FloatImages, second: FloatImages) -> Float[Tensor, "*frames"]:
    """Returns the PSNR of each image pair. It is capped at 100 dB, so that means stay finite."""
    return (-10 * (first - second).square().mean((-3, -2, -1)).log10()).clamp_max(_MAX_PSNR)


def _blur_last_axis(values: Tensor) -> Tensor:
    """Applies the Gaussian window without padding, as a matrix product for each block."""
    length, padded_block_size = values.shape[-1], _BLOCK_SIZE + 2 * _WINDOW_RADIUS
    if length > padded_block_size:
        starts = range(0, length - 2 * _WINDOW_RADIUS, _BLOCK_SIZE)
        blocks = [values[..., start : start + padded_block_size] for start in starts]
        return torch.cat([_blur_last_axis(block) for block in blocks], -1)
    positions = torch.arange(length, device=values.device)
    offsets = positions[:, None] - positions[_WINDOW_RADIUS:-_WINDOW_RADIUS]
    weights = (offsets.square() / (-2 * _WINDOW_SIGMA**2)).exp() * (offsets.abs() <= _WINDOW_RADIUS)
    return values @ (weights / weights.sum(0))
