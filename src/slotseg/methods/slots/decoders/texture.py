"""A second embedding for each slot, which holds the high-frequency detail under its canvas.

A decoder that could reconstruct anything would need no masks. So no gradient flows from this
embedding to the masks or the slots.
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.hardware import disable_autocast
from slotseg.core.types import Batch, Masks, SlotPose, Slots
from slotseg.layers.blocks import normalize_pixels
from slotseg.layers.canvas import crop_canvases, paste_canvases
from slotseg.methods.slots.decoders.base import DecoderOutput, PixelDecoder, PixelLoss

_CANVAS_SIZE = 20


class TextureConfig(Config):
    """The constants of the texture embedding."""

    blur: PositiveInt = 7
    """The size in pixels of the box blur that is subtracted from the image."""
    zoom: float = 0.85
    """Shrinks the canvas, since an object fills only the middle of its pose."""
    gain: float = 4
    """Scales the detail to a variance of about 1."""


class TexturedDecoder(PixelDecoder):
    """Adds a linear autoencoder of image detail to a canvas decoder.

    Args:
        base: The decoder that gives the masks and the coarse image.
        width: The width of the texture embedding, which is appended to each slot.
        loss: The reconstruction loss.
        config: The constants.
    """

    def __init__(
        self, base: PixelDecoder, width: int, loss: PixelLoss, config: TextureConfig
    ) -> None:
        super().__init__(loss)
        self._config = config
        self.extra_slot_width = width
        self.base = base
        self.to_embedding = nn.Linear(3 * _CANVAS_SIZE**2, width)
        self.from_embedding = nn.Linear(width, 3 * _CANVAS_SIZE**2)
        self.from_embedding.weight.data *= 0.1

    def augment_slots(self, slots: Slots, batch: Batch) -> Slots:
        """Appends the texture embedding of `batch.images` to each slot's vector."""
        pixels = normalize_pixels(batch.images).contiguous()
        detail = self._config.gain * (pixels - _apply_box_blur(pixels, self._config.blur))
        canvases = crop_canvases(detail, self._get_canvas_pose(slots), _CANVAS_SIZE)
        embeddings = self.to_embedding(canvases.flatten(2)).float()
        return slots._replace(vectors=torch.cat([slots.vectors, embeddings], 2))

    def forward(self, slots: Slots, batch: Batch) -> DecoderOutput:
        """Returns the base decoder's output, with a further loss for the detail."""
        masks, losses, coarse = self.base(self._remove_texture(slots), batch)
        detailed = coarse.detach() + self._render_detail(slots, masks.detach())
        texture_loss = self._compute_loss(detailed, batch)
        return DecoderOutput(masks, losses | {"texture": texture_loss}, coarse)

    def render_slots(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Returns pixels (batch, 3, size, size) and masks (batch, slots, size, size)."""
        coarse, masks = self.base.render_slots(self._remove_texture(slots))
        return coarse + self._render_detail(slots, masks), masks

    def _remove_texture(self, slots: Slots) -> Slots:
        return slots._replace(vectors=slots.vectors[..., : -self.extra_slot_width])

    def _render_detail(self, slots: Slots, masks: Masks) -> Tensor:
        canvases = (
            self.from_embedding(slots.vectors[..., -self.extra_slot_width :]) / self._config.gain
        )
        canvases = canvases.unflatten(2, (3, _CANVAS_SIZE, _CANVAS_SIZE))
        layers = paste_canvases(canvases, self._get_canvas_pose(slots), masks.shape[-1])
        return (layers * masks[:, :, None].to(layers.dtype)).sum(1)

    def _get_canvas_pose(self, slots: Slots) -> SlotPose:
        assert slots.pose is not None
        centers, scales = slots.pose
        return SlotPose(centers.detach(), self._config.zoom * scales.detach())


def _apply_box_blur(pixels: Tensor, size: int) -> Tensor:
    """Averages over the part of a `size` by `size` window that lies inside the square image."""
    indices = torch.arange(pixels.shape[-1], device=pixels.device)
    is_in_window = (indices[:, None] - indices).abs() <= size // 2
    # Two matrix products are many times faster on a CPU than pooling at stride 1.
    weights = F.normalize(is_in_window.float(), p=1, dim=1)
    with disable_autocast(pixels):
        return weights @ pixels @ weights.T
