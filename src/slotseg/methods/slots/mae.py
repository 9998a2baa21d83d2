"""A masked autoencoder, whose encoder is the teacher on data that DINO does not fit."""

from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.types import Images
from slotseg.layers.blocks import build_transformer, normalize_pixels

_ENCODER_HEAD_WIDTH = 64
_DECODER_HEAD_WIDTH = 32


class MaeConfig(Config):
    """A masked autoencoder. The defaults are ViT-S/8."""

    patch_size: PositiveInt = 8
    """The height and width of a patch, in pixels."""
    width: int = Field(384, gt=0, multiple_of=_ENCODER_HEAD_WIDTH)
    """The width of the encoder."""
    layers: int = Field(12, ge=2)
    """The number of encoder blocks."""
    decoder_width: int = Field(256, gt=0, multiple_of=_DECODER_HEAD_WIDTH)
    """The width of the decoder."""
    decoder_layers: PositiveInt = 4
    """The number of decoder blocks."""
    masking: float = Field(0.75, gt=0, lt=1)
    """The fraction of the patches that the encoder does not see."""


class Mae(nn.Module):
    """Reconstructs masked patches from the visible ones.

    Args:
        config: The sizes.
        image_size: The height and width of the input.
    """

    def __init__(self, config: MaeConfig, image_size: int) -> None:
        from timm.layers import build_sincos2d_pos_embed
        from timm.models.vision_transformer import VisionTransformer

        super().__init__()
        self._config = config
        grid_shape = [image_size // config.patch_size] * 2
        width = config.decoder_width
        vit: Any = VisionTransformer(
            image_size,
            config.patch_size,
            num_classes=0,
            global_pool="",
            embed_dim=config.width,
            depth=config.layers,
            num_heads=config.width // _ENCODER_HEAD_WIDTH,
            class_token=False,
            dynamic_img_size=True,
        )
        vit.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
        vit.pos_embed.data = build_sincos2d_pos_embed(grid_shape, config.width)[None]
        self.vit = vit
        self.to_decoder = nn.Linear(config.width, width)
        self.mask_token = nn.Parameter(torch.zeros(width))
        self.decoder_positions = nn.Parameter(build_sincos2d_pos_embed(grid_shape, width))
        self.decoder = build_transformer(width, config.decoder_layers, width // _DECODER_HEAD_WIDTH)
        self.to_pixels = nn.Linear(width, 3 * config.patch_size**2)

    def forward(self, images: Images) -> Tensor:
        """Returns the mean squared error on the masked patches of images (batch, 3, size, size)."""
        pixels = normalize_pixels(images)
        tokens = self.vit.patch_embed(pixels).flatten(1, 2) + self.vit.pos_embed
        batch_size, patch_count, _ = tokens.shape
        order = torch.rand(batch_size, patch_count, device=tokens.device).argsort(1)
        visible_count = round(patch_count * (1 - self._config.masking))
        visible_count = min(max(1, visible_count), patch_count - 1)
        image_indices = torch.arange(batch_size, device=tokens.device)[:, None]
        visible = self.vit.blocks(tokens[image_indices, order[:, :visible_count]])
        masked = self.mask_token.expand(batch_size, patch_count - visible_count, -1)
        inputs = torch.cat([self.to_decoder(self.vit.norm(visible)), masked], 1)
        decoded = self.decoder(inputs + F.embedding(order, self.decoder_positions))
        prediction = self.to_pixels(decoded[:, visible_count:])
        patches = F.pixel_unshuffle(pixels, self._config.patch_size).flatten(2).mT
        return F.mse_loss(prediction.float(), patches[image_indices, order[:, visible_count:]])
