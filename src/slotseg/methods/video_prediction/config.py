"""The settings of a video prediction run."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from slotseg.core.config import Config
from slotseg.layers.lpips import LpipsConfig
from slotseg.methods.video_prediction.flow import FlowConfig
from slotseg.methods.video_prediction.svg import SvgConfig
from slotseg.training.schedule import TrainConfig

MAX_SAMPLE_COUNT = 100


class VideoInferenceConfig(Config):
    """How a video prediction run is scored."""

    samples: int = Field(5, ge=1, le=MAX_SAMPLE_COUNT)
    """The number of futures that a stochastic model samples for each scored window."""
    lpips: LpipsConfig | None = LpipsConfig()
    """The LPIPS metric. null leaves it out, which saves most of the scoring time."""
    window_batch_size: PositiveInt = 4
    """The number of windows that are scored at once. It also decides which noise each one gets."""

    @model_validator(mode="after")
    def _validate_lpips(self) -> Self:
        if self.lpips and self.lpips.weight:
            raise ValueError("LPIPS is not a video training loss; leave lpips.weight unset")
        return self


class SlotPairLossConfig(Config):
    """The pair loss on each VGG16 layer's attention, with the default model's masks as prior."""

    weight: float = Field(0.1, gt=0)
    """Its weight in the training loss."""
    pair_count: PositiveInt = 384
    """The number of point pairs in each labelled frame."""
    area_exponent: float = Field(0.3, ge=0, le=1)
    """A segment is sampled in proportion to its area to this power. At 1, the floor dominates."""
    near_fraction: float = Field(0.6, ge=0, le=1)
    """The fraction of the pairs whose points are near each other."""
    near_deviation: float = Field(0.15, gt=0)
    """The standard deviation of the offset within a nearby pair. The frame is 2 wide."""
    max_labelled_frames: PositiveInt = 20_000
    """The default model labels about one frame in each window, up to this many."""


class VideoTrainingConfig(Config):
    """How a video prediction model is trained."""

    execution_fields = frozenset({"cache_features"})

    seed: int = 0
    """Decides the initial weights, the data order and the noise."""
    cache_features: bool = True
    """Stores the VGG16 features of all training frames on disk, which is faster on a CPU."""
    reconstructed_frames: PositiveInt | None = None
    """An svg model decodes only this many random frames of each window, which is faster."""
    pair_loss: SlotPairLossConfig | None = None
    """Trains the perceptual slots to be objects."""
    train: TrainConfig = TrainConfig(
        steps=1000, batch_size=24, learning_rate=4e-3, weight_decay=0, muon=True
    )
    """The schedule and the optimiser."""

    @model_validator(mode="after")
    def _validate_schedule(self) -> Self:
        if self.train.select_best_every:
            raise ValueError("video training has no held-out loss; leave select_best_every unset")
        return self


class VideoConfig(Config):
    """A video prediction run."""

    task: Literal["video"] = "video"
    """Selects this method."""
    model: FlowConfig | SvgConfig = Field(SvgConfig(), discriminator="kind")
    """The architecture."""
    inference: VideoInferenceConfig = VideoInferenceConfig()
    """The scoring settings, which do not affect the weights."""
    training: VideoTrainingConfig = VideoTrainingConfig()
    """The training settings."""

    @model_validator(mode="after")
    def _validate_pair_loss(self) -> Self:
        perception = self.model.perception if isinstance(self.model, SvgConfig) else None
        if self.training.pair_loss and not (perception and perception.kind == "slots"):
            raise ValueError("pair_loss needs model.perception.kind=slots")
        return self
