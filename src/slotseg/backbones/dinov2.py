"""The default backbone: DINOv2-S with registers, with timm's names for its weights.

timm has this network too, but importing it would take a third of a cold start.
"""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAME = "vit_small_patch14_reg4_dinov2.lvd142m"

_WIDTH = 384
_HEAD_COUNT = 6
_DEPTH = 12
_PATCH_SIZE = 14
_REGISTER_COUNT = 4
_PRETRAINED_GRID_SIZE = 37
_MLP_RATIO = 4
_NORM_EPSILON = 1e-6


class Dinov2(nn.Module):
    """The layers, under those attribute names of timm's VisionTransformer that a backbone reads."""

    embed_dim = _WIDTH
    num_prefix_tokens = 1 + _REGISTER_COUNT

    def __init__(self) -> None:
        super().__init__()
        self.pretrained_cfg = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
        self.cls_token = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.reg_token = nn.Parameter(torch.zeros(1, _REGISTER_COUNT, _WIDTH))
        self.pos_embed = nn.Parameter(torch.zeros(1, _PRETRAINED_GRID_SIZE**2, _WIDTH))
        self.patch_embed = _PatchEmbedding()
        self.norm_pre = nn.Identity()
        self.blocks = nn.Sequential(*(_Block() for _ in range(_DEPTH)))
        self.norm = nn.LayerNorm(_WIDTH, _NORM_EPSILON)

    def _pos_embed(self, patches: Tensor) -> Tensor:
        """Adds positions and prefix tokens to `patches`. It has the name of timm's method."""
        grid_size = _PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE
        table = self.pos_embed.float().mT.unflatten(2, grid_size)
        positions = F.interpolate(table, patches.shape[1:3], mode="bicubic", antialias=True)
        tokens = patches.flatten(1, 2) + positions.flatten(2).mT.to(patches.dtype)
        prefix = torch.cat([self.cls_token, self.reg_token], 1)
        return torch.cat([prefix.expand(len(patches), -1, -1), tokens], 1)


class _PatchEmbedding(nn.Module):
    patch_size = _PATCH_SIZE, _PATCH_SIZE

    def __init__(self) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, _WIDTH, _PATCH_SIZE, stride=_PATCH_SIZE)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.proj(pixels).permute(0, 2, 3, 1)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(_WIDTH, _NORM_EPSILON)
        self.attn = _Attention()
        self.ls1 = _LayerScale()
        self.norm2 = nn.LayerNorm(_WIDTH, _NORM_EPSILON)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(_WIDTH, _MLP_RATIO * _WIDTH),
                act=nn.GELU(),
                fc2=nn.Linear(_MLP_RATIO * _WIDTH, _WIDTH),
            )
        )
        self.ls2 = _LayerScale()

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.addcmul(self.attn(self.norm1(tokens)), self.ls1.gamma)
        return tokens.addcmul(self.mlp(self.norm2(tokens)), self.ls2.gamma)


class _Attention(nn.Module):
    num_heads = _HEAD_COUNT
    scale = 1 / math.sqrt(_WIDTH // _HEAD_COUNT)

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.proj = nn.Linear(_WIDTH, _WIDTH)
        self.q_norm = self.k_norm = self.norm = nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = (
            self.qkv(tokens).unflatten(2, (3, _HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        )
        heads = F.scaled_dot_product_attention(queries, keys, values)
        return self.proj(heads.transpose(1, 2).flatten(2))


class _LayerScale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(_WIDTH))
