"""Slot attention: with Gaussian initialisation, with learned queries (BO-QSA), and InvariantSA."""

from typing import Literal, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.hardware import disable_autocast
from slotseg.core.randomness import create_generator
from slotseg.core.types import MAX_SLOTS, FeatureGrid, SlotPose, Slots
from slotseg.layers.blocks import build_mlp
from slotseg.layers.canvas import CanvasReader
from slotseg.layers.positions import build_position_embedding

_EPSILON = 1e-8

SlotVectors = Float[Tensor, "batch slots width"]


class GroupingConfig(Config):
    """The base of a slot model's grouping, which turns a feature grid into slots."""

    kind: str
    """Selects the grouping."""
    slots: int = Field(11, ge=2, le=MAX_SLOTS)
    """The number of slots."""

    @property
    def has_pose(self) -> bool:
        """Whether the slots carry a position and a scale."""
        return False

    def build(self, channels: int) -> nn.Module:
        """Builds the grouping for features of `channels` channels.

        The module has a `width`, and `forward(grid: FeatureGrid, progress)` returns `Slots`.
        """
        raise NotImplementedError


class SlotAttentionConfig(GroupingConfig):
    """Iterative slot attention with a GRU and a residual MLP."""

    kind: Literal["bo-qsa", "invariant", "gaussian"] = "bo-qsa"
    """Learned queries, InvariantSA, or the original Gaussian initialisation."""
    width: PositiveInt = 64
    """The width of a slot."""
    iterations: PositiveInt = 3
    """The number of attention iterations."""
    unroll: bool = False
    """Differentiates every iteration of BO-QSA, not only the last. Gaussian slots always do."""
    temperature: Literal["width", "inputs"] = "width"
    """Divides logits by the square root of the slot width, or of the number of inputs."""
    noise: float = Field(1.0, ge=0)
    """The initial standard deviation of multiplicative noise on the queries, in training."""
    noise_until: float = Field(0.2, gt=0, le=1)
    """The fraction of the steps over which the noise decays to zero."""
    linear_positions: bool = False
    """Embeds positions with a linear map, as published, instead of a Fourier encoding."""
    pose: bool = False
    """Gives each slot the mean and deviation of its attention, as InvariantSA always does."""
    canvas: PositiveInt | None = None
    """If set, each slot also pools its inputs on a canvas of this size. It needs a pose."""
    spatial_prior_weight: float = Field(0.0, ge=0)
    """The weight of each pose's Gaussian log density in InvariantSA's logits."""
    initial_scale: float = Field(0.1, gt=0)
    """The scale of InvariantSA's poses in the first iteration."""
    scale_range: tuple[float, float] = (0.02, 2.0)
    """The limits of a pose's scale. The image is 2 wide."""

    @model_validator(mode="after")
    def _validate_canvas(self) -> Self:
        if self.canvas and not self.has_pose:
            raise ValueError("canvas needs pose=true")
        return self

    @property
    def has_pose(self) -> bool:
        """Whether the slots carry a position and a scale."""
        return self.pose or self.kind == "invariant"

    def build(self, channels: int) -> "SlotAttention":
        """Builds the module for features of `channels` channels."""
        if self.kind == "invariant":
            return InvariantSlotAttention(self, channels)
        if self.kind == "gaussian":
            return GaussianSlotAttention(self, channels)
        return SlotAttention(self, channels)


class SlotUpdate(nn.Module):
    """One iteration: slots compete for the inputs, and each reads a weighted mean of the values.

    Args:
        config: The settings of the slot attention.
    """

    def __init__(self, config: SlotAttentionConfig) -> None:
        super().__init__()
        self._temperature = config.temperature
        width = config.width
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width, bias=False))
        self.gru = nn.GRUCell(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), build_mlp(width, 2 * width, width))
        # The update starts as soft k-means, with the GRU passing its input through. From a random
        # initialisation, short runs converge to stripes.
        with torch.no_grad():
            self.query.get_parameter("1.weight").copy_(torch.eye(width))
            self.gru.weight_ih[2 * width :] = torch.eye(width) / 2
            self.gru.bias_ih[width : 2 * width] = -2
            self.gru.weight_ih[: 2 * width] *= 0.1
            self.gru.weight_hh *= 0.1

    def compute_attention(
        self, slots: SlotVectors, keys: Tensor, bias: Tensor | float = 0.0
    ) -> Float[Tensor, "batch slots inputs"]:
        """Returns attention that sums to 1 over the slots.

        Args:
            slots: Shape (batch, slots, width).
            keys: Shape (batch, slots, inputs, width), with 1 for `slots` if they share the keys.
            bias: Added to the logits.
        """
        # Autocast would cache the weights that it casts in BO-QSA's iterations without gradients.
        with disable_autocast(slots):
            queries = self.query(slots)
        logits = torch.einsum("bkd,bknd->bkn", queries, keys)
        _, _, input_count, width = keys.shape
        divisor = input_count if self._temperature == "inputs" else width
        return (logits.float() * divisor**-0.5 + bias).softmax(1)

    def forward(self, slots: SlotVectors, attention: Tensor, values: Tensor) -> SlotVectors:
        """Returns the updated slots. `values` has the shape of the keys."""
        weights = _normalize_over_inputs(attention).to(values.dtype)
        updates = torch.einsum("bkn,bknd->bkd", weights, values)
        with disable_autocast(slots):
            slots = self.gru(updates.flatten(0, 1).float(), slots.flatten(0, 1)).view_as(slots)
            return slots + self.mlp(slots)


class SlotAttention(nn.Module):
    """BO-QSA: slots start from learned queries, and only the last iteration is differentiated.

    Args:
        config: The settings.
        channels: The number of channels of the input features.
    """

    def __init__(self, config: SlotAttentionConfig, channels: int) -> None:
        super().__init__()
        self._config = config
        self.width = width = config.width
        self.queries = nn.Parameter(nn.init.xavier_normal_(torch.empty(config.slots, width)))
        self.from_features = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, width))
        self.from_position = build_position_embedding(width, config.linear_positions)
        self.mix = build_mlp(width, width, width)
        self.norm = nn.LayerNorm(width)
        self.key_and_value = nn.Linear(width, 2 * width, bias=False)
        self.key_and_value.weight.data = torch.eye(width).repeat(2, 1)
        self.update = SlotUpdate(config)
        self.reader = CanvasReader(width, config.canvas) if config.canvas else None

    def forward(
        self,
        grid: FeatureGrid,
        progress: Tensor | None = None,
        initial_slots: SlotVectors | None = None,
    ) -> Slots:
        """Groups a feature grid.

        Args:
            grid: Features of shape (batch, height, width, channels), and their positions.
            progress: The fraction of training that is complete, which schedules the query noise.
            initial_slots: Replaces the learned initialisation, for instance with the slots of the
                previous frame. Its shape is (batch, slots, width).

        Returns:
            The slots, with attention of shape (batch, slots, height, width).
        """
        features = self.from_features(grid.features).flatten(1, 2)[:, None]
        positions = grid.positions.flatten(1, 2)
        if initial_slots is None:
            initial_slots = self._initialize_slots(len(features), progress)
        vectors, attention, pose = self._refine_slots(initial_slots.float(), features, positions)
        grid_shape = grid.features.shape[1:3]
        if self.reader is not None and pose is not None:
            weights = _normalize_over_inputs(attention).unflatten(2, grid_shape)
            vectors = vectors + self.reader(features[:, 0], weights, pose)
        return Slots(vectors, attention.unflatten(2, grid_shape), pose)

    def embed_features(self, grid: FeatureGrid) -> Float[Tensor, "batch height width slot_width"]:
        """Returns the features after the position MLP, from which keys and values are projected."""
        return self._add_positions(self.from_features(grid.features), grid.positions)

    def _refine_slots(self, slots: SlotVectors, features: Tensor, positions: Tensor) -> Slots:
        keys, values = self._compute_keys_and_values(features, positions[:, None])
        slots = self._run_early_iterations(slots, keys, values)
        attention = self.update.compute_attention(slots, keys)
        slots = self.update(slots, attention, values)
        pose = None
        if self._config.pose:
            pose = _estimate_pose(attention, positions, self._config.scale_range)
        return Slots(slots, attention, pose)

    def _run_early_iterations(self, initial: SlotVectors, keys: Tensor, values: Tensor) -> Tensor:
        """Without unrolling, passes the last iteration's gradient straight through to `initial`."""
        if self._config.unroll or self._config.kind == "gaussian":
            return self._repeat_update(initial, keys, values)
        with torch.no_grad():
            slots = self._repeat_update(initial, keys, values)
        return slots.detach() + initial - initial.detach()

    def _repeat_update(self, slots: SlotVectors, keys: Tensor, values: Tensor) -> Tensor:
        for _ in range(self._config.iterations - 1):
            slots = self.update(slots, self.update.compute_attention(slots, keys), values)
        return slots

    def _add_positions(self, features: Tensor, positions: Tensor) -> Tensor:
        embedded = features + self.from_position(positions)
        return self.norm(embedded + self.mix(embedded))

    def _compute_keys_and_values(
        self, features: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.key_and_value(self._add_positions(features, positions)).chunk(2, -1)
        return keys, values

    def _initialize_slots(self, batch_size: int, progress: Tensor | None) -> SlotVectors:
        config = self._config
        queries = self.queries.expand(batch_size, -1, -1)
        if progress is None or not self.training or not config.noise:
            return queries
        deviation = config.noise * (1 - progress / config.noise_until).relu()
        return queries + deviation * torch.randn_like(queries) * queries.detach()


class GaussianSlotAttention(SlotAttention):
    """The original form: slots are drawn from one Gaussian, and all iterations are differentiated.

    Args:
        config: The settings.
        channels: The number of channels of the input features.
    """

    def __init__(self, config: SlotAttentionConfig, channels: int) -> None:
        super().__init__(config, channels)
        self.queries = nn.Parameter(torch.zeros(config.width))
        self.log_deviation = nn.Parameter(torch.zeros(config.width))

    def _initialize_slots(self, batch_size: int, progress: Tensor | None) -> SlotVectors:
        shape = self._config.slots, self.width
        device = self.queries.device
        if self.training:
            noise = torch.randn(batch_size, *shape, device=device)
        else:
            # One fixed draw makes the slots a function of their image. Stored runs depend on the
            # name of this random stream.
            noise = torch.randn(shape, generator=create_generator("slots"))
            noise = noise.to(device).expand(batch_size, -1, -1)
        return self.queries + self.log_deviation.exp() * noise


class InvariantSlotAttention(SlotAttention):
    """InvariantSA: each slot sees positions relative to its own centre and scale.

    Args:
        config: The settings.
        channels: The number of channels of the input features.
    """

    def __init__(self, config: SlotAttentionConfig, channels: int) -> None:
        super().__init__(config, channels)
        self.centres = nn.Parameter(torch.empty(config.slots, 2).uniform_(-1, 1))

    def _refine_slots(self, slots: SlotVectors, features: Tensor, positions: Tensor) -> Slots:
        config = self._config
        centers = self.centres.expand(len(features), -1, -1)
        pose = SlotPose(centers, torch.full_like(centers, config.initial_scale))
        # One extra iteration updates the pose alone.
        for iteration in range(config.iterations + 1):
            relative_positions = pose.compute_relative_positions(positions)
            keys, values = self._compute_keys_and_values(features, relative_positions)
            log_density = SlotPose.compute_log_density(relative_positions).sum(-1)
            bias = config.spatial_prior_weight * log_density
            attention = self.update.compute_attention(slots, keys, bias)
            pose = _estimate_pose(attention, positions, config.scale_range)
            if iteration < config.iterations:
                slots = self.update(slots, attention, values)
        return Slots(slots, attention, pose)


def _normalize_over_inputs(attention: Tensor) -> Tensor:
    return F.normalize(attention + _EPSILON, p=1, dim=2)


def _estimate_pose(
    attention: Tensor, positions: Tensor, scale_range: tuple[float, float]
) -> SlotPose:
    min_scale, max_scale = scale_range
    with disable_autocast(attention):
        weights = _normalize_over_inputs(attention)
        centers = weights @ positions
        variances = weights @ positions.square() - centers.square()
        return SlotPose(centers, variances.clamp(min_scale**2, max_scale**2).sqrt())
