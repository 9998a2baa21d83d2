"""Describes the recipes and their settings, for `slotseg recipes` and the config reference."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from slotseg.core.config import Config

_STANDALONE_RECIPES = {
    "adapt": "Fits the shipped model's scale to images, or trains on motion; discover's default",
    "shipped": "Trains the default instance model from scratch, starting from slot pseudo-labels",
    "quick": "Slots on frozen DINOv2 features with the predictive prior; no decoder",
    "slots-scenes": "Trains the packaged slot model, with the shipped model's masks as its prior",
    "video-scenes": "Trains the packaged video predictor, on generated clips",
    "quick-video": "Flow-based prediction of future frames, sized for a CPU",
}
_METHODS = {
    "predictive-prior": "BO-QSA with the predictive prior",
    "neighbour-prior": "Slots with a canvas decoder and the neighbour-based predictive prior",
    "instance-prior": "Slots with a canvas decoder, and the shipped model's masks as the prior",
    "bo-qsa": "BO-QSA, with pixel reconstruction and no prior",
    "invariant-sa": "Invariant Slot Attention",
    "dinosaur": "DINOSAUR, which reconstructs backbone features",
    "lsd": "Latent Slot Diffusion",
    "stego": "BO-QSA with STEGO's correspondence loss",
    "smooseg": "BO-QSA with SmooSeg's smoothness loss",
    "vqa": "ALOE question answering on frozen slots",
    "svg-lp": "SVG-LP video prediction",
    "vgg-control": "SVG-LP conditioned on pooled VGG features",
    "perceptual-slots": "SVG-LP conditioned on perceptual slots",
    "object-slots": "SVG-LP conditioned on recurrent perceptual slots with the pair loss",
}
_DATASETS = {
    "movi-c": "MOVi-C, at full size",
    "super-clevr": "Super-CLEVR, at full size",
    "ptr": "PTR, at full size",
    "bair": "BAIR, at full size",
    "scenes": "generated scenes",
    "robot": "video of a robot arm",
    "flat": "generated tetrominoes",
}


class Setting(NamedTuple):
    """One leaf of a config.

    Attributes:
        key: The full dotted key.
        value: The value as JSON.
        description: The field's docstring, on one line.
    """

    key: str
    value: str
    description: str


def describe_recipe(name: str) -> str:
    """Returns a one-line description of the built-in recipe `name`."""
    if name in _STANDALONE_RECIPES:
        return _STANDALONE_RECIPES[name]
    dataset, method = name.split("/")
    return f"{_METHODS[method]}; for {_DATASETS[dataset]}"


def list_settings(config: Config, prefix: str = "") -> Iterator[Setting]:
    """Yields every leaf of `config` in declaration order, with `prefix` before each key."""
    values = config.model_dump(mode="json")
    for name, value in config:
        if isinstance(value, Config):
            yield from list_settings(value, f"{prefix}{name}.")
        else:
            description = type(config).model_fields[name].description or ""
            yield Setting(prefix + name, json.dumps(values[name]), " ".join(description.split()))
