"""Converts the task "video"."""

from slotseg.runs.migrations.conversion import (
    Migration,
    Settings,
    Tensors,
    add_defaults,
    move_keys,
    rename_tensors,
)
from slotseg.runs.migrations.slots import migrate_grouping_settings

_VIDEO_KEYS = {
    "seed": "training.seed",
    "cache_features": "training.cache_features",
    "train": "training.train",
    "samples": "inference.samples",
    "lpips": "inference.lpips",
    "image_size": "model.image_size",
    "context": "model.context",
    "future": "model.future",
    "whole_frames": "model.whole_frames",
    "model.carried": "model.warped_channels",
    "model.change_gain": "model.difference_gain",
    "model.code": "model.embedding_dim",
    "model.memory": "model.lstm_hidden_dim",
    "model.perception.largest_side": "model.perception.max_grid_size",
}
_VIDEO_TENSORS = {
    "slots.interact": "slots.interaction",
    "slots.to_changes": "slots.to_updates",
    "to_plan": "to_layers",
    "from_draft": "from_composite",
    "cargo": "to_warped_features",
    "arrived": "from_warped_features",
    "touch_up": "refinement_head",
    "encoder.to_code": "encoder.to_embedding",
    "decoder.from_code": "decoder.from_embedding",
    "decoder.brightness": "decoder.output_bias",
    "join": "fusion",
}


def migrate_video_settings(settings: Settings) -> Settings:
    """Converts the settings of a video prediction run."""
    model = settings.get("model")
    if not isinstance(model, dict):
        return settings
    old_defaults: Settings = {"whole_frames": None}
    if model.get("kind") == "mover":
        model["kind"] = "flow"
        old_defaults["model.carried"] = 0
    else:
        old_defaults |= {"model.width": 64, "model.decoder": "pixels"}
    for parent in model, model.get("perception"):
        if isinstance(parent, dict) and isinstance(parent.get("grouping"), dict):
            parent["grouping"] = migrate_grouping_settings(parent["grouping"])
    return move_keys(add_defaults(settings, old_defaults), _VIDEO_KEYS)


def _migrate_video_tensors(tensors: Tensors, _: Settings) -> Tensors:
    return rename_tensors(tensors, _VIDEO_TENSORS)


MIGRATIONS = {
    "video": Migration(migrate_video_settings, _migrate_video_tensors),
}
