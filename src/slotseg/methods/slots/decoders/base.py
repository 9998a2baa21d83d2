"""The interfaces of decoders and of their configs."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.types import Batch, Masks, Slots
from slotseg.layers.blocks import normalize_pixels
from slotseg.methods.slots.context import BuildContext

PixelLoss = Literal["l1", "rms"]


class DecoderOutput(NamedTuple):
    """The result of a decoder's training pass."""

    masks: Masks
    """Soft masks of shape (batch, slots, height, width), which sum to 1 over the slots."""
    losses: dict[str, Tensor]
    """Scalar reconstruction losses, by name."""
    pixels: Tensor | None = None
    """The reconstruction in [-1, 1], of shape (batch, 3, size, size), if the pass makes one."""


class Decoder(nn.Module, ABC):
    """Reconstructs a target from slots."""

    extra_slot_width = 0
    """The number of channels that `augment_slots` appends."""

    @abstractmethod
    def forward(self, slots: Slots, batch: Batch) -> DecoderOutput:
        """Decodes `slots`, and compares the result with `batch`."""

    def augment_slots(self, slots: Slots, batch: Batch) -> Slots:
        """Returns `slots` with any further channels that this decoder encodes from `batch`."""
        return slots


class ImageDecoder(Decoder):
    """A decoder that can generate an image from any set of slots."""

    @abstractmethod
    def render_slots(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Returns images and soft masks.

        Args:
            slots: Slots whose `vectors` have shape (batch, slots, width).

        Returns:
            Pixels in [-1, 1] of shape (batch, 3, size, size), and masks of shape
            (batch, slots, height, width).
        """


class PixelDecoder(ImageDecoder):
    """A decoder that renders in one pass. A subclass implements `render_slots`.

    Args:
        loss: The reconstruction loss: mean absolute error, or root-mean-square error.
    """

    def __init__(self, loss: PixelLoss = "l1") -> None:
        super().__init__()
        self._loss = loss

    def forward(self, slots: Slots, batch: Batch) -> DecoderOutput:
        """Renders `slots`, and compares the result with `batch.images`."""
        pixels, masks = self.render_slots(slots)
        return DecoderOutput(masks, {"pixels": self._compute_loss(pixels, batch)}, pixels)

    def _compute_loss(self, pixels: Tensor, batch: Batch) -> Tensor:
        error = pixels.float() - normalize_pixels(batch.images)
        if self._loss == "l1":
            return error.abs().mean()
        return error.square().mean().sqrt()


class DecoderConfig(Config):
    """The base of a slot model's decoder."""

    kind: str
    """Selects the decoder."""

    @property
    def stride(self) -> int:
        """The number that must divide the image size."""
        return 1

    @property
    def generates_images(self) -> bool:
        """Whether `build` returns an `ImageDecoder`."""
        return True

    def build(self, context: BuildContext) -> Decoder | None:
        """Builds the decoder for `context.slot_width` and `context.image_size`."""
        raise NotImplementedError


class NoDecoderConfig(DecoderConfig):
    """No decoder: the prior alone trains the model."""

    kind: Literal["none"] = "none"
    """Selects no decoder."""

    @property
    def generates_images(self) -> bool:
        """False."""
        return False

    def build(self, context: BuildContext) -> None:
        """Builds nothing."""
        return
