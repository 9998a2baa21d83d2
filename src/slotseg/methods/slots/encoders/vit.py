"""A pretrained vision transformer that is fine-tuned as the encoder."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from slotseg.backbones.pretrained import (
    TIMM_NAME_PATTERN,
    Normalize,
    create_timm_model,
    load_pretrained,
)
from slotseg.backbones.vit import require_plain_vit
from slotseg.core.config import WeightsPath
from slotseg.core.types import Batch, FeatureGrid, compute_grid_positions
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.encoders.base import EncoderConfig


class VitEncoderConfig(EncoderConfig):
    """A plain ViT from timm."""

    kind: Literal["vit"] = "vit"
    """Selects this encoder."""
    name: str = Field("vit_small_patch8_224.dino", pattern=TIMM_NAME_PATTERN)
    """The timm model."""
    weights: WeightsPath | None = None
    """A local safetensors file, which replaces the download."""
    pretrained: bool = True
    """Initialises the encoder with the published weights."""
    learning_rate_scale: float = Field(1.0, gt=0)
    """Multiplies the learning rate of the pretrained weights."""

    def build(self, context: BuildContext) -> "VitEncoder":
        """Builds the encoder for images of `context.image_size`, without pretrained weights."""
        return VitEncoder(self, context.image_size)

    def load_pretrained_weights(self, image_size: int) -> dict[str, Tensor]:
        """Returns the published state dict, with its position table resized to `image_size`.

        Raises:
            SlotsegError: If the weights cannot be downloaded or read.
        """
        require_plain_vit(self.name, "encoder")
        vit = load_pretrained(
            self.name, self.weights, "encoder", img_size=image_size, num_classes=0
        )
        return vit.state_dict()


class VitEncoder(nn.Module):
    """Gives the ViT's final patch tokens.

    Args:
        config: The settings.
        image_size: The height and width of the input.
    """

    def __init__(self, config: VitEncoderConfig, image_size: int) -> None:
        super().__init__()
        require_plain_vit(config.name, "encoder")
        vit = create_timm_model(config.name, img_size=image_size, num_classes=0)
        self.vit = vit
        self.normalize = Normalize(vit.pretrained_cfg)
        self.channels: int = vit.embed_dim
        self.grid_size: int = vit.patch_embed.grid_size[0]

    def forward(self, batch: Batch) -> FeatureGrid:
        """Returns features of shape (batch, grid_size, grid_size, channels) for `batch.images`."""
        pixels = self.normalize(batch.images)
        for block in self.vit.blocks:
            # On a CPU, fused attention computes in fp32, whereas plain products stay in bf16.
            block.attn.fused_attn = pixels.is_cuda or not torch.is_autocast_enabled("cpu")
        tokens = self.vit.forward_features(pixels)[:, self.vit.num_prefix_tokens :]
        features = tokens.unflatten(1, (self.grid_size, self.grid_size))
        return FeatureGrid(features, compute_grid_positions(features))
