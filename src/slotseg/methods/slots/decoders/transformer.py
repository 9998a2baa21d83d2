"""A convolutional generator that reads the slots through cross-attention."""

from itertools import pairwise
from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from slotseg.core.types import Masks, Slots, compute_cell_centers
from slotseg.layers.blocks import build_mlp, build_upsampling_block
from slotseg.layers.positions import POSITION_ENCODING_WIDTH, encode_positions
from slotseg.methods.slots.context import BuildContext
from slotseg.methods.slots.decoders.base import DecoderConfig, PixelDecoder, PixelLoss
from slotseg.methods.slots.decoders.blocks import BlockType, ResidualBlock


class TransformerDecoderConfig(DecoderConfig):
    """A non-autoregressive generator with cross-attention. The defaults are the authors' sizes."""

    kind: Literal["transformer"] = "transformer"
    """Selects this decoder."""
    loss: PixelLoss = "l1"
    """The reconstruction loss: mean absolute error, or root-mean-square error."""
    widths: tuple[PositiveInt, ...] = (512, 256, 128, 64, 32, 16)
    """The channels at each resolution, from the initial grid to the image."""
    heads: tuple[PositiveInt, ...] = Field((8, 4, 2, 1), min_length=1)
    """The attention heads at the first resolutions. The last attention gives the masks."""
    block: BlockType = "residual"
    """The authors' residual blocks, which attention scales and shifts; or one convolution a block,
    to which attention is added."""

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        levels = zip(self.widths, self.heads, strict=False)
        if len(self.heads) > len(self.widths) or any(width % heads for width, heads in levels):
            raise ValueError("each entry of heads must divide the same entry of widths")
        return self

    @property
    def stride(self) -> int:
        """The ratio of the output's size to the initial grid's."""
        return 2 ** (len(self.widths) - 1)

    def build(self, context: BuildContext) -> "TransformerDecoder":
        """Builds the decoder for `context.slot_width` and `context.image_size`."""
        return TransformerDecoder(self, context.slot_width, context.image_size)


class _CrossAttention(nn.Module):
    """Each pixel attends to the slots. A subclass says how the result updates the pixel."""

    def __init__(self, slot_width: int, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.from_position = nn.Linear(POSITION_ENCODING_WIDTH, width)
        self.attention = nn.MultiheadAttention(
            width, heads, kdim=slot_width, vdim=slot_width, batch_first=True
        )

    def forward(self, maps: Tensor, slots: Slots) -> tuple[Tensor, Masks]:
        height, width = maps.shape[2:]
        positions = compute_cell_centers(height, width, maps.device).view(1, -1, 2)
        tokens = maps.flatten(2).mT
        queries = self.norm(tokens) + self.from_position(encode_positions(positions))
        bias = None
        if slots.pose is not None:
            # A slot with a pose encodes no position, so the distance to its pose biases the logits.
            distances = slots.pose.compute_relative_positions(positions).square().sum(-1).mT
            bias = -distances.repeat_interleave(self.attention.num_heads, 0)
        attended, weights = self.attention(queries, slots.vectors, slots.vectors, attn_mask=bias)
        tokens = self._update_tokens(tokens, attended)
        shape = height, width
        return tokens.mT.unflatten(2, shape), weights.float().mT.unflatten(2, shape)

    def _update_tokens(self, tokens: Tensor, attended: Tensor) -> Tensor:
        raise NotImplementedError


class _AdditiveAttention(_CrossAttention):
    def __init__(self, slot_width: int, width: int, heads: int) -> None:
        super().__init__(slot_width, width, heads)
        self.mlp = nn.Sequential(nn.LayerNorm(width), build_mlp(width, 2 * width, width))

    def _update_tokens(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + attended
        return tokens + self.mlp(tokens)


class _ModulatingAttention(_CrossAttention):
    def __init__(self, slot_width: int, width: int, heads: int) -> None:
        super().__init__(slot_width, width, heads)
        self.modulation = nn.Linear(width, 2 * width)

    def _update_tokens(self, tokens: Tensor, attended: Tensor) -> Tensor:
        gain, shift = self.modulation(attended).chunk(2, -1)
        return F.layer_norm(tokens, tokens.shape[-1:]) * (1 + gain) + shift


class TransformerDecoder(PixelDecoder):
    """Upsamples a learned grid, with cross-attention to the slots at the first resolutions.

    Args:
        config: The settings.
        slot_width: The width of a slot.
        image_size: The height and width of the output.
    """

    def __init__(self, config: TransformerDecoderConfig, slot_width: int, image_size: int) -> None:
        super().__init__(config.loss)
        grid_size = image_size // config.stride
        widths = config.widths
        self.norm = nn.LayerNorm(slot_width)
        self.initial_grid = nn.Parameter(0.02 * torch.randn(1, widths[0], grid_size, grid_size))
        self.blocks = _build_blocks(config)
        attention_class = _AdditiveAttention if config.block == "plain" else _ModulatingAttention
        self.attentions = nn.ModuleList(
            attention_class(slot_width, width, heads)
            for width, heads in zip(widths, config.heads, strict=False)
        )
        self.to_pixels = nn.Conv2d(widths[-1], 3, 3, padding=1)

    def render_slots(self, slots: Slots) -> tuple[Tensor, Masks]:
        """Returns pixels (batch, 3, size, size), and the last attention as the masks."""
        slots = slots._replace(vectors=self.norm(slots.vectors))
        hidden = self.initial_grid.expand(len(slots.vectors), -1, -1, -1)
        for level, block in enumerate(self.blocks):
            hidden = block(hidden)
            if level < len(self.attentions):
                hidden, masks = self.attentions[level](hidden, slots)
        return self.to_pixels(hidden), masks


def _build_blocks(config: TransformerDecoderConfig) -> nn.ModuleList:
    """Returns one block for each resolution. All but the first upsample."""
    if config.block == "plain":
        upsampling = (build_upsampling_block(*widths) for widths in pairwise(config.widths))
        return nn.ModuleList([nn.Identity(), *upsampling])
    width = config.widths[0]
    blocks = nn.ModuleList([ResidualBlock(width, width, False, slot_width=0, hidden_width=width)])
    for input_width, output_width in pairwise(config.widths):
        blocks.append(
            ResidualBlock(
                input_width, output_width, True, slot_width=0, hidden_width=2 * input_width
            )
        )
    return blocks
