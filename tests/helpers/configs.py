"""Small sectioned configs, one nested in the other."""

from typing import Literal

from pydantic import Field

from slotseg.core.config import Config, WeightsPath
from slotseg.training.schedule import TrainConfig


class LinearConfig(Config):
    kind: Literal["linear"] = "linear"
    width: int = 4
    """The number of channels."""
    weights: WeightsPath | None = None


class ConvConfig(Config):
    kind: Literal["conv"] = "conv"
    kernel_size: int = 3


class ModelSection(Config):
    model: LinearConfig | ConvConfig = Field(LinearConfig(), discriminator="kind")


class InferenceSection(Config):
    threshold: float = 0.5


class TrainingSection(Config):
    seed: int = 0
    train: TrainConfig = TrainConfig(steps=10, batch_size=2, learning_rate=0.1)


class InnerConfig(Config):
    task: Literal["inner"] = "inner"
    model: ModelSection = ModelSection()
    inference: InferenceSection = InferenceSection()
    training: TrainingSection = TrainingSection()


class OuterTrainingSection(TrainingSection):
    labeller: InnerConfig = InnerConfig()


class OuterConfig(InnerConfig):
    training: OuterTrainingSection = OuterTrainingSection()
