"""Networks that predict the teacher's feature at one point from another, and score the pair."""

from abc import ABC, abstractmethod
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.layers.blocks import FeatureCorrection, build_mlp
from slotseg.layers.pair_loss import compute_cosine
from slotseg.layers.positions import POSITION_ENCODING_WIDTH, encode_positions, encode_sinusoids
from slotseg.methods.slots.priors.pairs import PairsConfig, Points, Scores

# The highest frequency of the additive predictor's encoding, as a power of 2 half-periods.
_MAX_OCTAVE = 4
_MIN_PAIR_DISTANCE = 1e-4


class Predictor(nn.Module, ABC):
    """Predicts features across an image."""

    @abstractmethod
    def forward(self, source: Points, target_positions: Tensor) -> Tensor:
        """Returns the features (..., channels) expected at `target_positions` (..., 2)."""

    def score_pairs(self, first: Points, second: Points) -> Scores:
        """Returns Equation 5 of the paper: the lower of the two directions' cosines."""
        forward = self._compute_similarity(first, second)
        backward = self._compute_similarity(second, first)
        return torch.minimum(forward, backward)

    @abstractmethod
    def compute_loss(self, source: Points, target: Points) -> Tensor:
        """Returns the scalar training loss over pairs of points."""

    def _compute_similarity(self, source: Points, target: Points) -> Scores:
        return compute_cosine(self(source, target.positions), target.features)


class NeighbourPredictorConfig(Config):
    """Our predictor, which learns from few images. It does not read the target's position."""

    kind: Literal["neighbour"] = "neighbour"
    """Selects this predictor."""
    hidden: int = Field(512, ge=1)
    """The width of the hidden layer."""
    distance_scale: float = Field(0.06, gt=0)
    """A target's weight falls by a factor of e over this distance. The image is about 2 wide."""
    appearance_temperature: float = Field(0.2, gt=0)
    """Divides the cosine of appearance in a target's weight."""
    pairs: PairsConfig = PairsConfig(count=400, dense=True)
    """The training pairs of each image."""

    def build(self, channels: int, appearance_channels: int) -> Predictor:
        """Builds the predictor for features of these widths."""
        return NeighbourPredictor(self, channels, appearance_channels)


class NeighbourPredictor(Predictor):
    """Predicts the features of nearby patches of similar appearance.

    Weighting by appearance keeps it from blending an object with its background. A pair scores by
    the cosine of its two predictions, so the untrained predictor equals the cosine.

    Args:
        config: The settings.
        channels: The width of the features.
        appearance_channels: The width of the appearance features.
    """

    def __init__(
        self, config: NeighbourPredictorConfig, channels: int, appearance_channels: int
    ) -> None:
        super().__init__()
        self._config = config
        self.correction = FeatureCorrection(channels, appearance_channels, config.hidden)

    def forward(self, source: Points, target_positions: Tensor) -> Tensor:
        """Returns the corrected features of `source`, whatever `target_positions` are."""
        return self.correction(source.features, source.appearance)

    def compute_loss(self, source: Points, target: Points) -> Tensor:
        """Returns the cosine distance to the targets, weighted by a softmax over their affinity."""
        config = self._config
        x_offsets = source.positions[..., 0] - target.positions[..., 0]
        y_offsets = source.positions[..., 1] - target.positions[..., 1]
        distances = torch.hypot(x_offsets, y_offsets)
        similarity = compute_cosine(source.appearance, target.appearance)
        affinity = similarity / config.appearance_temperature - distances / config.distance_scale
        weights = affinity.masked_fill(distances < _MIN_PAIR_DISTANCE, -1e4).softmax(-1)
        return 1 - (weights * self._compute_similarity(source, target)).sum(-1).mean()

    def score_pairs(self, first: Points, second: Points) -> Scores:
        """Returns the cosine of the two sides' predictions."""
        return compute_cosine(self(first, second.positions), self(second, first.positions))


class PositionalPredictorConfig(Config):
    """The predictor of the paper's Equation 4, from a source feature and a target position."""

    layers: int = Field(6, ge=1)
    """The number of linear layers, or of the modulated network's residual blocks."""
    hidden: int = Field(768, ge=1)
    """The width of the hidden layers."""
    weighted: bool = True
    """Weights each pair's loss by max(0, cos(source, target)), as the authors' later code does."""
    pairs: PairsConfig = PairsConfig(count=64)
    """The training pairs of each image."""


class MlpPredictorConfig(PositionalPredictorConfig):
    """An MLP on the source feature and the target's position."""

    kind: Literal["additive", "mlp"] = "additive"
    """The network of the authors' later code, or that of the paper's text."""

    def build(self, channels: int, appearance_channels: int = 0) -> Predictor:
        """Builds the predictor for features of width `channels`. It reads no appearance."""
        if self.kind == "additive":
            return AdditivePredictor(self, channels)
        return MlpPredictor(self, channels)


class ModulatedPredictorConfig(PositionalPredictorConfig):
    """The network of the authors' first code."""

    kind: Literal["modulated"] = "modulated"
    """Selects this predictor."""
    hidden: int = Field(1536, ge=1)
    """The width of each block's hidden layer."""

    def build(self, channels: int, appearance_channels: int = 0) -> Predictor:
        """Builds the predictor for features of width `channels`. It reads no appearance."""
        return ModulatedPredictor(self, channels)


class PositionalPredictor(Predictor):
    """The loss that the paper's networks share.

    Args:
        config: The settings.
    """

    def __init__(self, config: PositionalPredictorConfig) -> None:
        super().__init__()
        self._is_weighted = config.weighted

    def compute_loss(self, source: Points, target: Points) -> Tensor:
        """Returns the mean cosine distance between prediction and target.

        Unweighted, most pairs are unrelated, and the optimum is near the mean feature.
        """
        distances = 1 - self._compute_similarity(source, target)
        if self._is_weighted:
            distances = distances * compute_cosine(source.features, target.features).relu()
        return distances.mean()


class AdditivePredictor(PositionalPredictor):
    """An MLP with LayerNorm, on the normalised source plus a sinusoidal encoding of the target.

    Args:
        config: The settings.
        channels: The width of the features.
    """

    frequencies: Tensor

    def __init__(self, config: PositionalPredictorConfig, channels: int) -> None:
        super().__init__(config)
        frequency_count = -(-channels // 4)
        frequencies = torch.logspace(0, _MAX_OCTAVE, frequency_count, base=2)
        self.register_buffer("frequencies", frequencies)
        self.norm = nn.LayerNorm(channels)
        layers: list[nn.Module] = []
        width = channels
        for _ in range(config.layers - 1):
            layers += [nn.Linear(width, config.hidden), nn.LayerNorm(config.hidden), nn.GELU()]
            width = config.hidden
        self.network = nn.Sequential(*layers, nn.Linear(width, channels))

    def forward(self, source: Points, target_positions: Tensor) -> Tensor:
        """Returns the features (..., channels) expected at `target_positions` (..., 2)."""
        channels = source.features.shape[-1]
        encoding = encode_sinusoids(target_positions, self.frequencies)[..., :channels]
        return self.network(self.norm(source.features) + encoding)


class MlpPredictor(PositionalPredictor):
    """A plain MLP on the source concatenated with a Fourier encoding of the target.

    Args:
        config: The settings.
        channels: The width of the features.
    """

    def __init__(self, config: PositionalPredictorConfig, channels: int) -> None:
        super().__init__(config)
        hidden_widths = [config.hidden] * (config.layers - 1)
        self.network = build_mlp(channels + POSITION_ENCODING_WIDTH, *hidden_widths, channels)
        # With PyTorch's default initialisation, the input vanishes over six layers.
        for layer in self.network[::2]:
            nn.init.kaiming_normal_(layer.get_parameter("weight"), nonlinearity="relu")

    def forward(self, source: Points, target_positions: Tensor) -> Tensor:
        """Returns the features (..., channels) expected at `target_positions` (..., 2)."""
        features = source.features * source.features.shape[-1] ** 0.5
        shape = torch.broadcast_shapes(features.shape[:-1], target_positions.shape[:-1])
        encoding = encode_positions(target_positions)
        inputs = torch.cat([features.expand(*shape, -1), encoding.expand(*shape, -1)], -1)
        return self.network(inputs)


class ModulatedPredictor(PositionalPredictor):
    """Residual blocks on the target's position, which the source scales and shifts.

    Args:
        config: The settings.
        channels: The width of the features.
    """

    def __init__(self, config: PositionalPredictorConfig, channels: int) -> None:
        super().__init__(config)
        self.from_position = nn.Linear(POSITION_ENCODING_WIDTH, channels)
        self.modulation = nn.Linear(channels, 2 * channels * config.layers)
        self.blocks = nn.ModuleList(
            build_mlp(channels, config.hidden, channels) for _ in range(config.layers)
        )

    def forward(self, source: Points, target_positions: Tensor) -> Tensor:
        """Returns the features (..., channels) expected at `target_positions` (..., 2)."""
        hidden = self.from_position(encode_positions(target_positions))
        channels = hidden.shape[-1]
        modulations = self.modulation(source.features * channels**0.5).split(channels, -1)
        gains, shifts = modulations[::2], modulations[1::2]
        for block, gain, shift in zip(self.blocks, gains, shifts, strict=True):
            hidden = hidden + block(F.layer_norm(hidden, (channels,)) * (1 + gain) + shift)
        return hidden


PredictorConfig = Annotated[
    NeighbourPredictorConfig | MlpPredictorConfig | ModulatedPredictorConfig,
    Field(discriminator="kind"),
]
