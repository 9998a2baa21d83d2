"""The slot recipes, and overrides of their settings."""

import pytest

import slotseg
from slotseg.api.methods import RECIPES, load_recipe
from slotseg.methods.slots.recipes import ROWS
from slotseg.runs.run import Run
from tests.helpers.settings import build_toy_settings


@pytest.mark.parametrize(
    ("dataset", "size", "slots"), [("movi-c", 224, 11), ("super-clevr", 128, 11), ("ptr", 128, 7)]
)
def test_recipes_of_a_data_set_share_their_size_and_schedule(dataset, size, slots):
    rows = [load_recipe(n) for n in RECIPES if n.startswith(dataset) and not n.endswith("vqa")]
    assert len(rows) == len(ROWS[dataset])
    for row in rows:
        # LSD's own paper trains at 256 px on every data set.
        expected_size = 256 if row.model.decoder.kind == "diffusion" else size
        assert (row.model.image_size, row.model.grouping.slots) == (expected_size, slots)
        assert row.training.train == rows[0].training.train
        assert row.model.encoder == rows[0].model.encoder


def test_changing_a_kind_keeps_the_shared_settings():
    base = load_recipe("movi-c/predictive-prior")
    changed = base.apply_overrides(
        {
            "grouping.kind": "invariant",
            "decoder.widths": [8, 8],
            "decoder.kind": "mixture",
            "decoder.initial_grid": "broadcast",
        }
    ).model
    assert (changed.grouping.width, changed.decoder.kind, changed.decoder.widths) == (
        128,
        "mixture",
        (8, 8),
    )


@pytest.mark.slow
def test_training_accepts_an_image_directory_and_reuses_finished_stages(three_scenes, tmp_path):
    name, images = "ptr/predictive-prior", three_scenes / "images"
    assert slotseg.train(name, images, tmp_path, settings=build_toy_settings(name)) is None
    stages = {path: path.stat().st_mtime_ns for path in tmp_path.glob("stages/[mp]*/weights.*")}
    weights = (tmp_path / "weights.safetensors").read_bytes()
    (tmp_path / "weights.safetensors").unlink()
    slotseg.train(tmp_path / "config.json", images, tmp_path)
    assert len(stages) == 2 and all(path.stat().st_mtime_ns == at for path, at in stages.items())
    assert (tmp_path / "weights.safetensors").read_bytes() == weights


@pytest.mark.slow
def test_the_modulated_predictor_trains(three_scenes, tmp_path):
    name = "scenes/predictive-prior"
    settings = build_toy_settings(name) | {
        "predictor.model.kind": "modulated",
        "predictor.model.hidden": 8,
    }
    settings["pair_loss.pairs.count"] = 16
    slotseg.train(name, three_scenes, tmp_path, settings=settings)
    assert "modulation.weight" in Run(tmp_path).get_stage("predictor").read_weights()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_size": 100}, "image_size that 16 divides"),
        ({"decoder.canvas": 3}, "needs grouping.pose"),
        ({"prior.kind": "none"}, "only a prior trains the branch"),
        ({"branch": None, "mask": "branch"}, "'branch', which the model does not have"),
        ({"decoder.kind": "features"}, "lpips.weight needs"),
    ],
)
def test_incompatible_components_are_rejected(settings, message):
    with pytest.raises(slotseg.SlotsegError, match=message):
        load_recipe("ptr/predictive-prior").apply_overrides(settings)


def test_missing_encoder_weights_stop_the_run_before_it_starts(three_scenes, tmp_path):
    name = "movi-c/bo-qsa"
    settings = build_toy_settings(name) | {
        "encoder.pretrained": True,
        "encoder.weights": "gone.safetensors",
    }
    with pytest.raises(slotseg.SlotsegError, match="does not hold the weights"):
        slotseg.train(name, three_scenes, tmp_path, settings=settings)
    assert not Run(tmp_path).is_started
