"""Projects the teacher's layers onto the principal axes of one data set."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from pydantic import Field
from torch import Tensor, nn

from slotseg.core.config import Config
from slotseg.core.hardware import disable_autocast
from slotseg.core.types import TeacherGrid, compute_grid_positions
from slotseg.methods.slots.smoothing import SmoothingConfig, smooth_by_appearance

Layers = Float[Tensor, "*points layers channels"]


class ProjectionConfig(Config):
    """The PCA of the teacher's late (semantic) layers and of its early (appearance) layer."""

    raw: bool = False
    """Keeps the late layers as they are, without centring or PCA, as the authors do."""
    centred: bool = True
    """Subtracts the data set's mean from the late layers. Raw keys are nearly parallel."""
    channels: int = Field(256, ge=2)
    """The number of principal components kept of the late layers."""
    appearance_channels: int = Field(128, ge=2)
    """The number of principal components kept of the early layer."""
    last_layer_weight: float = Field(1.7, gt=0)
    """The relative weight of the last of teacher.layers. Keys separate instances best."""
    variance_cap: float = Field(0.08, gt=0, le=1)
    """The largest fraction of the variance that a semantic component keeps. Without a cap,
    foreground against background outweighs what separates objects."""
    votes: int = Field(0, ge=0)
    """The iterations of smoothing by appearance, which removes the halo around objects."""
    smoothing: SmoothingConfig = SmoothingConfig()
    """The affinity of that smoothing."""

    def build(self, layer_count: int, width: int) -> "PcaProjection":
        """Builds an unfitted projection of `layer_count` layers of `width` channels."""
        return PcaProjection(self, layer_count, width)


class PcaProjection(nn.Module):
    """Turns the teacher's layers into unit semantic and appearance features.

    Args:
        config: The settings.
        layer_count: The number of the teacher's layers. The last is the early one.
        width: The number of channels in each layer.
    """

    mean: Tensor
    semantic_components: Tensor
    appearance_components: Tensor

    def __init__(self, config: ProjectionConfig, layer_count: int, width: int) -> None:
        super().__init__()
        self._config = config
        late_width = (layer_count - 1) * width
        self.channels = late_width if config.raw else min(config.channels, late_width)
        self.appearance_channels = min(config.appearance_channels, width)
        self.register_buffer("mean", torch.zeros(layer_count, width))
        self.register_buffer("semantic_components", torch.eye(late_width, self.channels))
        self.register_buffer("appearance_components", torch.zeros(width, self.appearance_channels))

    def fit(self, samples: Iterable[Layers]) -> None:
        """Fits the mean and the components to `samples`, each of shape (..., layers, channels)."""
        config = self._config
        points = torch.cat([sample.flatten(0, -3) for sample in samples]).float()
        self.mean.copy_(points.mean(0))
        if config.raw or not config.centred:
            self.mean[:-1] = 0
        late, early = self._normalize_layers(points)
        if not config.raw:
            components = _compute_principal_axes(late, self.channels, config.variance_cap)
            self.semantic_components.copy_(components)
        components = _compute_principal_axes(early, self.appearance_channels, variance_cap=1.0)
        self.appearance_components.copy_(components)

    def forward(self, layers: Layers) -> TeacherGrid:
        """Projects layers of shape (batch, height, width, layers, channels)."""
        config = self._config
        with disable_autocast(layers):
            late, early = self._normalize_layers(layers.float())
            features = F.normalize(late @ self.semantic_components, dim=-1)
            appearance = F.normalize(early @ self.appearance_components, dim=-1)
            grid = TeacherGrid(features, appearance, compute_grid_positions(features))
            if not config.votes:
                return grid
            maps = smooth_by_appearance(
                features.movedim(3, 1), grid, config.smoothing, config.votes
            )
            return grid._replace(features=F.normalize(maps.movedim(1, 3), dim=-1))

    def _normalize_layers(self, layers: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the concatenated late layers, and the early layer."""
        units = F.normalize(layers - self.mean, dim=-1)
        units[..., -2, :] *= self._config.last_layer_weight
        return units[..., :-1, :].flatten(-2), units[..., -1, :]


def _compute_principal_axes(points: Tensor, count: int, variance_cap: float) -> Tensor:
    variances, axes = torch.linalg.eigh((points.T @ points).double())
    fractions = (variances / variances.sum().clamp_min(1e-12)).clamp_min(1e-12)
    gains = (variance_cap / fractions).clamp_max(1).sqrt()
    return (axes * gains).flip(1)[:, :count]
