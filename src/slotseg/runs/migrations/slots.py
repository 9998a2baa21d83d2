"""Converts the task "slots", and the stages "predictor", "mae" and "basis"."""

import re

from slotseg.runs.migrations.conversion import (
    Migration,
    Settings,
    Tensors,
    add_defaults,
    move_keys,
    rename_tensors,
)

_SLOT_SECTIONS = {
    "model": ("image_size", "encoder", "grouping", "decoder", "branch", "teacher", "basis"),
    "inference": ("mask", "temporal_prior", "refinement"),
    "training": (
        "seed",
        "minutes",
        "max_images",
        "cache_features",
        "prior",
        "lpips",
        "mae",
        "predictor",
        "autoencoder_train",
        "train",
    ),
}
_SLOT_KEYS = {
    "grid_side": "training.grid_size",
    "encoder.rate_scale": "model.encoder.learning_rate_scale",
    "decoder.error": "model.decoder.loss",
    "decoder.linear_places": "model.decoder.linear_positions",
    "decoder.texture_scales": "model.decoder.texture_settings",
    "basis.smoothing.reach": "model.basis.smoothing.distance_scale",
    "temporal_prior.reach": "inference.temporal_prior.distance_scale",
    "temporal_prior.new_below": "inference.temporal_prior.min_similarity",
    "prior.weight": "training.pair_loss.weight",
    "prior.pairs": "training.pair_loss.pairs",
} | {name: f"{section}.{name}" for section, names in _SLOT_SECTIONS.items() for name in names}
_GROUPING_KEYS = {
    "linear_places": "linear_positions",
    "frames": "pose",
    "nearness": "spatial_prior_weight",
    "start_scale": "initial_scale",
    "seeding.most_regions": "seeding.max_regions",
    "seeding.rounds": "seeding.iterations",
}
_SLOT_COMPONENT_DEFAULTS: dict[tuple[str, str], Settings] = {
    ("encoder", "resnet"): {"pooling": True, "norm_groups": None},
    ("encoder", "vit"): {"rate_scale": 0.1},
    ("decoder", "mixture"): {"block": "plain", "initial_grid": "broadcast"},
    ("decoder", "transformer"): {"block": "plain"},
    ("decoder", "diffusion"): {"beta_schedule": "scaled_linear"},
}
_SLOT_TENSOR_PATTERNS = {
    r"^(encoder\.stages\.\d+\.\d+)\.bn": r"\1.norm",
    r"^(branch\.upsample|decoder\.blocks)\.(\d+)\.1\.": r"\1.\2.0.",
    r"^decoder\.start$": "decoder.initial_grid",
    r"^decoder\.plain\.": "decoder.base.",
    r"^decoder\.(to|from)_code\.": r"decoder.\1_embedding.",
}


def migrate_grouping_settings(settings: Settings) -> Settings:
    """Converts the settings of slot attention, or of seeded slots."""
    return move_keys(settings, _GROUPING_KEYS)


def migrate_slots_settings(settings: Settings) -> Settings:
    """Converts the settings of a slot run, also where another task's settings nest them."""
    settings = add_defaults(settings, {"max_images": None})
    for (role, kind), defaults in _SLOT_COMPONENT_DEFAULTS.items():
        if settings.get(role, {}).get("kind") == kind:
            settings[role] = defaults | settings[role]
    converters = {
        "grouping": migrate_grouping_settings,
        "decoder": _migrate_decoder_settings,
        "branch": _migrate_branch_settings,
        "predictor": _migrate_predictor_settings,
    }
    for name, convert in converters.items():
        if settings.get(name) is not None:
            settings[name] = convert(settings[name])
    settings = move_keys(settings, _SLOT_KEYS)
    model = settings.get("model", {})
    pair_loss = settings["training"].setdefault("pair_loss", {})
    pair_loss["masks"] = "branch" if model.get("branch") else "attention"
    pairs = pair_loss.get("pairs")
    if model.get("image_size") and pairs:
        # Such a model now trains on stored pairs, which are never dense.
        count = pairs["count"] ** 2 if pairs["dense"] else pairs["count"]
        pair_loss["pairs"] = {"count": min(count, 1024), "dense": False}
    return settings


def _migrate_decoder_settings(settings: Settings) -> Settings:
    if settings.get("kind") == "transformer":
        settings["heads"] = [settings.get("heads", 4)] * settings.pop("attentions", 4)
        settings.setdefault("widths", [512, 512, 256, 128, 64, 32])
    if settings.get("kind") == "diffusion":
        settings["position_encoding"] = "input" if settings.pop("places", False) else "none"
    return settings


def _migrate_branch_settings(settings: Settings) -> Settings:
    temperature = settings.pop("temperature", None)
    if temperature is None:
        return settings | {"features": "encoder", "logits": "unscaled"}
    return settings | {"features": "encoder", "logits": "cosine", "temperature": temperature}


def _migrate_predictor_settings(settings: Settings) -> Settings:
    if settings.get("model", {}).get("kind") in ("mlp", "modulated"):
        settings = add_defaults(settings, {"model.weighted": False})
    return move_keys(settings, {"grid_side": "grid_size", "model.reach": "model.distance_scale"})


def _migrate_slot_tensors(tensors: Tensors, settings: Settings) -> Tensors:
    migrated = {}
    for key, tensor in tensors.items():
        for pattern, replacement in _SLOT_TENSOR_PATTERNS.items():
            key = re.sub(pattern, replacement, key)
        migrated[key] = tensor
    return migrated


def _migrate_basis_tensors(tensors: Tensors, settings: Settings) -> Tensors:
    renames = {"meaning": "semantic_components", "appearance": "appearance_components"}
    return rename_tensors(tensors, renames)


def _migrate_mae_tensors(tensors: Tensors, settings: Settings) -> Tensors:
    renames = {"hidden_token": "mask_token", "decoder_places": "decoder_positions"}
    return rename_tensors(tensors, renames)


MIGRATIONS = {
    "slots": Migration(migrate_slots_settings, _migrate_slot_tensors),
    "predictor": Migration(migrate_settings=_migrate_predictor_settings),
    "basis": Migration(migrate_tensors=_migrate_basis_tensors),
    "mae": Migration(migrate_tensors=_migrate_mae_tensors),
}
