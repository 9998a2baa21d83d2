"""The trainable head of the instance model: every patch proposes the mask of its object."""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.hardware import disable_autocast
from slotseg.layers.blocks import build_mlp

CELLS_PER_PATCH = 4
"""The resolution of mask logits, relative to the patch grid."""
_KEY_CHANNELS = 64
_MASK_CHANNELS = 16
_FEATURE_LAYER_COUNT = 4

Boxes = Float[Tensor, "*boxes 4"]
"""Left, top, right and bottom, in patches."""


class AffinityConfig(Config):
    """The terms of the logit that two patches belong to the same object."""

    cosine_weight: float = 10.0
    """The weight of the cosine similarity of their keys."""
    box_iou_weight: float = 4.0
    """The weight of the IoU of their predicted boxes."""
    distance_weight: float = 3.0
    """The penalty on the log distance from one patch to the other's predicted box."""
    bias: float = -7.0
    """The constant term."""


class HeadConfig(Config):
    """The architecture of `InstanceHead`."""

    width: int = Field(256, ge=4, multiple_of=4)
    """The number of channels in the neck."""
    tuned_blocks: int = Field(2, ge=1, le=4)
    """How many of the backbone's last blocks are copied and trained."""
    distance_penalties: tuple[float, float, float, float] = (0.1, 0.25, 0.5, 1.0)
    """For each attention head, what is subtracted from a logit per patch of distance."""
    affinity: AffinityConfig = AffinityConfig()
    """The weights of the patch affinity."""
    pixel_branch: bool = True
    """Whether a convolutional branch on the pixels refines the mask features."""
    auxiliary_heads: bool = True
    """Whether each patch also predicts its mask's IoU and the scale of its objects."""
    objectness_prior: bool = True
    """Whether the head stores a direction in embedding space that favours whole objects."""
    frozen_embeddings: bool = True
    """Whether embeddings are pooled before the tuned blocks, where classes separate better."""


class AuxiliaryOutputs(NamedTuple):
    """The predictions of the auxiliary heads, each of shape (batch, patches) or (patches,)."""

    iou_logits: Tensor
    """That the patch's mask is correct."""
    small_logits: Tensor
    """That the patch touches objects too small to segment at this scale."""
    log_diameters: Tensor
    """Of those objects, in patches."""


class ObjectnessPrior(NamedTuple):
    """Patch features, and the direction in their space that points to whole objects."""

    features: Float[Tensor, "batch patches channels"]
    direction: Float[Tensor, "channels"]


class PatchProposals(NamedTuple):
    """The output of the head: one mask proposal for each patch, in factored form."""

    objectness: Float[Tensor, "batch patches"]
    keys: Float[Tensor, "batch patches key_channels"]
    boxes: Float[Tensor, "batch patches 4"]
    kernels: Float[Tensor, "batch patches mask_channels"]
    mask_features: Float[Tensor, "batch mask_channels height width"]
    features: Float[Tensor, "batch patches channels"]
    affinity: AffinityConfig = AffinityConfig()
    auxiliary: AuxiliaryOutputs | None = None
    prior: ObjectnessPrior | None = None

    @property
    def grid_size(self) -> tuple[int, int]:
        """The number of rows and columns of patches."""
        height, width = self.mask_features.shape[2:]
        return height // CELLS_PER_PATCH, width // CELLS_PER_PATCH

    def compute_affinities(
        self, anchors: Tensor | None = None, anchor_boxes: Tensor | None = None
    ) -> Tensor:
        """Computes the logit that each patch belongs to an anchor patch's object.

        Keys compare appearance, and the box terms separate adjacent objects that look alike.

        Args:
            anchors: Patch indices of shape (batch, anchors). By default, all patches.
            anchor_boxes: Replace the anchors' predicted boxes; of shape (batch, anchors, 4).

        Returns:
            Logits of shape (batch, anchors, patches).
        """
        keys, boxes = self.keys, self.boxes
        if anchors is not None:
            keys = keys.take_along_dim(anchors[..., None], 1)
            boxes = boxes.take_along_dim(anchors[..., None], 1)
        if anchor_boxes is not None:
            boxes = anchor_boxes
        x, y = compute_patch_centers(*self.grid_size, keys.device).T
        left, top, right, bottom = boxes[:, :, None].unbind(3)
        box_distances = (x - x.clamp(left, right)).abs() + (y - y.clamp(top, bottom)).abs()
        return (
            (self.affinity.cosine_weight * keys) @ self.keys.mT
            + self.affinity.box_iou_weight * compute_box_iou(boxes[:, :, None], self.boxes[:, None])
            - self.affinity.distance_weight * (1 + box_distances).log()
            + self.affinity.bias
        )

    def decode_masks(self, affinities: Tensor, kernels: Tensor) -> Tensor:
        """Upsamples affinities and adds a dynamic convolution of the mask features (SOLOv2).

        Args:
            affinities: Logits of shape (batch, masks, patches).
            kernels: Dynamic kernels of shape (batch, masks, mask_channels).

        Returns:
            Mask logits of shape (batch, masks, height, width), at `CELLS_PER_PATCH`.
        """
        coarse_logits = F.interpolate(
            affinities.unflatten(2, self.grid_size), scale_factor=CELLS_PER_PATCH, mode="bilinear"
        )
        return coarse_logits + (kernels @ self.mask_features.flatten(2)).view_as(coarse_logits)


def compute_patch_centers(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Returns the (x, y) of each patch in row-major order, with shape (patches, 2)."""
    x = torch.arange(column_count, device=device) + 0.5
    y = torch.arange(row_count, device=device) + 0.5
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1)


def compute_box_iou(first: Boxes, second: Boxes) -> Tensor:
    """Returns the elementwise IoU of two broadcastable tensors of boxes, without the last axis."""
    left, top, right, bottom = first.movedim(-1, 0).contiguous()
    other_left, other_top, other_right, other_bottom = second.movedim(-1, 0).contiguous()
    width = (right.minimum(other_right) - left.maximum(other_left)).relu()
    height = (bottom.minimum(other_bottom) - top.maximum(other_top)).relu()
    intersection = width * height
    area = (right - left) * (bottom - top)
    other_area = (other_right - other_left) * (other_bottom - other_top)
    return intersection / (area + other_area - intersection)


class InstanceHead(nn.Module):
    """Tuned copies of the backbone's last blocks, a neck, and the per-patch predictions.

    Args:
        config: The architecture.
        vit: The backbone, whose last blocks are copied.

    Attributes:
        depths: The numbers of frozen blocks after which the head reads the backbone's tokens.
    """

    feature_mean: Tensor
    feature_std: Tensor
    prior_direction: Tensor | None

    def __init__(self, config: HeadConfig, vit: Any) -> None:
        super().__init__()
        depth, channels, width = len(vit.blocks), vit.embed_dim, config.width
        frozen_depth = depth - config.tuned_blocks
        self._affinity = config.affinity
        self._embedding_layer = -2 if config.frozen_embeddings else -1
        self.depths = min(depth // 3, frozen_depth), min(2 * depth // 3, frozen_depth), frozen_depth
        self.blocks = copy.deepcopy(vit.blocks[frozen_depth:])
        self.register_buffer("feature_mean", torch.zeros(_FEATURE_LAYER_COUNT, channels))
        self.register_buffer("feature_std", torch.ones(_FEATURE_LAYER_COUNT, channels))
        self.register_buffer(
            "prior_direction", torch.zeros(channels) if config.objectness_prior else None
        )
        self.input_projection = nn.Linear(_FEATURE_LAYER_COUNT * channels, width)
        self.attention = _PositionAwareAttention(width, config.distance_penalties)
        self.depthwise_conv = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), build_mlp(width, 2 * width, width))
        self.norm = nn.LayerNorm(width)
        self.output_projection = nn.Linear(width, _KEY_CHANNELS + _MASK_CHANNELS + 5)
        self.output_projection.weight.data[_KEY_CHANNELS:] *= 0.1
        self.mask_projection = nn.Linear(width + channels, _MASK_CHANNELS * CELLS_PER_PATCH**2)
        self.pixel_branch = _PixelBranch() if config.pixel_branch else None
        self.auxiliary_heads = None
        if config.auxiliary_heads:
            self.auxiliary_heads = build_mlp(width, width // 2, len(AuxiliaryOutputs._fields))

    @torch.no_grad()
    def fit_feature_statistics(
        self, hidden_states: list[Tensor], grid_size: tuple[int, int]
    ) -> None:
        """Sets the mean and standard deviation that standardise each feature layer.

        Args:
            hidden_states: The backbone's tokens at `depths`, each (batch, tokens, channels).
            grid_size: The number of rows and columns of patches.
        """
        hidden_states = [tokens.float() for tokens in hidden_states]
        layers = torch.stack(self._extract_layers(hidden_states, grid_size))
        std, mean = torch.std_mean(layers, (1, 2))
        self.feature_mean.copy_(mean)
        self.feature_std.copy_(std.clamp_min(0.01))

    def forward(
        self, images: Tensor, hidden_states: list[Tensor], grid_size: tuple[int, int]
    ) -> PatchProposals:
        """Predicts one proposal for each patch.

        Args:
            images: Floats from 0 to 255, of shape (batch, 3, height, width).
            hidden_states: The backbone's tokens at `depths`, each (batch, tokens, channels).
            grid_size: The number of rows and columns of patches.
        """
        return self.decode_layers(images, self.compute_layers(hidden_states, grid_size), grid_size)

    def compute_layers(
        self, hidden_states: list[Tensor], grid_size: tuple[int, int]
    ) -> list[Tensor]:
        """Runs the tuned blocks. The arguments are those of `forward`.

        Returns:
            The neck's four standardised inputs, each of shape (batch, patches, channels).
        """
        dtype = hidden_states[0].dtype
        return [
            (layer.to(dtype) - mean) / std
            for layer, mean, std in zip(
                self._extract_layers(hidden_states, grid_size),
                self.feature_mean.to(dtype),
                self.feature_std.to(dtype),
                strict=True,
            )
        ]

    def decode_layers(
        self, images: Tensor, layers: list[Tensor], grid_size: tuple[int, int]
    ) -> PatchProposals:
        """Runs the rest of `forward` on the `layers` that `compute_layers` returned."""
        centers = compute_patch_centers(*grid_size, self.feature_mean.device)
        tokens = self.attention(self.input_projection(torch.cat(layers, 2)), centers)
        local_context = self.depthwise_conv(tokens.mT.unflatten(2, grid_size)).flatten(2).mT
        tokens = self.norm(tokens + self.feed_forward(tokens + local_context))

        outputs = self.output_projection(tokens).float()
        keys, kernels, log_offsets, objectness = outputs.split(
            [_KEY_CHANNELS, _MASK_CHANNELS, 4, 1], 2
        )
        start_offsets, end_offsets = (log_offsets + 0.7).clamp(-3.0, 4.5).exp().chunk(2, 2)
        mask_features = self.mask_projection(torch.cat([tokens, layers[0]], 2))
        mask_features = F.pixel_shuffle(mask_features.mT.unflatten(2, grid_size), CELLS_PER_PATCH)
        if self.pixel_branch:
            mask_features = self.pixel_branch(mask_features, images)
        auxiliary = prior = None
        if self.auxiliary_heads:
            auxiliary = AuxiliaryOutputs(*self.auxiliary_heads(tokens).float().unbind(2))
        if self.prior_direction is not None:
            prior = ObjectnessPrior(layers[-1], self.prior_direction)
        return PatchProposals(
            objectness=objectness[..., 0],
            keys=F.normalize(keys, dim=2),
            boxes=torch.cat([centers - start_offsets, centers + end_offsets], 2),
            kernels=kernels,
            mask_features=mask_features.float(),
            features=layers[self._embedding_layer],
            affinity=self._affinity,
            auxiliary=auxiliary,
            prior=prior,
        )

    def _extract_layers(
        self, hidden_states: list[Tensor], grid_size: tuple[int, int]
    ) -> list[Tensor]:
        """Returns the normalised patch tokens of each hidden state and of the tuned blocks."""
        states = *hidden_states, self.blocks(hidden_states[-1].to(self.feature_mean.dtype))
        patch_count = grid_size[0] * grid_size[1]
        return [F.layer_norm(tokens[:, -patch_count:], tokens.shape[2:]) for tokens in states]


class _PixelBranch(nn.Module):
    """Adds a residual from the image's edges to the mask features."""

    def __init__(self) -> None:
        super().__init__()
        width = _MASK_CHANNELS
        self.stem = nn.Conv2d(3, width, 4, stride=2, padding=1)
        self.fusion = nn.Sequential(
            nn.Conv2d(2 * width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, mask_features: Tensor, images: Tensor) -> Tensor:
        size = 2 * mask_features.shape[2], 2 * mask_features.shape[3]
        pixels = (F.interpolate(images, size, mode="bilinear") / 32 - 4).to(mask_features.dtype)
        return mask_features + self.fusion(torch.cat([mask_features, F.gelu(self.stem(pixels))], 1))


class _PositionAwareAttention(nn.Module):
    """Self-attention that also outputs the mean and deviation of the attended positions.

    Those moments tell a patch the extent of its object.
    """

    def __init__(self, width: int, distance_penalties: tuple[float, ...]) -> None:
        super().__init__()
        self._distance_penalties = distance_penalties
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width + 4 * len(distance_penalties), width)
        # With keys equal to queries, a patch initially attends to similar patches.
        self.qkv.weight.data[: 2 * width] = 1.5 * self.qkv.weight.data[:width].repeat(2, 1)

    def forward(self, tokens: Tensor, centers: Tensor) -> Tensor:
        penalties = self._distance_penalties
        qkv = self.qkv(self.norm(tokens)).unflatten(2, (3, len(penalties), -1))
        queries, keys, values = qkv.permute(2, 3, 0, 1, 4).contiguous()
        x, y = centers.T
        distances = ((x[:, None] - x).square() + (y[:, None] - y).square()).sqrt().to(keys.dtype)
        monomials = F.pad(torch.cat([centers, centers.square()], 1), (0, 1), value=1)
        outputs = []
        for query, key, value, penalty in zip(queries, keys, values, penalties, strict=True):
            logits = (query * query.shape[2] ** -0.5) @ key.mT - penalty * distances
            weights = logits.softmax(2)
            with disable_autocast(tokens):
                sums = weights.float() @ monomials
                # Rounded weights do not sum to exactly 1, which would bias the variance.
                mean, mean_square = (sums[..., :4] / sums[..., 4:]).chunk(2, 2)
                std = ((mean_square - mean.square()).relu() + 0.1).sqrt()
            outputs += [weights @ value, torch.cat([mean - centers, std], 2).to(value.dtype)]
        return tokens + self.projection(torch.cat(outputs, 2))
