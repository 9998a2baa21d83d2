"""The LPIPS distance on VGG16."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from safetensors.torch import load_file
from torch import Tensor, nn

from slotseg.backbones.vgg import LAYER_NAMES, REPOSITORY, VggBackbone
from slotseg.core.config import Config, WeightsPath

_CHANNEL_WEIGHTS_PATH = Path(__file__).parent / "lpips_weights" / "vgg.safetensors"


class LpipsConfig(Config):
    """The LPIPS distance, as a loss and as a score."""

    weight: float = Field(0.0, ge=0)
    """The weight of LPIPS in the training loss."""
    weights: WeightsPath | None = None
    """A local safetensors file of timm's VGG16, which replaces the download."""

    def list_repositories(self) -> list[str]:
        """Returns the hub repositories that LPIPS downloads with this config."""
        return [] if self.weights else [REPOSITORY]


class Lpips(nn.Module):
    """LPIPS with its published channel weights. All weights are frozen.

    Args:
        config: Names the VGG16 weights.

    Raises:
        SlotsegError: If VGG16 cannot be downloaded or read.
    """

    def __init__(self, config: LpipsConfig) -> None:
        super().__init__()
        self.vgg = VggBackbone(len(LAYER_NAMES), config.weights, "lpips")
        channel_weights = load_file(_CHANNEL_WEIGHTS_PATH)
        self.channel_weights = nn.ParameterList(channel_weights[name] for name in LAYER_NAMES)
        self.requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Returns distances (batch,) between images (batch, 3, height, width) in [-1, 1]."""
        return self.compute_distance(self.extract_features(first), self.extract_features(second))

    def extract_features(self, pixels: Tensor) -> list[Tensor]:
        """Returns the channel-normalised VGG16 layers of images in [-1, 1]."""
        layers = self.vgg((pixels.float() + 1) * 127.5)
        return [_NormalizeChannels.apply(layer) for layer in layers]

    def compute_distance(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        """Returns the distances between two results of `extract_features`, which broadcast."""
        distances = []
        layers = zip(first, second, self.channel_weights, strict=True)
        for first_layer, second_layer, weights in layers:
            first_layer, second_layer = torch.broadcast_tensors(first_layer, second_layer)
            squared_error = F.mse_loss(first_layer, second_layer, reduction="none")
            distances.append((squared_error.mean((-2, -1)) * weights).sum(-1))
        return torch.stack(distances).sum(0)


class _NormalizeChannels(torch.autograd.Function):
    """L2 normalisation over the channels, with fewer passes over memory than `F.normalize`."""

    @staticmethod
    def forward(context: Any, layer: Tensor) -> Tensor:
        unit = layer.to(torch.promote_types(layer.dtype, torch.float32), copy=True)
        scale = unit.norm(dim=1, keepdim=True).clamp_min(1e-10).reciprocal()
        context.save_for_backward(unit.mul_(scale), scale)
        return unit

    @staticmethod
    def backward(context: Any, gradient: Any) -> Tensor:
        unit, scale = context.saved_tensors
        radial = (gradient * unit).sum(1, keepdim=True)
        return torch.addcmul(gradient, unit, radial, value=-1).mul_(scale)
