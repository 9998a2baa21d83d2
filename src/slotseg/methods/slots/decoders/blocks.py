"""The convolutional blocks of the pixel decoders."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotseg.layers.blocks import build_convolution

BlockType = Literal["residual", "plain"]

_LEAKY_SLOPE = 0.2
_NORM_EPSILON = 1e-4


class ModulatedBlock(nn.Module):
    """One convolution, whose output a slot scales and shifts.

    Args:
        input_width: The number of input channels.
        output_width: The number of output channels.
        upsamples: Whether to double the height and width.
        slot_width: The width of a slot.
    """

    def __init__(
        self, input_width: int, output_width: int, upsamples: bool, slot_width: int
    ) -> None:
        super().__init__()
        self.convolution = build_convolution(input_width, output_width, upsamples, bias=False)
        self.modulation = nn.Linear(slot_width, 2 * output_width)

    def forward(self, maps: Tensor, slots: Tensor) -> Tensor:
        """Transforms maps (batch, channels, height, width), given slots (batch, slot_width)."""
        gain, shift = self.modulation(slots)[..., None, None].chunk(2, 1)
        return F.leaky_relu_(torch.addcmul(shift, self.convolution(maps), 1 + gain), _LEAKY_SLOPE)


class AdaptiveInstanceNorm(nn.Module):
    """Instance normalisation, whose scale and shift are linear functions of a slot.

    Args:
        channels: The number of channels.
        slot_width: The width of a slot; with 0, there is no scale or shift.
    """

    def __init__(self, channels: int, slot_width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(slot_width, 2 * channels) if slot_width else None

    def forward(self, maps: Tensor, slots: Tensor | None) -> Tensor:
        """Normalises maps (batch, channels, height, width), given slots (batch, slot_width)."""
        variance, mean = torch.var_mean(maps, (2, 3), correction=0, keepdim=True)
        scale = (variance.float() + _NORM_EPSILON).rsqrt()
        shift = -mean * scale
        if self.modulation is not None:
            gain, bias = self.modulation(slots)[..., None, None].chunk(2, 1)
            scale = scale * (1 + gain)
            shift = shift * (1 + gain) + bias
        return torch.addcmul(shift.to(maps.dtype), maps, scale.to(maps.dtype))


class ResidualBlock(nn.Module):
    """The authors' block: two 3x3 convolutions and three adaptive instance norms.

    Args:
        input_width: The number of input channels.
        output_width: The number of output channels.
        upsamples: Whether to double the height and width.
        slot_width: The width of the slot that modulates the norms; 0 for none.
        hidden_width: The number of channels between the convolutions.
    """

    def __init__(
        self,
        input_width: int,
        output_width: int,
        upsamples: bool,
        slot_width: int,
        hidden_width: int,
    ) -> None:
        super().__init__()
        self._upsamples = upsamples
        self.input_norm = AdaptiveInstanceNorm(input_width, slot_width)
        self.input_convolution = build_convolution(input_width, hidden_width, upsamples, bias=False)
        self.hidden_norm = AdaptiveInstanceNorm(hidden_width, slot_width)
        self.output_convolution = build_convolution(hidden_width, output_width, False, bias=False)
        self.output_norm = AdaptiveInstanceNorm(output_width, slot_width)
        self.shortcut = nn.Conv2d(input_width, output_width, 1)

    def forward(self, maps: Tensor, slots: Tensor | None = None) -> Tensor:
        """Transforms maps (batch, channels, height, width), given slots (batch, slot_width)."""
        shortcut = self.shortcut(maps)
        if self._upsamples:
            # Autocast would upsample in fp32.
            with torch.autocast(maps.device.type, enabled=False):
                shortcut = F.interpolate(shortcut, scale_factor=2.0)
        hidden = self.input_convolution(F.leaky_relu(self.input_norm(maps, slots), _LEAKY_SLOPE))
        hidden = F.leaky_relu(self.hidden_norm(hidden, slots), _LEAKY_SLOPE)
        return shortcut + self.output_norm(self.output_convolution(hidden), slots)
