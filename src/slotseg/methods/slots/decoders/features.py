"""DINOSAUR's decoder, which reconstructs the teacher's features from broadcast slots."""

from typing import Literal

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from slotseg.core.types import Batch, Masks, Slots
from slotseg.layers.blocks import build_mlp
from slotseg.layers.positions import POSITION_ENCODING_WIDTH, encode_positions
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.decoders.base import Decoder, DecoderConfig, DecoderOutput


class FeatureDecoderConfig(DecoderConfig):
    """An MLP that gives a feature and a mask logit for each slot and patch."""

    kind: Literal["features"] = "features"
    """Selects this decoder."""
    hidden: int = Field(128, ge=1)
    """The width of the hidden layers."""
    layers: int = Field(2, ge=1)
    """The number of hidden layers."""

    @property
    def generates_images(self) -> bool:
        """False."""
        return False

    def build(self, context: BuildContext) -> "FeatureDecoder":
        """Builds the decoder for the features of `context.projection`."""
        assert context.projection is not None
        return FeatureDecoder(self, context.slot_width, context.projection.channels)


class FeatureDecoder(Decoder):
    """A spatial broadcast decoder on the teacher's grid.

    Args:
        config: The settings.
        slot_width: The width of a slot.
        channels: The width of the teacher's features.
    """

    def __init__(self, config: FeatureDecoderConfig, slot_width: int, channels: int) -> None:
        super().__init__()
        self.from_slot = nn.Linear(slot_width, config.hidden)
        self.from_position = nn.Linear(POSITION_ENCODING_WIDTH, config.hidden, bias=False)
        hidden_widths = [config.hidden] * config.layers
        self.network = nn.Sequential(nn.GELU(), build_mlp(*hidden_widths), nn.GELU())
        self.logit = nn.Linear(config.hidden, 1, bias=False)
        self.feature = nn.Linear(config.hidden, channels)

    def forward(self, slots: Slots, batch: Batch) -> DecoderOutput:
        """Returns masks on the grid of `batch.teacher`, and the mean squared feature error."""
        assert batch.teacher is not None
        target, _, positions = batch.teacher
        features, masks = self.reconstruct_features(slots.vectors, positions)
        loss = F.mse_loss(features, target.float() * target.shape[-1] ** 0.5)
        return DecoderOutput(masks, {"features": loss})

    def reconstruct_features(self, vectors: Tensor, positions: Tensor) -> tuple[Tensor, Masks]:
        """Decodes slots (batch, slots, width) at positions (batch, height, width, 2).

        Returns:
            Features (batch, height, width, channels), and masks (batch, slots, height, width).
        """
        position_embedding = self.from_position(encode_positions(positions))[:, None]
        hidden = self.network(self.from_slot(vectors)[:, :, None, None] + position_embedding)
        masks = self.logit(hidden)[..., 0].float().softmax(1)
        # Mixing before the last linear layer gives the same result at the cost of one slot.
        return self.feature((masks[..., None].to(hidden) * hidden).sum(1)).float(), masks
