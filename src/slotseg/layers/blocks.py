"""Small networks and pixel conversions that several models share."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotseg.core.types import Images

_MAX_NORM_GROUPS = 32
_MIN_GROUP_CHANNELS = 8


def build_mlp(*widths: int) -> nn.Sequential:
    """Builds linear layers with a GELU between each two.

    Args:
        *widths: The input width, each hidden width, and the output width.
    """
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        if layers:
            layers.append(nn.GELU())
        layers.append(nn.Linear(input_width, output_width))
    return nn.Sequential(*layers)


def build_group_norm(channels: int, group_count: int | None = None) -> nn.GroupNorm:
    """Builds a GroupNorm.

    Args:
        channels: The number of input channels.
        group_count: The number of groups. By default, up to 32 groups of 8 channels or more.
    """
    if group_count is None:
        group_count = max(1, min(_MAX_NORM_GROUPS, channels // _MIN_GROUP_CHANNELS))
    return nn.GroupNorm(math.gcd(channels, group_count), channels)


def build_upsampling_block(input_channels: int, output_channels: int) -> nn.Sequential:
    """Builds a 2x nearest upsampling, a 3x3 convolution and a SiLU."""
    return nn.Sequential(UpsamplingConv2d(input_channels, output_channels), nn.SiLU())


def build_transformer(
    width: int, layers: int, heads: int, dropout: float = 0.0
) -> nn.TransformerEncoder:
    """Builds a pre-norm transformer encoder on tokens of shape (batch, tokens, width).

    Args:
        width: The token width.
        layers: The number of layers.
        heads: The number of attention heads.
        dropout: The dropout probability.
    """
    layer = nn.TransformerEncoderLayer(
        width,
        heads,
        dim_feedforward=4 * width,
        dropout=dropout,
        activation="gelu",
        batch_first=True,
        norm_first=True,
    )
    encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
    # The layers are copies of one layer, so each is initialised again.
    for parameter in encoder.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)
    return encoder


def normalize_pixels(images: Images | None) -> Tensor:
    """Scales images of shape (batch, 3, height, width) from [0, 255] to [-1, 1].

    The result has the channels-last memory format, in which convolutions are fastest.
    """
    assert images is not None
    return (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)


def denormalize_pixels(pixels: Tensor) -> Images:
    """Rounds pixels in [-1, 1] to uint8, keeping their shape."""
    return ((pixels.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


class FeatureCorrection(nn.Module):
    """A residual MLP on unit feature vectors, conditioned on appearance. It starts as the identity.

    Args:
        channels: The width of the features.
        appearance_channels: The width of the appearance features.
        hidden: The width of the hidden layer.
    """

    def __init__(self, channels: int, appearance_channels: int, hidden: int) -> None:
        super().__init__()
        output_layer = nn.Linear(hidden, channels)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        input_layer = nn.Linear(channels + appearance_channels, hidden)
        self.network = nn.Sequential(input_layer, nn.GELU(), output_layer)

    def forward(self, features: Tensor, appearance: Tensor) -> Tensor:
        """Returns unit vectors of the shape of `features`, which is (..., channels)."""
        # Scaling gives the entries of a unit vector a variance of about 1.
        scale = features.shape[-1] ** 0.5
        residual = self.network(torch.cat([features, appearance], -1) * scale).float()
        return F.normalize(features + residual / scale, dim=-1)


class UpsamplingConv2d(nn.Conv2d):
    """A 2x nearest upsampling followed by a 3x3 convolution, as one transposed convolution.

    Kernel taps that would read the same input cell are summed first, which leaves 4/9 of the work.

    Args:
        input_channels: The number of input channels.
        output_channels: The number of output channels.
        bias: Whether to learn a bias.
    """

    def __init__(self, input_channels: int, output_channels: int, bias: bool = True) -> None:
        super().__init__(input_channels, output_channels, 3, padding=1, bias=bias)

    def forward(self, maps: Tensor) -> Tensor:
        """Maps (batch, input_channels, h, w) to (batch, output_channels, 2h, 2w)."""
        flipped = self.weight.flip(2, 3).transpose(0, 1)
        kernel = 4 * F.avg_pool2d(flipped, kernel_size=2, stride=1, padding=1)
        return F.conv_transpose2d(maps, kernel, self.bias, stride=2, padding=1)


def build_convolution(
    input_channels: int, output_channels: int, upsamples: bool, bias: bool = True
) -> nn.Conv2d:
    """Builds a 3x3 convolution that keeps the size of its input, or doubles it if `upsamples`."""
    if upsamples:
        return UpsamplingConv2d(input_channels, output_channels, bias=bias)
    return nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=bias)
