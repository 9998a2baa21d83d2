"""The frozen teacher as the encoder, with a small learned correction."""

from typing import Literal

from pydantic import Field
from torch import nn

from slotseg.core.types import Batch, FeatureGrid
from slotseg.layers.blocks import FeatureCorrection
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.encoders.base import EncoderConfig
from slotseg.methods.slots.projection import PcaProjection


class AdapterConfig(EncoderConfig):
    """A residual MLP on the teacher's projected features. It takes images of any shape."""

    kind: Literal["adapter"] = "adapter"
    """Selects this encoder."""
    hidden: int = Field(512, ge=1)
    """The width of the MLP's hidden layer."""

    def build(self, context: BuildContext) -> "Adapter":
        """Builds the encoder for the features of `context.projection`."""
        assert context.projection is not None
        return Adapter(self, context.projection)


class Adapter(nn.Module):
    """Corrects the teacher's features.

    Args:
        config: The settings.
        projection: Gives the widths of the teacher's features.
    """

    def __init__(self, config: AdapterConfig, projection: PcaProjection) -> None:
        super().__init__()
        self.channels = projection.channels
        self.grid_size = 0
        self.correction = FeatureCorrection(
            projection.channels, projection.appearance_channels, config.hidden
        )

    def forward(self, batch: Batch) -> FeatureGrid:
        """Returns unit features of shape (batch, height, width, channels) for `batch.teacher`."""
        assert batch.teacher is not None
        features, appearance, positions = batch.teacher
        return FeatureGrid(self.correction(features, appearance), positions, batch.previous_masks)
