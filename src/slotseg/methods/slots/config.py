"""The settings of a slot run."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from slotseg.core.config import Config
from slotseg.core.errors import SlotsegError, format_option
from slotseg.layers.lpips import LpipsConfig
from slotseg.methods.slots.components import AnyPriorConfig
from slotseg.methods.slots.model import MaskType, SlotModelConfig
from slotseg.methods.slots.priors.pairs import PairsConfig
from slotseg.methods.slots.priors.threshold import ThresholdPriorConfig
from slotseg.methods.slots.temporal_prior import TemporalPriorConfig
from slotseg.methods.slots.training.pixel_tasks import MaeStageConfig
from slotseg.methods.slots.training.predictor_task import PredictorStageConfig
from slotseg.postprocess.refinement import RefinementConfig
from slotseg.training.schedule import TrainConfig


class PairLossConfig(Config):
    """The pair term of the paper's Equation 6. It is the same for every prior."""

    weight: float = Field(1.0, gt=0)
    """The weight of the term."""
    final_scale: float = Field(1.0, ge=0)
    """Multiplies the weight after `final_from`. Reconstruction then tightens the masks."""
    final_from: float = Field(0.5, ge=0, le=1)
    """The fraction of the steps after which `final_scale` applies."""
    masks: MaskType = "attention"
    """The masks that the term trains."""
    pairs: PairsConfig = PairsConfig(count=256, dense=True)
    """The pairs of each image in one step."""
    stored_count: int = Field(3072, ge=2, le=65536)
    """The pairs of each image that are scored before training, if the model has an image_size."""
    image_size: int | None = Field(None, ge=16, le=2048)
    """The size at which the prior sees the images. By default, the model's image_size."""


class SlotInferenceConfig(Config):
    """The settings that change masks without changing weights."""

    mask: MaskType = "attention"
    """The masks that are written and scored."""
    temporal_prior: TemporalPriorConfig = TemporalPriorConfig()
    """Propagates the adapter's masks between the frames of a clip."""
    refinement: RefinementConfig = RefinementConfig()
    """The refinement of masks along the image's colours, at full resolution."""
    always_refine: bool = False
    """Refines the masks of every encoder. By default, only the adapter's are refined."""


class SlotTrainingConfig(Config):
    """The data, losses and stages of a slot run. The defaults are those of `quick`."""

    seed: int = 0
    """Seeds the initial weights, the data order and all noise."""
    minutes: float | None = Field(None, gt=0)
    """A time budget for the predictor and the slots, which replaces their step counts."""
    max_images: int | None = Field(400, ge=1)
    """A larger input is subsampled to this many evenly spaced images."""
    grid_size: int = Field(16, ge=2)
    """With the adapter, a step subsamples each image's patches to a grid of this size."""
    cache_features: bool = True
    """Stores the teacher's features, instead of computing them for each batch."""
    mirror: bool = False
    """Mirrors half of the training images horizontally, with their stored pairs."""
    prior: AnyPriorConfig = ThresholdPriorConfig()
    """Gives each pair of points a signed weight."""
    pair_loss: PairLossConfig = PairLossConfig()
    """Applies the prior's weights to the masks."""
    lpips: LpipsConfig = LpipsConfig()
    """The perceptual reconstruction loss."""
    lpips_fraction: float = Field(1.0, gt=0, le=1)
    """The fraction of each batch on which the LPIPS loss is computed."""
    mae: MaeStageConfig = MaeStageConfig()
    """The stage that trains the teacher, if teacher.kind is mae."""
    predictor: PredictorStageConfig = PredictorStageConfig()
    """The stage that trains the feature predictor of the predictive prior."""
    autoencoder_train: TrainConfig = TrainConfig(steps=50_000, batch_size=32, learning_rate=2e-4)
    """The schedule of LSD's autoencoder, if it is trained as a stage."""
    train: TrainConfig = TrainConfig(
        steps=300, max_epochs=40, batch_size=8, learning_rate=2.5e-4, weight_decay=0.1
    )
    """The schedule of the slot model."""

    @model_validator(mode="after")
    def _validate_schedules(self) -> Self:
        for schedule in self.train, self.mae.train, self.autoencoder_train:
            if schedule.select_best_every:
                raise ValueError("only the predictor holds images out; unset select_best_every")
        return self


class SlotsConfig(Config):
    """A slot run. The defaults are the `quick` recipe."""

    task: Literal["slots"] = "slots"
    """Selects the method."""
    model: SlotModelConfig = SlotModelConfig()
    """The network."""
    inference: SlotInferenceConfig = SlotInferenceConfig()
    """The settings of segmentation."""
    training: SlotTrainingConfig = SlotTrainingConfig()
    """The settings of training."""

    @model_validator(mode="after")
    def _validate_losses(self) -> Self:
        model, training = self.model, self.training
        has_prior = training.prior.kind != "none"
        if not has_prior and model.decoder.kind == "none":
            raise ValueError(
                "with no prior, only a decoder gives a loss; set decoder.kind=features"
            )
        if not has_prior and model.branch:
            raise ValueError("only a prior trains the branch; set branch=null and mask=decoder")
        if not model.has_masks(self.inference.mask):
            raise ValueError(f"mask is {self.inference.mask!r}, which the model does not have")
        pair_masks = training.pair_loss.masks
        if has_prior and not model.has_masks(pair_masks):
            raise ValueError(f"pair_loss.masks is {pair_masks!r}, which the model does not have")
        renders_in_training = model.decoder.generates_images and model.decoder.kind != "diffusion"
        if training.lpips.weight and not renders_in_training:
            raise ValueError("lpips.weight needs the mixture or the transformer decoder")
        if training.mirror and not renders_in_training:
            raise ValueError("mirror needs the mixture or the transformer decoder")
        return self

    @model_validator(mode="after")
    def _validate_image_size(self) -> Self:
        model, training = self.model, self.training
        if model.image_size is None:
            if model.teacher.kind == "mae" or not training.cache_features:
                raise ValueError("the adapter needs a pretrained teacher and cached features")
            if training.predictor.grid_size is None:
                raise ValueError("without an image_size, predictor.grid_size must be set")
            if training.prior.needs_images:
                raise ValueError(f"the {training.prior.kind} prior needs an image_size")
            return self
        if model.teacher.kind == "mae" and self.prior_image_size % training.mae.model.patch_size:
            raise ValueError("mae.model.patch_size must divide the image size")
        pair_loss = training.pair_loss
        if training.prior.kind != "none" and pair_loss.pairs.dense:
            raise ValueError(
                "with an image_size, pairs are stored; set pair_loss.pairs.dense=false"
            )
        if pair_loss.pairs.count > pair_loss.stored_count:
            raise ValueError("pair_loss.pairs.count must not exceed pair_loss.stored_count")
        return self

    @property
    def prior_image_size(self) -> int:
        """The size at which the teacher and the prior see images; 0 if images keep their shape."""
        if self.model.image_size is None:
            return 0
        return self.training.pair_loss.image_size or self.model.image_size

    @property
    def needs_teacher(self) -> bool:
        """Whether training reads the teacher's features."""
        return self.model.reads_teacher or self.training.prior.needs_teacher

    def apply_inference_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Applies a user's settings to a trained run.

        Args:
            overrides: Dotted keys and their values.

        Raises:
            SlotsegError: If a key is unknown, or asks for what the trained model cannot give.
        """
        if "quality" in overrides:
            raise SlotsegError(
                f"This run has one quality only. Leave out {format_option('quality')}."
            )
        config = self.apply_overrides(overrides)
        grouping = self.model.grouping
        if config.model.grouping.slots != grouping.slots and grouping.kind != "seeded":
            raise SlotsegError(
                f"This run learned {grouping.slots} slots, and cannot change their number. "
                f"Leave out {format_option('slots')}."
            )
        return config
