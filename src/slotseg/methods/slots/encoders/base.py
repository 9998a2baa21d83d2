"""The base of an encoder's config."""

from torch import nn

from slotseg.core.config import Config
from slotseg.methods.slots.context import BuildContext


class EncoderConfig(Config):
    """The base of a slot model's encoder, which turns a batch into a feature grid."""

    kind: str
    """Selects the encoder."""

    def build(self, context: BuildContext) -> nn.Module:
        """Builds the encoder for square images of `context.image_size`.

        The module has the attributes `channels` and `grid_size`, and `forward(batch: Batch)`
        returns a `FeatureGrid` of shape (batch, grid_size, grid_size, channels).
        """
        raise NotImplementedError
