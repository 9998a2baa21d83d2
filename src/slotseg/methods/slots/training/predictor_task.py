"""The stage that trains the feature predictor."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from slotseg.core.config import Config
from slotseg.core.randomness import create_generator
from slotseg.core.types import TeacherGrid
from slotseg.methods.slots.priors.predictor import (
    NeighbourPredictorConfig,
    Predictor,
    PredictorConfig,
)
from slotseg.methods.slots.projection import PcaProjection
from slotseg.methods.slots.training.features import Features
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task

_MIN_VALIDATION_STRIDE = 10
_VALIDATION_IMAGE_COUNT = 32


class PredictorStageConfig(Config):
    """The feature predictor and its training."""

    model: PredictorConfig = NeighbourPredictorConfig()
    """The network."""
    grid_size: int | None = Field(20, ge=2)
    """With the adapter, a step subsamples each image's patches to a grid of this size."""
    train: TrainConfig = TrainConfig(
        steps=400,
        max_epochs=30,
        batch_size=4,
        learning_rate=1.5e-3,
        weight_decay=0.1,
        select_best_every=40,
    )
    """The schedule."""


class PredictorTask(Task):
    """Trains on all but a few images, which are held out to detect overfitting.

    Args:
        config: The network and its pairs.
        features: The features of two images or more.
        projection: Gives the widths of the features.
    """

    model: Predictor
    label = "Training the predictor"

    def __init__(
        self, config: PredictorStageConfig, features: Features, projection: PcaProjection
    ) -> None:
        super().__init__()
        self._config = config
        self._features = features
        self.model = config.model.build(projection.channels, projection.appearance_channels)
        stride = max(_MIN_VALIDATION_STRIDE, len(features) // _VALIDATION_IMAGE_COUNT)
        self._validation_indices = list(range(0, len(features), stride))
        self._training_indices = [index for index in range(len(features)) if index % stride]
        self.example_count = len(self._training_indices)

    def load_batch(self, indices: list[int], generator: torch.Generator) -> Any:
        """Loads the features of the training images at `indices`."""
        image_indices = [self._training_indices[index] for index in indices]
        return self._features.load_batch(image_indices, self._config.grid_size, generator)

    def forward(self, batch: Any, progress: Tensor) -> dict[str, Tensor]:
        """Returns the prediction loss on random pairs of each image."""
        return {"prediction": self._compute_loss(self._features.to_grid(batch))}

    def compute_validation_loss(self) -> float:
        """Returns the prediction loss on the held-out images."""
        device = next(self.model.parameters()).device
        grid = self._features.read_grid(
            self._validation_indices, self._config.grid_size, create_generator("held out"), device
        )
        return float(self._compute_loss(grid))

    def _compute_loss(self, grid: TeacherGrid) -> Tensor:
        pairs = self._config.model.pairs.sample_pairs(grid.features)
        return self.model.compute_loss(*pairs.sample_points(grid))
