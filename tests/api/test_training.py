"""`train` on data in memory, further training of a finished run, and CSV output."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import slotseg
from slotseg import SlotsegError
from slotseg.exporters.tables import format_csv
from slotseg.methods.leakage import read_training_images
from slotseg.methods.model_digest import compute_model_digest
from slotseg.methods.video_prediction.training import TRAINING_CLIPS
from slotseg.runs.run import Run
from tests.helpers.settings import build_toy_settings

RECIPE = "scenes/bo-qsa"


@pytest.mark.slow
def test_data_in_memory_trains_the_same_weights_as_its_files(three_scenes, tmp_path):
    paths = sorted(three_scenes.glob("images/*.png"))
    images = list(map(Image.open, paths))
    tensors = TensorDataset(torch.from_numpy(np.stack(images)).movedim(3, 1) / 255, torch.zeros(3))
    inputs = three_scenes / "images", paths, images, iter(images), tensors, DataLoader(tensors, 2)
    settings, digests = build_toy_settings(RECIPE), set()
    for index, data in enumerate(inputs):
        assert slotseg.train(RECIPE, data, tmp_path / f"{index}", settings=settings) is None
        digests.add(compute_model_digest(Run(tmp_path / f"{index}")))
    assert len(digests) == 1


@pytest.mark.slow
def test_dataset_of_clips_is_trained_on_and_scored(tmp_path):
    clips = TensorDataset(torch.rand(10, 4, 3, 32, 32, generator=torch.Generator().manual_seed(0)))
    settings = build_toy_settings("quick-video") | {"lpips": None}
    scores = slotseg.train("quick-video", clips, tmp_path, settings=settings)
    assert (scores.clips, len(Run(tmp_path).require_record(TRAINING_CLIPS))) == (1, 9)


@pytest.mark.slow
def test_stored_scores_follow_the_inference_settings(scenes, tmp_path):
    settings = build_toy_settings("scenes/stego")
    for mask in "attention", "branch":
        scores = slotseg.train("scenes/stego", scenes, tmp_path, settings=settings | {"mask": mask})
        assert scores.mask == mask


@pytest.mark.slow
def test_finished_run_is_trained_further_with_its_earlier_stages(three_scenes, tmp_path):
    name, images = "scenes/predictive-prior", three_scenes / "images"
    first, unchanged, further = (Run(tmp_path / name) for name in ("first", "unchanged", "further"))
    slotseg.train(name, images, first.directory, settings=build_toy_settings(name))
    slotseg.train(first.directory, images, unchanged.directory, steps=0)
    torch.testing.assert_close(unchanged.read_weights(), first.read_weights(), rtol=0, atol=0)

    slotseg.train(first.directory, images, further.directory, steps=2)
    assert further.read_metrics()[-1]["step"] == 2
    assert compute_model_digest(further) != compute_model_digest(first)
    predictors = [compute_model_digest(run.get_stage("predictor")) for run in (first, further)]
    assert predictors[0] == predictors[1]

    with pytest.raises(SlotsegError, match="started from other weights"):
        slotseg.train(further.directory / "config.json", images, further.directory)
    with pytest.raises(SlotsegError, match="is the run to start from"):
        slotseg.train(first.directory, images, first.directory)


@pytest.mark.slow
def test_further_training_on_other_images_inherits_the_training_images(three_scenes, tmp_path):
    first_path, *other_paths = sorted(three_scenes.glob("images/*.png"))
    slotseg.train(RECIPE, first_path, tmp_path / "first", settings=build_toy_settings(RECIPE))
    slotseg.train(tmp_path / "first", other_paths, tmp_path / "further")
    assert len(read_training_images(Run(tmp_path / "further"))) == 3


@pytest.mark.slow
def test_eval_prints_as_csv_what_it_prints_as_json(scenes, run_command):
    arguments = "eval", "shipped", scenes, "--split", "val"
    scores = json.loads(run_command(*arguments, "--json")[1])
    rows = dict(csv.reader(io.StringIO(run_command(*arguments, "--csv")[1])))
    assert (rows["metric"], rows["protocol"]) == ("value", "dinosaur")
    assert float(rows["mbo"]) == float(rows[f"by_mask.{scores['mask']}.mbo"]) == scores["mbo"]


def test_csv_escapes_formulas_and_line_breaks():
    (row,) = csv.reader(io.StringIO(format_csv([["=1+1", 'a,"b"', "x\ny", -1.5]])))
    assert row == ["'=1+1", 'a,"b"', "x\\ny", "-1.5"]
