"""What the stages of a slot run compute, store and learn."""

from typing import Literal

import numpy as np
import pytest
import torch
from scipy import ndimage

import slotseg
from slotseg import nn
from slotseg.backbones.vit import VitBackbone
from slotseg.layers.pair_loss import sample_maps, sample_pair_positions
from slotseg.methods.instance.slot_prior import dilate_objects
from slotseg.methods.slots import components
from slotseg.methods.slots.priors.predictor import Predictor
from slotseg.methods.slots.training import stages
from slotseg.methods.slots.training.pair_weights import ScoredPairs
from slotseg.methods.slots.training.task import SlotsTask, _LoadedBatch, _mirror_examples
from slotseg.runs.run import Run
from tests.helpers.settings import build_toy_settings

RECIPE = "scenes/predictive-prior"


def fail_on_call(*arguments):
    raise AssertionError("unexpected call")


@pytest.mark.slow
def test_a_slot_step_runs_no_teacher_and_a_resumed_run_scores_no_pair_again(
    three_scenes, tmp_path, monkeypatch
):
    images, settings = three_scenes / "images", build_toy_settings(RECIPE)
    slotseg.train(RECIPE, images, tmp_path / "uninterrupted", settings=settings)
    with monkeypatch.context() as patch:
        patch.setattr(SlotsTask, "forward", fail_on_call)
        with pytest.raises(AssertionError, match="unexpected call"):
            slotseg.train(RECIPE, images, tmp_path / "resumed", settings=settings)
    monkeypatch.setattr(VitBackbone, "forward", fail_on_call)
    monkeypatch.setattr(Predictor, "score_pairs", fail_on_call)
    slotseg.train(RECIPE, images, tmp_path / "resumed", settings=settings)

    resumed = Run(tmp_path / "resumed")
    expected = Run(tmp_path / "uninterrupted").read_weights()
    torch.testing.assert_close(resumed.read_weights(), expected, atol=0, rtol=0)
    assert not resumed.get_stage(stages.TARGETS_STAGE).is_started


def test_mirrored_pairs_lie_on_the_same_pixels():
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (2, 3, 8, 8), generator=generator, dtype=torch.uint8)
    positions = sample_pair_positions(2, 20, generator=generator)
    batch = _LoadedBatch(images.clone(), None, None, ScoredPairs(positions.clone(), None))
    mirrored = _mirror_examples(batch, torch.tensor([True, False]))
    assert torch.equal(mirrored.images, torch.stack([images[0].flip(2), images[1]]))
    actual = sample_maps(mirrored.images, mirrored.pairs.positions)
    torch.testing.assert_close(actual, sample_maps(images, positions), atol=1e-3, rtol=0)


@pytest.mark.parametrize("pixel_count", [0, 1, 2])
def test_dilation_agrees_with_scipy_and_keeps_every_object_pixel(pixel_count):
    rng = np.random.default_rng(pixel_count)
    labels = rng.integers(1, 4, (20, 20)) * (rng.random((20, 20)) < 0.1)
    dilated = dilate_objects(torch.from_numpy(labels)[None], pixel_count)[0].numpy()
    distances = ndimage.distance_transform_cdt(labels == 0, "taxicab")
    assert np.array_equal(dilated > 0, distances <= pixel_count)
    assert np.array_equal(dilated[labels > 0], labels[labels > 0])


class SameColorPrior(nn.PriorConfig):
    """On flat scenes, nearly the ground truth."""

    kind: Literal["same-color"] = "same-color"

    @property
    def needs_images(self):
        return True

    @property
    def needs_teacher(self):
        return False

    def build_scorer(self, context):
        def score_pairs(batch, pairs):
            first, second = pairs.sample_grid(batch.images.permute(0, 2, 3, 1), "nearest")
            return 2 * (first == second).all(-1).float() - 1

        return score_pairs


@pytest.mark.slow
def test_the_pair_loss_improves_masks_on_unseen_scenes(tmp_path, monkeypatch):
    """The control has the same model and seed, with a negligible weight on the pair loss."""
    monkeypatch.setitem(components._registry["prior"], "same-color", SameColorPrior)
    training = slotseg.scenes(tmp_path / "training", count=200, size=32, style="flat")
    unseen = slotseg.scenes(tmp_path / "unseen", count=20, size=32, style="flat", seed=1)
    settings = {
        "image_size": 32,
        "encoder.depths": [1],
        "encoder.widths": [32],
        "decoder.widths": [16, 16, 16],
        "grouping.slots": 4,
        "prior.kind": "same-color",
        "pair_loss.image_size": None,
        "train.steps": 120,
        "train.batch_size": 8,
        "train.learning_rate": 5e-3,
        "mask": "branch",
    }
    mbo = {}
    for name, weight in {"prior": 1.0, "control": 1e-9}.items():
        overrides = settings | {"pair_loss.weight": weight}
        slotseg.train(RECIPE, training / "images", tmp_path / name, settings=overrides)
        model = slotseg.load(tmp_path / name)
        mbo[name] = slotseg.eval(lambda image, model=model: model(image).labels, unseen).mbo
    assert mbo["prior"] > mbo["control"] + 8
