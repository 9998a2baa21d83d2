"""A ResNet with GroupNorm, trained from scratch, whose stages are merged at stride 4."""

from typing import Literal, Self

import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from slotseg.core.types import Batch, FeatureGrid, compute_grid_positions
from slotseg.layers.blocks import build_group_norm, normalize_pixels
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.encoders.base import EncoderConfig

_STRIDE = 4


class ResNetEncoderConfig(EncoderConfig):
    """A ResNet of basic blocks. The defaults are the authors' ResNet-34."""

    kind: Literal["resnet"] = "resnet"
    """Selects this encoder."""
    depths: tuple[PositiveInt, ...] = Field((3, 4, 6, 3), min_length=1)
    """The number of blocks in each stage."""
    widths: tuple[PositiveInt, ...] = (64, 128, 256, 512)
    """The number of channels in each stage."""
    channels: PositiveInt = 64
    """The number of channels of the merged output."""
    pooling: bool = False
    """Uses ResNet's usual stem with max pooling, instead of one convolution of stride 4."""
    norm_groups: PositiveInt | None = 1
    """The number of groups in each GroupNorm; with null, one for every 8 channels, up to 32."""

    @model_validator(mode="after")
    def _validate_stage_count(self) -> Self:
        if len(self.depths) != len(self.widths):
            raise ValueError("depths and widths must list the same number of stages")
        return self

    def build(self, context: BuildContext) -> "ResNetEncoder":
        """Builds the encoder for images of `context.image_size`."""
        return ResNetEncoder(self, context.image_size)


class ResNetEncoder(nn.Module):
    """Sums the upsampled outputs of all stages, as a feature pyramid does.

    Args:
        config: The settings.
        image_size: The height and width of the input.
    """

    def __init__(self, config: ResNetEncoderConfig, image_size: int) -> None:
        super().__init__()
        self.channels = config.channels
        self.grid_size = image_size // _STRIDE
        self.stem = _build_stem(config)
        self.stages = nn.ModuleList(
            _build_stage(config, index) for index in range(len(config.widths))
        )
        self.merges = nn.ModuleList(nn.Conv2d(width, config.channels, 1) for width in config.widths)

    def forward(self, batch: Batch) -> FeatureGrid:
        """Returns features of shape (batch, size / 4, size / 4, channels) for `batch.images`."""
        hidden = self.stem(normalize_pixels(batch.images))
        levels = []
        for stage, merge in zip(self.stages, self.merges, strict=True):
            hidden = stage(hidden)
            levels.append(merge(hidden))
        merged = levels.pop()
        for level in reversed(levels):
            merged = level + F.interpolate(merged, level.shape[2:], mode="bilinear")
        features = merged.permute(0, 2, 3, 1)
        return FeatureGrid(features, compute_grid_positions(features))


class _BasicBlock(nn.Module):
    """ResNet's basic block. Importing timm's would add seconds to a packaged model's start-up."""

    def __init__(self, input_width: int, width: int, stride: int, groups: int | None) -> None:
        super().__init__()
        downsample = None
        if stride > 1 or input_width != width:
            projection = nn.Conv2d(input_width, width, 1, stride, bias=False)
            downsample = nn.Sequential(projection, build_group_norm(width, groups))
        self.conv1 = nn.Conv2d(input_width, width, 3, stride, padding=1, bias=False)
        self.norm1 = build_group_norm(width, groups)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm2 = build_group_norm(width, groups)
        self.downsample = downsample

    def forward(self, maps: Tensor) -> Tensor:
        shortcut = maps if self.downsample is None else self.downsample(maps)
        hidden = F.relu(self.norm1(self.conv1(maps)))
        return F.relu(self.norm2(self.conv2(hidden)) + shortcut)


def _build_stem(config: ResNetEncoderConfig) -> nn.Sequential:
    width = config.widths[0]
    norm = build_group_norm(width, config.norm_groups)
    if not config.pooling:
        return nn.Sequential(nn.Conv2d(3, width, 8, _STRIDE, padding=2, bias=False), norm)
    convolution = nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False)
    return nn.Sequential(convolution, norm, nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1))


def _build_stage(config: ResNetEncoderConfig, index: int) -> nn.Sequential:
    width = config.widths[index]
    input_width = config.widths[max(0, index - 1)]
    stride = 2 if index else 1
    blocks = [_BasicBlock(input_width, width, stride, config.norm_groups)]
    for _ in range(config.depths[index] - 1):
        blocks.append(_BasicBlock(width, width, 1, config.norm_groups))
    return nn.Sequential(*blocks)
