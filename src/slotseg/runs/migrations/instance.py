"""Converts the task "finder", now "instance", and the stage "motion"."""

import copy
from itertools import chain, repeat
from typing import Any

from slotseg.core.config import flatten_settings
from slotseg.runs.migrations.conversion import (
    Migration,
    Settings,
    add_defaults,
    merge_value,
    move_keys,
    rename_tensors,
)
from slotseg.runs.migrations.slots import migrate_slots_settings

_INSTANCE_DEFAULTS: Settings = {
    "seed": 0,
    "minutes": None,
    "max_images": None,
    "quality": "fast",
    "views": {
        "fast": [[0.93, False]],
        "best": [[1, False], [1.5, True], [2, False]],
        "one_before_tiles": False,
        "least_with_slots": 0.25,
        "least_in_clips": 0.25,
    },
    "scale": {"zooms": [], "least_small": []},
    "merging": {"same_proposal": 0.6, "uncalled": 0.6},
    "most_gain": 1,
    "refine_in_clips": False,
    "model": {
        "affinity": {"outside": 1.3},
        "pixel_detail": False,
        "estimates": False,
        "familiarity": False,
        "frozen_vectors": False,
    },
    "grouping": {
        "confidence": 0.02,
        "background_logit": -0.5,
        "objectness_weight": 2,
        "leniency": 0,
        "doubtful": 0,
        "alternatives": 0,
        "quality_power": 1,
        "familiarity": 0,
        "cut_off": 1,
        "calibration": [1, 0],
    },
    "piles": 0,
    "labels": {
        "quality": "best",
        "zooms": [],
        "to_consider": 0.02,
        "to_learn": 0.1,
        "to_paste": 0.35,
    },
    "zooms": [1, 1, 1, 1.4, 1.8],
}
"""What format 1 implied for absent keys, where that is needed or differs from today's default."""

_INSTANCE_KEYS: dict[str, str | None] = {
    "teacher": "model.teacher",
    "most_gain": "model.max_contrast_gain",
    "model": "model.head",
    "model.falloffs": "model.head.distance_penalties",
    "model.affinity.cosine": "model.head.affinity.cosine_weight",
    "model.affinity.box_iou": "model.head.affinity.box_iou_weight",
    "model.affinity.outside": "model.head.affinity.distance_weight",
    "model.pixel_detail": "model.head.pixel_branch",
    "model.estimates": "model.head.auxiliary_heads",
    "model.familiarity": "model.head.objectness_prior",
    "model.frozen_vectors": "model.head.frozen_embeddings",
    "motion.widths": "model.detector.widths",
    "quality": "inference.quality",
    "views": "inference.views",
    "views.least_with_slots": "inference.views.min_scale_with_slots",
    "grouping": "inference.grouping",
    "grouping.doubtful": "inference.grouping.high_confidence_threshold",
    "grouping.same_object": "inference.grouping.merge_iou_threshold",
    "grouping.too_alike": "inference.grouping.nms_iou_threshold",
    "grouping.most_edge": "inference.grouping.max_border_fraction",
    "grouping.sure_logit": "inference.grouping.logit_clamp",
    "grouping.leniency": "inference.grouping.background_logit_offset",
    "grouping.alternatives": "inference.grouping.alternative_weight",
    "grouping.quality_power": "inference.grouping.iou_power",
    "grouping.familiarity": "inference.grouping.prior_weight",
    "grouping.least_familiar": "inference.grouping.min_prior_score",
    "grouping.cut_off": "inference.grouping.truncation_penalty",
    "scale": "inference.scale",
    "scale.zooms": None,
    "scale.least_small": None,
    "scale.wanted_size": "inference.scale.target_diameter",
    "scale.sure_small": "inference.scale.small_threshold",
    "scale.maybe_small": "inference.scale.tile_threshold",
    "scale.small_to_large": "inference.scale.small_to_large_ratio",
    "scale.clear_small": "inference.scale.trigger_threshold",
    "scale.least_clear": "inference.scale.min_trigger_patches",
    "scale.most_patches": "inference.scale.max_patches",
    "scale.most_enlargement": "inference.scale.max_upscale",
    "scale.tile": "inference.scale.tile_size",
    "scale.overlap": "inference.scale.tile_overlap",
    "merging": "inference.merging",
    "merging.least_free": "inference.merging.min_visible_fraction",
    "merging.same_proposal": "inference.merging.proposal_iou_threshold",
    "merging.same_across_seam": "inference.merging.stitch_iou_threshold",
    "merging.stitched": "inference.merging.stitch_weight",
    "merging.uncalled": "inference.merging.untriggered_weight",
    "merging.whole_to_part": "inference.merging.min_whole_to_part_ratio",
    "merging.part_doubt": "inference.merging.part_penalty_power",
    "close_ups": "inference.roi_crops",
    "refine": "inference.refine",
    "refine_in_clips": "inference.refine_in_clips",
    "refinement": "inference.refinement",
    "seed": "training.seed",
    "minutes": "training.minutes",
    "max_images": "training.max_images",
    "first_labels": "training.first_labels",
    "rounds": "training.rounds",
    "early_rounds": None,
    "labels": None,
    "labels.to_consider": "training.labels.ignore_threshold",
    "labels.to_learn": "training.labels.positive_threshold",
    "labels.to_paste": "training.labels.paste_threshold",
    "piles": "training.synthetic_fraction",
    "zooms": "training.image_scales",
    "backbone_rate": "training.backbone_learning_rate_scale",
    "motion": "training.motion",
    "motion.least_labels": "training.motion.min_observations",
    "train": "training.train",
}

_INSTANCE_TENSORS = {
    "mean": "feature_mean",
    "deviation": "feature_std",
    "familiar": "prior_direction",
    "join": "input_projection",
    "survey": "attention",
    "survey.project": "attention.projection",
    "local": "depthwise_conv",
    "mix": "feed_forward",
    "outputs": "output_projection",
    "detail": "mask_projection",
    "pixel_detail.edges": "pixel_branch.stem",
    "pixel_detail.mix": "pixel_branch.fusion",
    "estimates": "auxiliary_heads",
}
_DETECTOR_TENSORS = {"within": "residuals", "narrow": "projections"}
_CAMERA_TENSORS = {
    "traits": "descriptors",
    "vectors": "embeddings",
    "scene_vectors": "scene_embeddings",
}
# The values that keep the results of inference settings which were stored without these keys.
_ADDED_INFERENCE_DEFAULTS = {
    "use_refiner": False,
    "stability_power": 0,
    "border_weight": 1,
    "clip_affinity_offset": 0,
    "best_affinity_offset": 0,
    "scale.subject_threshold": 0,
    "scale.min_refinement_ratio": 1.3,
    "views.min_scale_for_large": 0.25,
}


def complete_instance_settings(settings: Settings) -> Settings:
    """Returns a copy of format-2 `settings` with the keys that did not exist when stored."""
    defaults = {
        f"{section}.{key}": value
        for section in ("inference", "training.labels.inference")
        for key, value in _ADDED_INFERENCE_DEFAULTS.items()
    }
    settings = add_defaults(settings, defaults)
    _migrate_key_frames(settings.get("inference"))
    return settings


def _migrate_key_frames(inference: Any) -> None:
    """Keeps the results of `inference` settings from before key frames, in place.

    The model then ran on every frame, and `refine_in_clips` was ignored where the refiner ran.
    """
    if not isinstance(inference, dict) or "key_frame_interval" in inference:
        return
    inference["key_frame_interval"] = 1
    grouping = inference.get("grouping")
    has_fixed_count = isinstance(grouping, dict) and grouping.get("slots")
    if inference["use_refiner"] and not has_fixed_count:
        inference["refine_in_clips"] = False
    inference.setdefault("refine_in_clips", True)


def migrate_instance_settings(settings: Settings) -> Settings:
    """Converts the settings of an instance run, with the overrides of its early rounds."""
    migrated = _migrate_instance_round(settings)
    last_round = flatten_settings(migrated)
    early_rounds = []
    for overrides in settings.get("early_rounds", []):
        round_settings = copy.deepcopy(settings)
        for key, value in overrides.items():
            merge_value(round_settings, key.split("."), value)
        values = flatten_settings(_migrate_instance_round(round_settings))
        early_rounds.append(
            {key: value for key, value in values.items() if last_round.get(key) != value}
        )
    migrated["training"]["early_rounds"] = early_rounds
    return migrated


def _migrate_instance_round(settings: Settings) -> Settings:
    complete = {"finder": copy.deepcopy(_INSTANCE_DEFAULTS)}
    merge_value(complete, ["finder"], copy.deepcopy(settings))
    old = complete["finder"]
    migrated = move_keys(old, _INSTANCE_KEYS)
    migrated["task"] = "instance"
    inference, training = migrated["inference"], migrated["training"]
    thresholds = chain(old["scale"]["least_small"], repeat(0))
    inference["scale"]["levels"] = [
        {"scale": scale, "min_small_probability": threshold}
        for scale, threshold in zip(old["scale"]["zooms"], thresholds, strict=False)
    ]
    # Format 1 made pseudo-labels with the run's own inference settings, but for these.
    labelling = copy.deepcopy(inference)
    labelling |= {"quality": old["labels"]["quality"], "refine": True, "roi_crops": []}
    labelling["views"]["one_before_tiles"] = False
    labelling["scale"]["levels"] = [{"scale": scale} for scale in old["labels"]["zooms"]]
    training["labels"]["inference"] = labelling
    if training.get("first_labels"):
        training["first_labels"] = migrate_slots_settings(training["first_labels"])
    return migrated


MIGRATIONS = {
    "finder": Migration(
        migrate_settings=migrate_instance_settings,
        migrate_tensors=lambda tensors, _: rename_tensors(tensors, _INSTANCE_TENSORS),
    ),
    "motion": Migration(
        migrate_settings=lambda settings: move_keys(
            settings, {"widths": None, "least_labels": "min_observations"}
        ),
        migrate_tensors=lambda tensors, _: rename_tensors(tensors, _DETECTOR_TENSORS),
        tensor_records={
            "cameras": ("cameras", lambda tensors: rename_tensors(tensors, _CAMERA_TENSORS))
        },
    ),
}
