"""Decodes each slot independently to colour and opacity, and alpha-blends the layers."""

from itertools import pairwise
from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from slotseg.core.types import Masks, SlotPose, Slots, compute_cell_centers
from slotseg.layers.canvas import paste_canvases
from slotseg.layers.positions import build_position_embedding
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.decoders.base import DecoderConfig, PixelDecoder, PixelLoss
from slotseg.methods.slots.decoders.blocks import BlockType, ModulatedBlock, ResidualBlock
from slotseg.methods.slots.decoders.texture import TextureConfig, TexturedDecoder

_LAYER_CHANNELS = 4
_SUBPIXEL_COUNT = 4


class MixtureDecoderConfig(DecoderConfig):
    """A slot-modulated convolutional generator. The defaults are the authors' sizes."""

    kind: Literal["mixture"] = "mixture"
    """Selects this decoder."""
    loss: PixelLoss = "l1"
    """The reconstruction loss: mean absolute error, or root-mean-square error."""
    widths: tuple[PositiveInt, ...] = Field((256, 256, 128, 64, 32), min_length=2)
    """The channels of the initial grid, then of each block. Each block doubles the size."""
    block: BlockType = "residual"
    """The authors' residual blocks, or one modulated convolution a block."""
    expansion: float = Field(2.0, gt=0)
    """The ratio of a residual block's hidden channels to its input channels."""
    initial_grid: Literal["learned", "broadcast"] = "learned"
    """A learned constant, or the slot plus a position embedding. A canvas ignores it."""
    linear_positions: bool = False
    """Embeds a broadcast grid's positions with a linear map, instead of a Fourier encoding."""
    canvas: PositiveInt | None = None
    """If set, each slot is decoded on a canvas at its pose, from an initial grid of this size."""
    texture: PositiveInt | None = None
    """If set, the width of a second embedding for each slot, which adds detail to its canvas."""
    texture_settings: TextureConfig = TextureConfig()
    """The constants of the texture embedding."""
    opacity_gain: float = 3.0
    """Multiplies a canvas's opacity logits."""

    @model_validator(mode="after")
    def _validate_texture(self) -> Self:
        if self.texture and not self.canvas:
            raise ValueError("texture needs a canvas")
        return self

    @property
    def stride(self) -> int:
        """The ratio of the output's size to the initial grid's."""
        return 2 ** (len(self.widths) - 1)

    def build(self, context: BuildContext) -> PixelDecoder:
        """Builds the decoder for `context.slot_width` and `context.image_size`."""
        if not self.canvas:
            return MixtureDecoder(self, context.slot_width, context.image_size)
        decoder = CanvasDecoder(self, context.slot_width, context.image_size, self.canvas)
        if not self.texture:
            return decoder
        return TexturedDecoder(decoder, self.texture, self.loss, self.texture_settings)


class _LayerDecoder(PixelDecoder):
    """Upsamples each slot's initial grid to a layer of opacity and colour."""

    def __init__(self, config: MixtureDecoderConfig, slot_width: int) -> None:
        super().__init__(config.loss)
        self.norm = nn.LayerNorm(slot_width)
        self.blocks = nn.ModuleList()
        for index, (input_width, output_width) in enumerate(pairwise(config.widths)):
            arguments = input_width, output_width, index > 0, slot_width
            if config.block == "plain":
                self.blocks.append(ModulatedBlock(*arguments))
            else:
                hidden_width = max(1, round(config.expansion * input_width))
                self.blocks.append(ResidualBlock(*arguments, hidden_width))
        # The last doubling is a pixel shuffle.
        output_channels = _LAYER_CHANNELS * _SUBPIXEL_COUNT
        self.to_layers = nn.Conv2d(config.widths[-1], output_channels, 3, padding=1)

    def _decode_layers(self, initial: Tensor, grid_size: int, vectors: Tensor) -> Tensor:
        """Returns (batch, slots, 16, size / 2, size / 2), before the pixel shuffle."""
        batch_size, slot_count, _ = vectors.shape
        hidden = initial.reshape(batch_size * slot_count, grid_size, grid_size, -1)
        hidden = hidden.permute(0, 3, 1, 2)
        for block in self.blocks:
            hidden = block(hidden, vectors.flatten(0, 1))
        return self.to_layers(hidden).contiguous().unflatten(0, (batch_size, slot_count))


class MixtureDecoder(_LayerDecoder):
    """Decodes each slot over the whole image.

    Args:
        config: The settings.
        slot_width: The width of a slot.
        image_size: The height and width of the output.
    """

    def __init__(self, config: MixtureDecoderConfig, slot_width: int, image_size: int) -> None:
        super().__init__(config, slot_width)
        self._grid_size = image_size // config.stride
        self._is_broadcast = config.initial_grid == "broadcast"
        width = config.widths[0]
        if self._is_broadcast:
            self.from_slot = nn.Linear(slot_width, width)
            self.from_position = build_position_embedding(width, config.linear_positions)
        else:
            self.initial_grid = nn.Parameter(torch.randn(self._grid_size**2, width))

    def render_slots(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Returns pixels (batch, 3, size, size) and masks (batch, slots, size, size)."""
        vectors = self.norm(slots.vectors)
        initial = self._build_initial_grid(vectors, slots.pose)
        layers = self._decode_layers(initial, self._grid_size, vectors)
        masks = layers[:, :, :_SUBPIXEL_COUNT].float().softmax(1)
        colors = layers[:, :, _SUBPIXEL_COUNT:].unflatten(2, (3, _SUBPIXEL_COUNT))
        pixels = (colors * masks[:, :, None]).sum(1)
        return F.pixel_shuffle(pixels.flatten(1, 2), 2), F.pixel_shuffle(masks.flatten(1, 2), 2)

    def _build_initial_grid(self, vectors: Tensor, pose: SlotPose | None) -> Tensor:
        if not self._is_broadcast:
            return self.initial_grid.expand(*vectors.shape[:2], -1, -1)
        centers = compute_cell_centers(self._grid_size, self._grid_size, vectors.device)
        centers = centers.view(1, -1, 2)
        positions = centers[:, None] if pose is None else pose.compute_relative_positions(centers)
        return self.from_slot(vectors)[:, :, None] + self.from_position(positions)


class CanvasDecoder(_LayerDecoder):
    """Decodes each slot on a canvas, and pastes the canvas at the slot's pose.

    Args:
        config: The settings.
        slot_width: The width of a slot.
        image_size: The height and width of the output.
        grid_size: The height and width of the initial grid.
    """

    def __init__(
        self, config: MixtureDecoderConfig, slot_width: int, image_size: int, grid_size: int
    ) -> None:
        super().__init__(config, slot_width)
        self._grid_size = grid_size
        self._image_size = image_size
        self._opacity_gain = config.opacity_gain
        self.from_slot = nn.Linear(slot_width, config.widths[0] * grid_size**2)

    def render_slots(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Returns pixels (batch, 3, size, size) and masks (batch, slots, size, size)."""
        assert slots.pose is not None
        vectors = self.norm(slots.vectors)
        subpixels = self._decode_layers(self.from_slot(vectors), self._grid_size, vectors)
        layers = paste_canvases(F.pixel_shuffle(subpixels, 2), slots.pose, self._image_size)
        opacity, colors = layers.split([1, 3], 2)
        # With zero opacity, a slot's mask is the Gaussian of its pose.
        axis_positions = slots.pose.compute_axis_positions(self._image_size)
        x_density, y_density = SlotPose.compute_log_density(axis_positions)
        log_density = x_density[:, :, None] + y_density[..., None]
        masks = (self._opacity_gain * opacity[:, :, 0] + log_density).softmax(1)
        return (colors * masks[:, :, None].to(colors.dtype)).sum(1), masks
