"""The paper's segmentation branch, whose masks take the pair loss."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import nn

from slotseg.core.config import Config
from slotseg.core.types import FeatureGrid, Masks, Slots
from slotseg.layers.blocks import build_upsampling_block
from slotseg.layers.positions import FourierPositionEmbedding

_LOG_EPSILON = 1e-6


class BranchConfig(Config):
    """The segmentation branch. The defaults are the authors'."""

    width: PositiveInt = 64
    """The width of the pixel and slot embeddings."""
    features: Literal["grouping", "encoder"] = "grouping"
    """Reads the features after the grouping's position MLP, or the encoder's output."""
    logits: Literal["scaled", "unscaled", "cosine"] = "scaled"
    """Inner products divided by the square root of `width`, undivided, or cosines."""
    temperature: float = Field(0.1, gt=0)
    """Divides cosine logits."""
    from_attention: bool = False
    """Adds the logits to the log of the slots' attention, which the prior then trains too."""
    correction_scale: float = 0.1
    """Multiplies the logits that are added to the attention."""
    weight: float = Field(1.0, ge=0)
    """The weight of the L1 term that pulls the decoder's masks towards the branch's."""
    weight_until: float | None = Field(None, gt=0, le=1)
    """If set, the L1 term ends after this fraction of the steps."""


class Branch(nn.Module):
    """Upsamples features to half of the image size, and compares them with the slots.

    Args:
        config: The settings.
        channels: The number of channels of the features.
        slot_width: The width of a slot.
        grid_size: The height and width of the features.
        image_size: The height and width of the image.
    """

    def __init__(
        self, config: BranchConfig, channels: int, slot_width: int, grid_size: int, image_size: int
    ) -> None:
        super().__init__()
        self._config = config
        width = config.width
        self.from_features = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, width))
        self.from_position = None
        if config.features == "encoder":
            self.from_position = FourierPositionEmbedding(width)
        block_count = max(0, (image_size // 2 // grid_size).bit_length() - 1)
        blocks = [build_upsampling_block(width, width) for _ in range(block_count)]
        self.upsample = nn.Sequential(*blocks, nn.Conv2d(width, width, 1))
        self.from_slot = nn.Sequential(nn.LayerNorm(slot_width), nn.Linear(slot_width, width))

    def forward(self, grid: FeatureGrid, slots: Slots) -> Masks:
        """Returns soft masks of shape (batch, slots, image_size / 2, image_size / 2)."""
        config = self._config
        features = self.from_features(grid.features)
        if self.from_position is not None:
            features = features + self.from_position(grid.positions)
        pixel_embeddings = self.upsample(features.permute(0, 3, 1, 2))
        slot_embeddings = self.from_slot(slots.vectors)
        if config.logits == "cosine":
            pixel_embeddings = F.normalize(pixel_embeddings, dim=1)
            slot_embeddings = F.normalize(slot_embeddings, dim=2) / config.temperature
        elif config.logits == "scaled":
            slot_embeddings = slot_embeddings * config.width**-0.5
        logits = torch.einsum("bkc,bchw->bkhw", slot_embeddings, pixel_embeddings).float()
        if config.from_attention:
            log_attention = (slots.attention + _LOG_EPSILON).log()
            log_attention = F.interpolate(log_attention, logits.shape[2:], mode="bilinear")
            logits = log_attention + config.correction_scale * logits
        return logits.softmax(1)
