"""The recipes of the instance model: the shipped model, its adaptation, and fine-tuning."""

from typing import Any

from slotseg.methods.instance.config import (
    BankRoundConfig,
    InferenceConfig,
    InstanceConfig,
    PseudoLabelConfig,
    RoiCrop,
    TrainingConfig,
    View,
    ViewsConfig,
)
from slotseg.methods.instance.tiling import TileLevel
from slotseg.methods.slots.recipes import build_quick_recipe
from slotseg.training.schedule import TrainConfig

CLASSIFICATION_CROPS = RoiCrop(context=2.2, scale=0.7), RoiCrop(context=5, scale=0.85)
"""For classifying images with few objects. In a crowd, tiles are as good and far quicker."""
# A run that was made for one data set favours accuracy over speed.
_TRAINED_VIEWS = (View(1.5),)

_PHOTO_ROUND: dict[str, Any] = {
    "max_contrast_gain": 1,
    "head.pixel_branch": False,
    "head.auxiliary_heads": False,
    "head.affinity.distance_weight": 1.3,
    "labels.ignore_threshold": 0.02,
    "labels.positive_threshold": 0.1,
    "labels.paste_threshold": 0.35,
    "labels.inference.scale.levels": [],
    "labels.inference.grouping.background_logit": -0.5,
    "labels.inference.grouping.objectness_weight": 2,
    "labels.inference.grouping.iou_power": 1,
    "labels.inference.grouping.prior_weight": 0,
    "labels.inference.grouping.truncation_penalty": 1,
    "labels.inference.grouping.calibration": [1, 0],
    "synthetic_fraction": 0,
    "image_scales": [1, 1, 1, 1.4, 1.8],
    "train.steps": 600,
    "train.batch_size": 16,
    "train.learning_rate": 2e-3,
}
_EARLY_ROUNDS: tuple[dict[str, Any], ...] = (
    _PHOTO_ROUND,
    _PHOTO_ROUND | {"max_images": 800, "labels.inference.views.best": [[1.3, False]]},
    {
        "head.affinity.distance_weight": 1.3,
        "max_images": 1200,
        "labels.inference.views.best": [[1, True], [1.5, False]],
        "synthetic_fraction": 0.5,
        "train.steps": 500,
        "train.batch_size": 8,
    },
)


def build_shipped_config() -> InstanceConfig:
    """Trains the default model from scratch: five rounds of self-training on unlabelled photos."""
    labels = PseudoLabelConfig()
    tiled_scale = labels.inference.scale.replace(levels=(TileLevel(scale=2.7),))
    training = TrainingConfig(
        max_images=None,
        first_labels=build_quick_recipe().apply_overrides({"grouping.distance_weight": 0.05}),
        rounds=4,
        early_rounds=_EARLY_ROUNDS,
        bank_round=BankRoundConfig(),
        labels=labels.replace(inference=labels.inference.replace(scale=tiled_scale)),
        synthetic_fraction=0.45,
        train=TrainConfig(
            steps=1800, batch_size=12, learning_rate=1e-3, weight_decay=0.05, muon=True
        ),
    )
    return InstanceConfig(training=training)


def build_adapt_config() -> InstanceConfig:
    """Fits a scale to still images, or a detector to a fixed camera; the default of `discover`."""
    return InstanceConfig(inference=InferenceConfig(views=ViewsConfig(fast=_TRAINED_VIEWS)))


def build_finetuning_config(base: InstanceConfig) -> InstanceConfig:
    """Returns `base`, the config of the run to start from, with the schedule of `finetune`."""
    training = base.training.replace(
        first_labels=None,
        rounds=1,
        early_rounds=(),
        bank_round=None,
        minutes=2.4,
        max_images=200,
        synthetic_fraction=0.1,
        has_complete_labels=False,
        image_scales=(1.125,),
        train=TrainConfig(steps=2400, max_epochs=8, batch_size=4, learning_rate=1e-3, muon=True),
    )
    return base.replace(training=training)


def build_supervised_inference(base: InferenceConfig) -> InferenceConfig:
    """Returns `base`, adjusted for a model that was fine-tuned on annotations.

    Its masks are accurate enough to be worth larger views, and its objects deserve more
    confidence than the objectness prior gives to unusual ones. It has learned what a whole object
    is, so the penalties on parts and on truncated masks are lower.
    """
    return base.replace(
        use_refiner=True,
        stability_power=0,
        border_weight=1,
        clip_affinity_offset=0,
        best_affinity_offset=0,
        views=base.views.replace(fast=_TRAINED_VIEWS),
        scale=base.scale.replace(target_diameter=3, max_patches=10_000, subject_threshold=0),
        grouping=base.grouping.replace(
            calibration=(0.9, 2.6), background_logit=-0.4, truncation_penalty=0.6
        ),
        merging=base.merging.replace(part_penalty_power=0),
    )
