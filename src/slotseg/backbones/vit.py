"""The frozen vision transformer whose patch features the other models build on."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field
from torch import Tensor, nn

from slotseg.backbones import dinov2
from slotseg.backbones.cpu_layers import ChunkedAttention, Int8Linear, PackedLinear, PatchProjection
from slotseg.backbones.pretrained import (
    TIMM_NAME_PATTERN,
    Backbone,
    create_timm_model,
    load_dinov2,
    load_pretrained,
    require_timm_model,
)
from slotseg.core.config import Config, WeightsPath
from slotseg.core.errors import SlotsegError
from slotseg.core.hardware import Hardware, Precision, pin_for_device
from slotseg.core.randomness import SkipInitialization
from slotseg.core.types import Images

_CONFIG_KEY = "teacher"
# Smaller layers of a head gain nothing from quantisation.
_MIN_QUANTIZED_WEIGHT_COUNT = 2**16
_MIN_GRID_SIZE = 4


class VitConfig(Config):
    """A frozen vision transformer."""

    kind: Literal["pretrained", "mae"] = "pretrained"
    """With mae, a masked autoencoder is trained as a stage, and `name` is not used."""
    name: str = Field(dinov2.NAME, pattern=TIMM_NAME_PATTERN)
    """The full timm name of a plain ViT."""
    weights: WeightsPath | None = None
    """A local safetensors file to use instead of the download."""
    patches: int = Field(1024, ge=16, le=4096)
    """Images are scaled to about this many patches, keeping their aspect ratio."""
    layers: tuple[Literal["tokens", "keys"], ...] = Field(("tokens", "keys"), min_length=1)
    """The final tokens, the last block's attention keys, or both."""
    precision: Precision | Literal["auto"] = "auto"
    """The precision of the frozen weights; auto selects the fastest that the device has."""

    def load_vit(self) -> Any:
        """Returns the published network, with the attributes of timm's VisionTransformer.

        Raises:
            SlotsegError: `name` is not a plain ViT, or its weights cannot be loaded.
        """
        if self.name == dinov2.NAME:
            return load_dinov2(self.weights, _CONFIG_KEY)
        require_plain_vit(self.name, _CONFIG_KEY)
        return load_pretrained(self.name, self.weights, _CONFIG_KEY, dynamic_img_size=True)

    def build(self, hardware: Hardware) -> "VitBackbone":
        """Returns the published network as a frozen backbone on `hardware`."""
        return VitBackbone(self.load_vit(), self, hardware)


@cache
def require_plain_vit(name: str, config_key: str) -> None:
    """Checks the architecture of a timm model, before any download.

    Args:
        name: The model's full name in timm.
        config_key: The dotted key of the config that has this `name` field, for the message.

    Raises:
        SlotsegError: The model is unknown, or is not a plain vision transformer.
    """
    from timm.layers import Attention, PatchEmbed
    from timm.models.vision_transformer import VisionTransformer

    require_timm_model(name)
    with SkipInitialization(), torch.device("meta"):
        model = create_timm_model(name)
    if not (
        isinstance(model, VisionTransformer)
        and isinstance(model.patch_embed, PatchEmbed)
        and all(type(getattr(block, "attn", None)) is Attention for block in model.blocks)
    ):
        raise SlotsegError(
            f"{name} is not a plain ViT. Set {config_key}.name to a DINO or DINOv2 model."
        )


class VitBackbone(Backbone):
    """A frozen ViT in the fastest layers for its device.

    Args:
        vit: The network, which is frozen and converted in place.
        config: Selects the layers, the input size and the precision.
        hardware: The device, and the precision if `config.precision` is auto.

    Attributes:
        identity: Changes with everything that the features depend on, for cache keys.
        patch_size: The side of a patch in pixels.
        layers: The number of feature layers that `forward` returns.
        width: The number of channels of each.

    Raises:
        SlotsegError: int8 is requested on a GPU.
    """

    def __init__(self, vit: Any, config: VitConfig, hardware: Hardware) -> None:
        super().__init__(vit, vit.pretrained_cfg, _CONFIG_KEY)
        self.config = config
        self.device = hardware.device
        self.precision = hardware.precision if config.precision == "auto" else config.precision
        if self.precision == "int8" and self.device.type != "cpu":
            raise SlotsegError("int8 is for CPUs. Set teacher.precision=auto.")
        self.identity = "-".join([self.digest, *config.layers, self.precision, self.device.type])
        self.patch_size: int = vit.patch_embed.patch_size[0]
        self.layers = len(config.layers) + 1
        self.width = int(vit.embed_dim)
        self.dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        self.normalise.to(self.device)
        self._vit = vit.eval().requires_grad_(False).to(self.device, self.dtype)
        self._position_embeddings: dict[tuple[int, int], Tensor] = {}
        self._optimize_blocks(vit.blocks)
        if self.precision == "int8":
            vit.patch_embed.proj = PatchProjection(vit.patch_embed.proj)

    def optimize_head(self, head: nn.Module, blocks: nn.Module) -> None:
        """Freezes `head` for inference, and converts it and its transformer `blocks` in place."""
        head.eval().requires_grad_(False).to(self.dtype)
        self._optimize_blocks(blocks)
        if self.precision == "int8":
            _replace_linear_layers(head, Int8Linear, _MIN_QUANTIZED_WEIGHT_COUNT)
        if self.precision == "bf16" and self.device.type == "cpu":
            _replace_linear_layers(nn.ModuleList([self, head]), PackedLinear)

    def compute_input_size(self, height: int, width: int, scale: float = 1) -> tuple[int, int]:
        """Returns the (height, width) in pixels to which an image is resized.

        Args:
            height: The image's height.
            width: The image's width.
            scale: A factor on both sides, relative to `config.patches` patches.
        """
        patch_count = self.config.patches * scale**2
        short_count = round((patch_count * min(height, width) / max(height, width)) ** 0.5)
        short_count = max(_MIN_GRID_SIZE, short_count)
        short_side = short_count * self.patch_size
        long_side = round(patch_count / short_count) * self.patch_size
        return (short_side, long_side) if height <= width else (long_side, short_side)

    def compute_grid_size(self, images: Images) -> tuple[int, int]:
        """Returns the (rows, columns) of patches of `images`."""
        return images.shape[2] // self.patch_size, images.shape[3] // self.patch_size

    @torch.no_grad()
    def forward(self, images: Images) -> Float[Tensor, "batch rows columns layers channels"]:
        """Returns the configured layers of `images`, then an early one that encodes appearance."""
        vit = self._vit
        depths = len(vit.blocks) // 3, len(vit.blocks) - 1
        early_tokens, tokens = self.compute_hidden_states(images, depths)
        last_block = vit.blocks[-1]
        layers = [
            vit.norm(last_block(tokens))
            if layer == "tokens"
            else last_block.attn.qkv(last_block.norm1(tokens)).chunk(3, -1)[1]
            for layer in self.config.layers
        ]
        layers.append(F.layer_norm(early_tokens, early_tokens.shape[-1:]))
        patches = torch.stack(layers, 2)[:, vit.num_prefix_tokens :]
        return patches.unflatten(1, self.compute_grid_size(images))

    @torch.no_grad()
    def compute_hidden_states(self, images: Images, depths: Sequence[int]) -> list[Tensor]:
        """Returns the tokens after each of the ascending block counts `depths`.

        Each has shape (batch, tokens, width), with the prefix tokens before the patches.
        """
        vit = self._vit
        images = pin_for_device(images, self.device)
        images = images.to(self.device, non_blocking=self.device.type == "cuda")
        patches = vit.patch_embed(self.normalise(images).to(self.dtype))
        tokens = F.pad(patches.flatten(1, 2), (0, 0, vit.num_prefix_tokens, 0))
        states = [vit.norm_pre(tokens + self._get_position_embedding(patches))]
        for start, end in pairwise((0, *depths)):
            states.append(vit.blocks[start:end](states[-1]))
        return states[1:]

    @torch.no_grad()
    def compute_final_states(self, images: Images, depth: int) -> tuple[Tensor, Tensor]:
        """Returns the tokens after `depth` blocks, and the normalised tokens after all blocks."""
        middle, last = self.compute_hidden_states(images, (depth, len(self._vit.blocks)))
        return middle, self._vit.norm(last)

    def embed_images(self, images: Images) -> Float[Tensor, "batch channels"]:
        """Resizes `images`, and returns the mean of the first layer over each."""
        size = self.compute_input_size(*images.shape[2:])
        resized = F.interpolate(images.float(), size, mode="bicubic", antialias=True).clamp(0, 255)
        return self(resized)[..., 0, :].float().mean((1, 2))

    def _optimize_blocks(self, blocks: Any) -> None:
        if self.device.type != "cpu":
            return
        if self.precision == "int8":
            _replace_linear_layers(blocks, Int8Linear)
        if self.precision == "bf16":
            for block in blocks:
                block.attn = ChunkedAttention(block.attn)

    def _get_position_embedding(self, patches: Tensor) -> Tensor:
        """Returns the prefix tokens and the position table, cached because resampling is slow."""
        grid_size = patches.shape[1], patches.shape[2]
        if grid_size not in self._position_embeddings:
            zeros = torch.zeros_like(patches[:1])
            self._position_embeddings[grid_size] = self._vit._pos_embed(zeros)
        return self._position_embeddings[grid_size]


def _replace_linear_layers(
    module: nn.Module, convert_layer: Callable[[nn.Linear], nn.Module], min_weight_count: int = 0
) -> None:
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear) and child.weight.numel() >= min_weight_count:
                setattr(parent, name, convert_layer(child))
