"""Overrides that shrink recipes to test size."""

import json
from pathlib import Path

from slotseg.api.methods import load_recipe
from slotseg.backbones.vit import VitConfig
from slotseg.core.config import flatten_settings

# The real backbone, at a resolution and step count that keep a run to a few seconds.
SMALL_SETTINGS = {
    "teacher.patches": 144,
    "grid_size": 10,
    "train.steps": 20,
    "predictor.grid_size": 10,
    "predictor.train.steps": 20,
    "predictor.train.select_best_every": 10,
}
TOY_STEP_COUNT = 3


def format_set_options(settings):
    """Returns the command-line arguments that apply `settings`."""
    return [
        f"--set={key}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for key, value in settings.items()
    ]


def build_toy_settings(name):
    """Returns overrides that shrink the recipe `name` and keep all of its components.

    Every key is spelled out, so that a renamed setting raises an error here and cannot silently
    revert to its full size.
    """
    recipe = load_recipe(name)
    values = flatten_settings(recipe.model_dump())

    def get_value(key, prefix=""):
        return values[recipe.resolve_key(prefix + key)]

    settings = {
        key: TOY_STEP_COUNT for key in values if key.endswith(("train.steps", "train.batch_size"))
    }
    assert recipe.resolve_key("train.steps") in settings
    if name in ("shipped", "adapt"):
        settings |= _shrink_instance_model(name, get_value)
    elif recipe.task == "vqa":
        settings |= {"model.width": 32, "model.layers": 2}
        settings |= _shrink_slot_model(get_value, "slots.")
    elif recipe.task == "slots":
        settings |= _shrink_slot_model(get_value)
    else:
        settings |= _shrink_video_model(get_value)
    settings = {_omit_section(recipe, key): value for key, value in settings.items()}
    recipe.apply_overrides(settings)
    return settings


def _omit_section(recipe, key):
    """Returns the short form of `key`, so that a test's own override of it replaces ours."""
    short_key = key.partition(".")[2]
    is_implied = key.startswith("training.") and recipe.resolve_key(short_key) == key
    return short_key if is_implied else key


def _shrink_slot_model(get_value, prefix=""):
    settings = {
        "teacher.name": VitConfig().name,
        "teacher.patches": 16,
        "mae.model.width": 64,
        "mae.model.layers": 2,
        "mae.model.decoder_width": 32,
        "mae.model.decoder_layers": 2,
        "predictor.model.hidden": 8,
    }
    if get_value("predictor.model.kind", prefix) != "neighbour":
        settings["predictor.model.layers"] = 2

    if get_value("prior.kind", prefix) == "instance":
        settings["prior.input_size"] = 112

    encoder = get_value("encoder.kind", prefix)
    if encoder == "adapter":
        settings["encoder.hidden"] = 8
    else:
        settings |= {"image_size": 32, "pair_loss.image_size": None}
        settings |= {"pair_loss.pairs.count": 64, "pair_loss.stored_count": 96}
    if encoder == "vit":
        settings |= {"encoder.name": "test_vit.r160_in1k", "encoder.pretrained": False}
    elif encoder == "resnet":
        stage_count = len(get_value("encoder.depths", prefix))
        settings |= {"encoder.depths": [1] * stage_count, "encoder.widths": [8] * stage_count}

    decoder = get_value("decoder.kind", prefix)
    if decoder == "features":
        settings |= {"decoder.hidden": 8, "decoder.layers": 2}
    elif decoder == "transformer":
        # One level fewer, since an instance norm of a 1 x 1 grid has no gradient.
        settings["decoder.widths"] = [8] * 5
    elif decoder == "mixture":
        settings["decoder.widths"] = [8] * len(get_value("decoder.widths", prefix))
    elif decoder == "diffusion":
        settings |= {
            "decoder.widths": [8, 8],
            "decoder.layers": 2,
            "decoder.groups": 2,
            "decoder.sampling_steps": 2,
            "decoder.autoencoder.name": None,
            "decoder.autoencoder.widths": [8] * 4,
            "decoder.autoencoder.layers": 2,
            "decoder.autoencoder.groups": 2,
        }
    return {prefix + key: value for key, value in settings.items()}


def _shrink_instance_model(name, get_value):
    inference = {
        "scale.levels": [],
        "scale.max_patches": 300,
        "views.fast": [[0.87, False]],
        "views.least_in_clips": 0.87,
    }
    settings = inference | {f"labels.inference.{key}": value for key, value in inference.items()}
    if name == "adapt":
        # It starts from the shipped weights, so the head keeps its width.
        return settings | {"teacher.patches": 64}
    return (
        settings
        | _shrink_slot_model(get_value, "first_labels.")
        | {
            "teacher.patches": 16,
            "head.width": 4,
            "rounds": 2,
            "bank_round.crop_count": 4,
            "bank_round.labels.inference.scale.max_patches": 300,
            "early_rounds": [{"head.auxiliary_heads": False, "synthetic_fraction": 0}],
        }
    )


def _shrink_video_model(get_value):
    settings = {"image_size": 32, "context": 2, "future": 2, "samples": 2}
    if get_value("model.kind") == "svg":
        return settings | {"model.width": 4}
    return settings | {"model.widths": [8, 8, 8]}
