"""`quick`, and every row of the Predictive Prior paper: a data set's base, changed by a method."""

from collections.abc import Callable
from typing import Any

from slotseg.methods.slots.config import SlotsConfig

Overrides = dict[str, Any]

_DINO = "vit_small_patch8_224.dino"
_SHORT_SCHEDULE: Overrides = {"batch_size": 8, "learning_rate": 3e-3, "muon": True}


def build_quick_recipe() -> SlotsConfig:
    """Seeded slots on frozen DINOv2 features, with our neighbour predictor. It takes minutes."""
    return SlotsConfig()


def _build_paper_recipe(overrides: Overrides) -> SlotsConfig:
    """Returns what the paper's three data sets share, with one data set's `overrides`."""
    predictor_schedule = {
        "steps": 100_000,
        "batch_size": 48,
        "learning_rate": 1e-4,
        "select_best_every": 1000,
    }
    shared = {
        "branch": {},
        "basis": {"raw": True, "appearance_channels": 2},
        "mask": "decoder",
        "max_images": None,
        "cache_features": False,
        "pair_loss": {"masks": "branch", "pairs": {"count": 400}},
        "lpips": {"weight": 1},
        "predictor": {"model": {"kind": "additive"}, "train": predictor_schedule},
    }
    return SlotsConfig().apply_overrides(shared | overrides)


def build_movi_c_recipe() -> SlotsConfig:
    """The paper's model for MOVi-C: a fine-tuned DINO encoder and the transformer decoder."""
    return _build_paper_recipe(
        {
            "image_size": 224,
            "encoder": {"kind": "vit"},
            "grouping": {"kind": "bo-qsa", "width": 128},
            "decoder": {"kind": "transformer"},
            "teacher": {"name": _DINO, "patches": 784, "layers": ["keys"]},
            "prior": {"kind": "predictive", "threshold": 0.3, "slope": 10},
            "train": {"steps": 438_000, "batch_size": 64, "learning_rate": 1e-4},
        }
    )


def _build_rendered_recipe(slot_count: int) -> SlotsConfig:
    return _build_paper_recipe(
        {
            "image_size": 128,
            "encoder": {"kind": "resnet"},
            "grouping": {"kind": "bo-qsa", "slots": slot_count},
            "decoder": {"kind": "mixture"},
            "teacher": {"kind": "mae", "patches": 256, "layers": ["keys"]},
            "prior": {"kind": "predictive", "threshold": 0.9, "slope": 30},
            "train": {"steps": 250_000, "batch_size": 128, "learning_rate": 1e-4},
        }
    )


def build_super_clevr_recipe() -> SlotsConfig:
    """The paper's model for Super-CLEVR: ResNet-34, the mixture decoder and an MAE teacher."""
    return _build_rendered_recipe(slot_count=11)


def build_ptr_recipe() -> SlotsConfig:
    """The paper's model for PTR: that for Super-CLEVR, with 7 slots."""
    # The authors train this predictor for 1,000 epochs of 52,000 images.
    predictor_steps = 1000 * 52_000 // 48
    recipe = _build_rendered_recipe(slot_count=7)
    return recipe.apply_overrides({"predictor.train.steps": predictor_steps})


_NARROW_MODEL: Overrides = {
    "encoder.norm_groups": None,
    "grouping.noise": 0,
    "decoder.block": "plain",
    "decoder.initial_grid": "broadcast",
    "decoder.loss": "rms",
    "lpips.weight": 0,
    "cache_features": True,
}


def build_scenes_recipe() -> SlotsConfig:
    """The Super-CLEVR model, narrowed for generated scenes on a CPU."""
    predictor_schedule = {"steps": 4000, "batch_size": 16, "learning_rate": 4e-3}
    return build_super_clevr_recipe().apply_overrides(
        _NARROW_MODEL
        | {
            "image_size": 48,
            "encoder.depths": [1, 1, 1],
            "encoder.widths": [64, 64, 64],
            "decoder.widths": [48, 32, 16, 16],
            "branch": {
                "width": 32,
                "features": "encoder",
                "logits": "cosine",
                "from_attention": True,
                "weight": 0.12,
            },
            "teacher": {"patches": 400, "layers": ["tokens", "keys"]},
            "basis": {"channels": 48, "appearance_channels": 64, "votes": 3},
            "prior": {"kind": "predictive", "joined": 0.4},
            "pair_loss": {
                "weight": 0.2,
                "masks": "branch",
                "pairs": {"count": 1024, "near_fraction": 0.5},
                "image_size": 128,
            },
            "predictor.model.hidden": 128,
            "predictor.model.pairs": {"count": 256, "near_fraction": 0.5},
            "predictor.train": _SHORT_SCHEDULE | predictor_schedule | {"select_best_every": 1000},
            "mae.model": {"width": 128, "layers": 4, "decoder_width": 64, "decoder_layers": 1},
            "mae.train": _SHORT_SCHEDULE
            | {"steps": 3000, "batch_size": 16, "learning_rate": 1.5e-3},
            "autoencoder_train": _SHORT_SCHEDULE | {"steps": 600},
            "train": _SHORT_SCHEDULE | {"steps": 6000, "batch_size": 4, "learning_rate": 2e-3},
        }
    )


def build_flat_recipe() -> SlotsConfig:
    """The Super-CLEVR model, shrunk for three tetrominoes."""
    return build_super_clevr_recipe().apply_overrides(
        _NARROW_MODEL
        | {
            "image_size": 32,
            "encoder.depths": [1],
            "encoder.widths": [64],
            "decoder.widths": [64, 32, 16],
            "grouping.slots": 4,
            "train": {"steps": 3000, "batch_size": 16, "learning_rate": 6e-3, "muon": True},
        }
    )


_NO_PRIOR: Overrides = {"prior.kind": "none", "branch": None}


def _get_invariant_overrides(base: SlotsConfig) -> Overrides:
    overrides = _NO_PRIOR | {"grouping.kind": "invariant", "grouping.linear_positions": True}
    if base.model.decoder.kind == "mixture":
        overrides |= {"decoder.initial_grid": "broadcast", "decoder.linear_positions": True}
    return overrides


_DINOSAUR: Overrides = _NO_PRIOR | {
    "decoder": {"kind": "features", "hidden": 1024, "layers": 3},
    "teacher": {"name": _DINO, "patches": 784, "layers": ["tokens"]},
    "basis": {"channels": 384, "appearance_channels": 2, "variance_cap": 1},
    "lpips.weight": 0,
}
_LSD: Overrides = _NO_PRIOR | {
    "image_size": 256,
    "decoder": {"kind": "diffusion"},
    "mask": "attention",
    "lpips.weight": 0,
}

DATASETS: dict[str, Callable[[], SlotsConfig]] = {
    "movi-c": build_movi_c_recipe,
    "super-clevr": build_super_clevr_recipe,
    "ptr": build_ptr_recipe,
    "scenes": build_scenes_recipe,
    "flat": build_flat_recipe,
}
METHODS: dict[str, Callable[[SlotsConfig], Overrides]] = {
    "predictive-prior": lambda base: {},
    "bo-qsa": lambda base: _NO_PRIOR,
    "invariant-sa": _get_invariant_overrides,
    "dinosaur": lambda base: _DINOSAUR,
    "lsd": lambda base: _LSD,
    "stego": lambda base: {"prior": {"kind": "centred", "shift": 0.18}},
    "smooseg": lambda base: {"prior": {"kind": "centred", "shift": -0.02}},
}

CANVAS_DECODER: Overrides = {
    "image_size": 64,
    "decoder.widths": [64, 96, 64, 32],
    "decoder.canvas": 3,
    "decoder.texture": 96,
    "grouping.width": 96,
    "grouping.pose": True,
    "grouping.canvas": 6,
    "train.batch_size": 8,
    "train.learning_rate": 3e-3,
}
"""Our decoder. It learns objects in few steps, but without a prior it learns tiles as readily."""

_SMALL_INVARIANT: Overrides = {"grouping.width": 32, "grouping.scale_range": [0.06, 2]}
_SMALL_LSD: Overrides = {
    "image_size": 64,
    "decoder.widths": [48],
    "decoder.layers": 1,
    "decoder.groups": 4,
    "decoder.sampling_steps": 20,
    "decoder.target": "v_prediction",
}
_SMALL_SCALE_OVERRIDES: dict[str, dict[str, Overrides]] = {
    "scenes": {
        "neighbour-prior": CANVAS_DECODER
        | {
            "teacher.patches": 256,
            "basis.channels": 128,
            "branch.logits": "unscaled",
            "branch.weight": 0.1,
            "prior.joined": 0.38,
            "pair_loss.weight": 0.15,
            "predictor": {},
            "train.steps": 2000,
        },
        "invariant-sa": _SMALL_INVARIANT,
        "dinosaur": {
            "decoder.hidden": 64,
            "teacher": {"patches": 256, "layers": ["tokens"]},
            "basis.channels": 128,
        },
        "lsd": _SMALL_LSD,
        "stego": {"pair_loss.weight": 1},
        "smooseg": {"pair_loss.weight": 1},
    },
    "flat": {
        "invariant-sa": _SMALL_INVARIANT,
        "lsd": _SMALL_LSD | {"max_images": 1000, "train.steps": 600, "train.learning_rate": 3e-3},
    },
}
ROWS = {dataset: list(METHODS) for dataset in DATASETS}
ROWS["scenes"].append("neighbour-prior")
ROWS["flat"] = ["bo-qsa", "invariant-sa", "lsd"]


def build_slot_recipe(dataset: str, row: str) -> SlotsConfig:
    """Returns the recipe `dataset`/`row`, for a key of `DATASETS` and one of its `ROWS`."""
    recipe = DATASETS[dataset]()
    if row in METHODS:
        recipe = recipe.apply_overrides(METHODS[row](recipe))
    return recipe.apply_overrides(_SMALL_SCALE_OVERRIDES.get(dataset, {}).get(row, {}))
