"""One contract for every recipe, at toy size."""

import numpy as np
import pytest
import torch

import slotseg
from slotseg.api.methods import RECIPES, load_recipe
from slotseg.training.loop import TrainingSession
from tests.helpers.pins import assert_matches_pins, read_final_losses
from tests.helpers.settings import build_toy_settings


@pytest.fixture
def untrained_parameters(monkeypatch):
    """For each training session, the names of the parameters that had no nonzero gradient."""
    names_by_session = []
    initialize = TrainingSession.__init__

    def initialize_with_hooks(self, task, *arguments, **options):
        initialize(self, task, *arguments, **options)
        names = set()
        names_by_session.append(names)

        def record_gradient(name, gradient):
            if gradient.any():
                names.discard(name)

        for name, parameter in task.model.named_parameters():
            if parameter.requires_grad:
                names.add(name)
                parameter.register_hook(lambda gradient, name=name: record_gradient(name, gradient))

    monkeypatch.setattr(TrainingSession, "__init__", initialize_with_hooks)
    return names_by_session


@pytest.mark.slow
@pytest.mark.usefixtures("fp32_cpu")
# `adapt` trains only on motion, which test_motion.py covers.
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "adapt"])
def test_every_parameter_trains_and_the_results_match_their_pins(
    name, three_scenes, clips, untrained_parameters, tmp_path
):
    is_video = load_recipe(name).task == "video"
    data = clips / "videos/000000.mp4" if is_video else three_scenes
    slotseg.train(name, data, tmp_path, settings=build_toy_settings(name))
    stage_count = len(list(tmp_path.glob("**/metrics.jsonl")))
    assert stage_count > 0
    assert untrained_parameters == [set()] * stage_count

    rng_state = torch.get_rng_state()
    if is_video:
        frames = slotseg.predict(tmp_path, data)
        assert frames.shape == (1, 2, 32, 32, 3)
        outputs = {"pixel_mean": frames.mean(), "pixel_std": frames.std()}
    else:
        results = slotseg.segment(three_scenes / "images", model=tmp_path, track=True)
        assert [result.labels.shape for result in results] == [(48, 48)] * 3
        largest = [max(result.segments, key=lambda segment: segment.area) for result in results]
        outputs = {"confidence": np.mean([segment.confidence for segment in largest])}
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert_matches_pins(name, outputs | read_final_losses(tmp_path))


@pytest.mark.parametrize("name", ["adapt", "quick-video", "movi-c/lsd", "scenes/vqa"])
def test_a_printed_recipe_loads_as_a_config_file(name, run_command, tmp_path):
    path = tmp_path / "recipe.json"
    path.write_text(run_command("recipes", name)[1], "utf-8-sig")
    assert load_recipe(str(path)) == load_recipe(name)


def test_an_unknown_recipe_name_gets_a_suggestion():
    with pytest.raises(slotseg.SlotsegError, match="Did you mean 'ptr/bo-qsa'"):
        load_recipe("ptr/boqsa")
