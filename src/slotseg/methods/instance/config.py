"""The settings of the instance model, in three sections: model, inference and training."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from slotseg.backbones.vit import VitConfig
from slotseg.core.config import Config
from slotseg.methods.instance.head import HeadConfig
from slotseg.methods.instance.merging import MergeConfig
from slotseg.methods.instance.motion.detector import DetectorConfig
from slotseg.methods.instance.nms import GroupingConfig
from slotseg.methods.instance.template_matching import TEMPLATE_SIZE
from slotseg.methods.instance.tiling import ScaleConfig
from slotseg.methods.slots.config import SlotsConfig
from slotseg.postprocess.refinement import RefinementConfig
from slotseg.training.schedule import TrainConfig

ViewScale = Annotated[float, Field(ge=0.25, le=4)]
"""A resolution, relative to an image of `teacher.patches` patches."""
_TEMPLATE_LENGTH = 2 * TEMPLATE_SIZE**2 * 4 // 3


class ModelConfig(Config):
    """The networks."""

    teacher: VitConfig = VitConfig(patches=256)
    """The frozen backbone. A view of scale 1 has `patches` patches."""
    head: HeadConfig = HeadConfig()
    """The trainable head."""
    max_contrast_gain: float = Field(5, ge=1, le=32)
    """The largest factor by which the contrast of a low-contrast input is stretched."""
    detector: DetectorConfig = DetectorConfig()
    """The moving-object detector that `discover` trains on the video of a fixed camera."""

    @model_validator(mode="after")
    def _require_pretrained_backbone(self) -> Self:
        if self.teacher.kind != "pretrained":
            raise ValueError("the instance model needs a pretrained backbone")
        return self


class View(NamedTuple):
    """One test-time view of the whole image."""

    scale: ViewScale
    is_mirrored: bool = False


class ViewsConfig(Config):
    """The views that the global pass averages. The last is the largest, and is not mirrored."""

    fast: tuple[View, ...] = Field((View(0.87),), min_length=1)
    """The scale and mirroring of each view at the `fast` quality."""
    best: tuple[View, ...] = Field((View(1), View(1.5, True), View(2)), min_length=1)
    """The scale and mirroring of each view at the `best` quality."""
    one_before_tiles: bool = True
    """Whether `best` uses only its last view when `scale.levels` follow."""
    min_scale_with_slots: ViewScale = 1.15
    """The minimum scale with a fixed slot count, which includes low-confidence objects."""
    min_scale_for_large: ViewScale = 1.2
    """The minimum scale for images of 700 px or more, where the pass is less of the total cost."""
    least_in_clips: ViewScale = 1.3
    """The minimum scale for tracked frames, where coarse masks flicker and break tracks."""


class RoiCrop(NamedTuple):
    """One crop from which an object's embedding is pooled."""

    context: Annotated[float, Field(ge=1)]
    """The crop's side, relative to the object's."""
    scale: ViewScale


class ExampleObject(Config):
    """An object that the results must resemble. The `examples` option computes it from a box."""

    box_size: tuple[PositiveInt, PositiveInt]
    """Its width and height, in pixels."""
    diameter: float = Field(gt=0)
    """That of a disc of its area, in pixels."""
    embedding: tuple[float, ...]
    """Its unit embedding."""
    template: str = Field(
        pattern="^[A-Za-z0-9+/]*$", min_length=_TEMPLATE_LENGTH, max_length=_TEMPLATE_LENGTH
    )
    """Its grey levels and mask, as `template_matching.extract_template` gives them, in Base64."""


class InferenceConfig(Config):
    """How a trained model is applied. Training never reads a run's `inference` section."""

    quality: Literal["fast", "best"] = "fast"
    """`best` uses larger views and adds the tiled passes of `scale.levels`."""
    views: ViewsConfig = ViewsConfig()
    """The test-time scales of the global pass."""
    grouping: GroupingConfig = GroupingConfig()
    """Scoring and NMS within one forward pass."""
    scale: ScaleConfig = ScaleConfig()
    """The tiled passes."""
    merging: MergeConfig = MergeConfig()
    """How the masks of all passes are combined."""
    examples: tuple[ExampleObject, ...] = ()
    """If given, only objects that resemble one of these are found. They replace `scale.size`."""
    roi_crops: tuple[RoiCrop, ...] = ()
    """If given, each object's embedding is pooled from these crops around it."""
    use_refiner: bool = True
    """Whether the learned mask refiner redraws each outline. A fixed slot count turns it off."""
    stability_power: float = Field(1.5, ge=0)
    """How strongly an unstable outline lowers a confidence, in a still image of a crowd."""
    border_weight: float = Field(0.6, gt=0, le=1)
    """How much confidence the image's border leaves an object that it cuts, unless in a crowd."""
    refine: bool = False
    """Whether the global pass's boundaries are snapped to colour edges, before that."""
    refine_in_clips: bool = False
    """The same, for tracked frames."""
    refinement: RefinementConfig = RefinementConfig()
    """The settings of that refinement."""
    clip_affinity_offset: float = -1.25
    """Added to the affinity logits of tracked frames. Below 0, it separates adjacent objects."""
    best_affinity_offset: float = -1
    """The same for still images at `best`, unless small objects called for the tiled pass."""
    key_frame_interval: int = Field(4, ge=1, le=30)
    """In a video, the model runs on every this many frames, and masks are propagated between."""


# What the packaged weights' pseudo-labels were made with, and their thresholds were chosen for.
_LABELLING = InferenceConfig(
    grouping=GroupingConfig(calibration=(0.9, 1.5), alternative_weight=0.08),
    scale=ScaleConfig(target_diameter=2.2, min_refinement_ratio=1.3),
    stability_power=0,
    border_weight=1,
    clip_affinity_offset=0,
    best_affinity_offset=0,
)


class PseudoLabelConfig(Config):
    """How a model labels the images that the next one is trained on."""

    inference: InferenceConfig = _LABELLING.replace(
        quality="best",
        views=ViewsConfig(one_before_tiles=False),
        scale=_LABELLING.scale.replace(levels=()),
        use_refiner=False,
        refine=True,
        refine_in_clips=True,
    )
    """The inference that gives the labels. The thresholds below replace its own."""
    ignore_threshold: float = Field(0.25, gt=0, le=1)
    """Objects below this confidence are labelled as background."""
    positive_threshold: float = Field(0.55, gt=0, le=1)
    """Objects from this confidence on are labelled as objects. Those between are ignored."""
    paste_threshold: float = Field(0.8, gt=0, le=1)
    """Objects from this confidence on are used for copy-paste augmentation."""


class MotionConfig(Config):
    """How the moving-object detector is trained."""

    train: TrainConfig = TrainConfig(
        steps=1500, batch_size=8, learning_rate=1e-2, weight_decay=0.05, muon=True
    )
    """Its schedule. With 0 steps, no detector is trained."""
    min_observations: int = Field(30, ge=1)
    """The number of observations of isolated moving objects that training needs."""


class BankRoundConfig(Config):
    """A last round with frozen transformer blocks, on a bank of images that are encoded once."""

    max_images: int = Field(800, ge=1)
    """The number of evenly spaced images that are pseudo-labelled for it."""
    labels: PseudoLabelConfig = PseudoLabelConfig(
        inference=_LABELLING.replace(views=ViewsConfig(fast=(View(1.7),))),
        ignore_threshold=0.15,
    )
    """How the model of the earlier rounds labels them."""
    crop_count: int = Field(3600, ge=1)
    """The number of images in the bank. Each takes about a megabyte of memory."""
    synthetic_fraction: float = Field(0.66, ge=0, le=1)
    """The fraction of them that show synthetic instances."""
    hard_fraction: float = Field(0.74, ge=0, le=1)
    """The fraction of those that show terrain, translucent objects, rows or assemblies."""
    train: TrainConfig = TrainConfig(
        steps=1200, batch_size=8, learning_rate=8e-4, weight_decay=0.05, muon=True
    )
    """Its schedule."""
    update_fraction: float = Field(0.65, gt=0, le=1)
    """The fraction of its change to the weights that is kept, against forgetting."""


class TrainingConfig(Config):
    """Training. Without `first_labels`, `discover` reads only the first three and `motion`."""

    seed: int = 0
    """The seed of the initial weights, the data order and the augmentation."""
    minutes: float | None = Field(None, gt=0)
    """A time budget for the training steps of all rounds, which replaces their count."""
    max_images: int | None = Field(64, ge=1)
    """A larger input is subsampled to this many evenly spaced images."""
    first_labels: SlotsConfig | None = None
    """A slot model that labels the first round. Without one, the shipped weights are kept."""
    rounds: PositiveInt = 1
    """The number of rounds of labelling and training."""
    early_rounds: tuple[dict[str, Any], ...] = ()
    """For each round but the last, the settings in which it differs from the last."""
    bank_round: BankRoundConfig | None = None
    """A further round after those, and after the objectness prior is fitted."""
    labels: PseudoLabelConfig = PseudoLabelConfig()
    """The pseudo-labels that a round's model gives to the next round."""
    has_complete_labels: bool = False
    """For `finetune`: whether every object is annotated, so that no image counts as partly so."""
    synthetic_fraction: float = Field(0.2, ge=0, le=1)
    """The fraction of the training images that show synthetic instances."""
    image_scales: tuple[Annotated[float, Field(ge=0.5, le=4)], ...] = Field(
        (1, 1, 1, 1.5), min_length=1
    )
    """Each step draws one of these scales. Larger images come in smaller batches.

    `finetune` uses only the largest.
    """
    backbone_learning_rate_scale: float = Field(0.04, gt=0)
    """The factor on the learning rate of the tuned backbone blocks, which `finetune` freezes."""
    motion: MotionConfig = MotionConfig()
    """The training of the moving-object detector."""
    train: TrainConfig = TrainConfig(
        steps=80, max_epochs=15, batch_size=8, learning_rate=3e-4, muon=True, select_best_every=40
    )
    """The schedule of one round."""

    @model_validator(mode="after")
    def _require_adapter_encoder(self) -> Self:
        if self.first_labels and self.first_labels.model.encoder.kind != "adapter":
            raise ValueError("first_labels needs the adapter as its encoder")
        return self


class InstanceConfig(Config):
    """All settings of a run of the instance model."""

    task: Literal["instance"] = "instance"
    """The method that the config belongs to."""
    model: ModelConfig = ModelConfig()
    """The networks."""
    inference: InferenceConfig = InferenceConfig()
    """How the trained model is applied."""
    training: TrainingConfig = TrainingConfig()
    """How it is trained."""

    def resolve_round(self, round_number: int) -> Self:
        """Returns the config of one self-training round. `round_number` counts from 1."""
        early_rounds = self.training.early_rounds[: self.training.rounds - 1]
        if round_number > len(early_rounds):
            return self
        return self.apply_overrides(early_rounds[round_number - 1])
