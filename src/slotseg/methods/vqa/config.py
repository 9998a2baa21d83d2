"""The settings of a question-answering run."""

import math
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from slotseg.core.config import Config
from slotseg.methods.slots.config import SlotsConfig
from slotseg.methods.vqa.aloe import AloeConfig
from slotseg.training.schedule import TrainConfig


class VqaModelConfig(AloeConfig):
    """ALOE, and the slot model whose outputs it reads."""

    slots: SlotsConfig
    """The slot model, which is trained first or copied from another run, and then frozen."""

    @model_validator(mode="after")
    def _validate_encoder(self) -> Self:
        if self.slots.model.image_size is None:
            raise ValueError("slots.encoder.kind must be 'resnet' or 'vit', not 'adapter'")
        return self


class VqaInferenceConfig(Config):
    """How questions are answered."""

    batch_size: PositiveInt = 512
    """The number of questions in one forward pass."""


class VqaTrainingConfig(Config):
    """How ALOE and its question-only baseline are trained."""

    seed: int = 0
    """Seeds the initial weights, the data order and dropout."""
    train: TrainConfig = TrainConfig(steps=100_000, batch_size=256, learning_rate=2e-4)
    """The schedule of the model that sees the slots."""

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        if self.train.select_best_every:
            raise ValueError("train.select_best_every must be unset, since no data is held out")
        if self.train.batch_size < 2:
            raise ValueError("train.batch_size must be at least 2, for batch normalisation")
        return self

    @property
    def baseline_train(self) -> TrainConfig:
        """The question-only baseline's schedule: a third of the steps, since it converges early."""
        return self.train.replace(steps=math.ceil(self.train.steps / 3))


class VqaConfig(Config):
    """A question-answering run."""

    task: Literal["vqa"] = "vqa"
    """Selects this method."""
    model: VqaModelConfig
    """The architecture."""
    inference: VqaInferenceConfig = VqaInferenceConfig()
    """Settings that can change without retraining."""
    training: VqaTrainingConfig = VqaTrainingConfig()
    """The optimisation."""
