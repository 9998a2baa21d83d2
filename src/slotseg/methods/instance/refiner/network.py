"""The refiner's U-Net, which sees one object at a time in a square crop."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from slotseg.core.config import Config

CROP_SIZE = 80
"""The side of the network's input and output, in pixels."""
_INPUT_CHANNELS = 8
_COLOR_BINS = 8
_MIN_CONTRAST = 0.01


class RefinerConfig(Config):
    """The architecture of `MaskRefiner`."""

    widths: tuple[PositiveInt, ...] = Field((16, 32, 64, 96), min_length=2, max_length=5)
    """The number of channels at each resolution, from half of the crop's downwards."""


class RefinerInputs(NamedTuple):
    """A batch of crops. All values lie between 0 and 1."""

    images: Float[Tensor, "batch 3 size size"]
    validity: Float[Tensor, "batch 1 size size"]
    """0 where the crop extends beyond the image."""
    coarse_masks: Float[Tensor, "batch 1 size size"]
    box_masks: Float[Tensor, "batch 1 size size"]
    """1 within a box prompt, or 0 throughout."""
    point_masks: Float[Tensor, "batch 1 size size"]
    """A Gaussian around a point prompt, or 0 throughout."""


class MaskRefiner(nn.Module):
    """Predicts an object's mask from its crop, its coarse mask and any prompt.

    Args:
        config: The architecture.
    """

    def __init__(self, config: RefinerConfig) -> None:
        super().__init__()
        widths = config.widths
        self.downsampling = nn.ModuleList(
            _build_convolution(inputs, width, stride=2)
            for inputs, width in zip((_INPUT_CHANNELS, *widths), widths, strict=False)
        )
        self.encoder = nn.ModuleList(_build_convolution(width, width) for width in widths)
        self.context = _build_convolution(widths[-1], widths[-1], dilation=2)
        self.projections = nn.ModuleList(
            nn.Conv2d(inputs, width, 1) for inputs, width in zip(widths[1:], widths, strict=False)
        )
        self.decoder = nn.ModuleList(_build_convolution(width, width) for width in widths[:-1])
        self.output = nn.Conv2d(widths[0], 4, 3, padding=1)

    def forward(self, inputs: RefinerInputs) -> Float[Tensor, "batch 1 size size"]:
        """Returns the mask logits of `inputs`."""
        hidden = _build_features(inputs).contiguous(memory_format=torch.channels_last)
        skips = []
        for downsample, encode in zip(self.downsampling, self.encoder, strict=True):
            hidden = downsample(hidden)
            hidden = hidden + encode(hidden)
            skips.append(hidden)
        hidden = hidden + self.context(hidden)
        for level in reversed(range(len(self.decoder))):
            upsampled = F.interpolate(self.projections[level](hidden), scale_factor=2.0)
            hidden = self.decoder[level](skips[level] + upsampled)
        return F.pixel_shuffle(self.output(hidden), 2).float()

    def fuse_layers(self) -> Self:
        """Freezes the network, and folds each batch norm into its convolution, in place."""
        self.eval()
        for block in *self.downsampling, *self.encoder, self.context, *self.decoder:
            assert isinstance(block, nn.Sequential)
            convolution, norm, _ = block
            assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
            block[0], block[1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()
        return self.requires_grad_(False)


def _build_convolution(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _build_features(inputs: RefinerInputs) -> Tensor:
    """Standardises the colours by the object's mean and the crop's contrast, and stacks all."""
    images, validity, coarse_masks, box_masks, point_masks = inputs
    foreground = coarse_masks * validity
    mean = (images * foreground).sum((2, 3), True) / (foreground.sum((2, 3), True) + 1e-3)
    centered = (images - mean) * validity
    variance = centered.square().mean((1, 2, 3), True) / (validity.mean((2, 3), True) + 1e-3)
    colors = centered / (variance.sqrt() + _MIN_CONTRAST)
    posterior = _compute_color_posterior(colors, foreground, validity)
    hints = [posterior, 1 - validity, 2 * foreground - 1, box_masks, 2 * point_masks]
    return torch.cat([colors, *hints], 1)


def _compute_color_posterior(colors: Tensor, foreground: Tensor, validity: Tensor) -> Tensor:
    """Returns, from -1 to 1, how much of each pixel's colour bin lies in the coarse mask."""
    red, green, blue = colors.flatten(2).unbind(1)
    axes = torch.stack([(red + green + blue) / 4, 1.5 * (red - green), red + green - 2 * blue])
    # The offset puts the object's mean colour in the middle of a bin.
    bins = (axes.tanh() * (_COLOR_BINS / 2 - 0.5) + (_COLOR_BINS / 2 + 0.5)).long()
    bins = bins.clamp_max(_COLOR_BINS - 1)
    indices = (bins[0] * _COLOR_BINS + bins[1]) * _COLOR_BINS + bins[2]
    zeros = colors.new_zeros(colors.shape[0], _COLOR_BINS**3)
    inside = zeros.scatter_add(1, indices, foreground.flatten(1))
    total = zeros.scatter_add(1, indices, validity.flatten(1))
    return ((2 * inside - total) / (total + 8)).gather(1, indices).view_as(foreground) * validity
