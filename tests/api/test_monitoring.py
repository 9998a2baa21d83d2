"""Watching a run: validation, loggers, unfinished runs, and the cost of a recipe."""

import csv
import io
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from lightning_fabric.loggers import CSVLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import slotseg
from slotseg import SlotsegError
from slotseg.api import monitoring
from slotseg.api.cost import estimate_cost
from slotseg.api.methods import load_recipe
from slotseg.backbones import dinov2, hub, pretrained
from slotseg.core import progress
from slotseg.runs.run import Run
from slotseg.training.loop import TrainingSession
from slotseg.training.profiling import CostProfiler
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task
from tests.helpers.settings import build_toy_settings, format_set_options
from tests.helpers.tasks import CPU

RECIPE = "flat/bo-qsa"
STAGED_RECIPE = "scenes/predictive-prior"


def read_csv_rows(path):
    with path.open() as file:
        return [
            {key: float(text) for key, text in row.items() if text} for row in csv.DictReader(file)
        ]


def list_validation_rows(run):
    return [row for row in run.read_metrics() if any(key.startswith("validation/") for key in row)]


@pytest.mark.slow
def test_run_is_watched_loaded_and_reported_while_it_trains(scenes, tmp_path, monkeypatch):
    settings = build_toy_settings(RECIPE) | {"train.steps": 12}
    expected = Run(tmp_path / "expected")
    slotseg.train(RECIPE, scenes, expected.directory, settings=settings)
    run, original_step = Run(tmp_path / "run"), TrainingSession.step

    def inspect_and_interrupt(session):
        if session.step_count < 10:
            return original_step(session)
        events = EventAccumulator(str(run.directory / "logs/tensorboard")).Reload()
        (loss,) = events.Scalars("gradient_norm")
        assert (loss.step, loss.value) == (10, pytest.approx(session.losses["gradient_norm"]))
        scores = events.Scalars("validation/mbo")
        assert [score.step for score in scores] == [5, 10]
        assert scores[-1].value == pytest.approx(slotseg.eval(run.directory, scenes).mbo)
        assert len(events.Scalars("validation/collapse_warnings")) == 2
        image = Image.open(io.BytesIO(events.Images("examples/masks")[-1].encoded_image_string))
        assert np.array_equal(image, run.read_image("masks"))
        assert slotseg.load(run.directory)(np.zeros((8, 9, 3), np.uint8)).labels.shape == (8, 9)
        assert "unfinished" in slotseg.report(run.directory, out=tmp_path / "a.html").read_text()
        raise KeyboardInterrupt

    settings["train.validate_every"] = 5
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingSession, "step", inspect_and_interrupt)
        slotseg.train(RECIPE, scenes, run.directory, settings=settings, loggers="tensorboard")
    slotseg.train(RECIPE, scenes, run.directory, settings=settings | {"train.validate_every": 11})
    torch.testing.assert_close(run.read_weights(), expected.read_weights(), rtol=0, atol=0)
    assert [row["step"] for row in list_validation_rows(run)] == [5, 10, 11, 12]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "score_name"),
    [("shipped", "mbo"), ("scenes/vqa", "accuracy.overall"), ("quick-video", "ssim")],
)
def test_validation_scores_every_method_and_changes_no_weight(
    name, score_name, scenes, clips, tmp_path
):
    data, settings = clips if name == "quick-video" else scenes, build_toy_settings(name)
    settings |= {"shipped": {"max_images": 2}, "quick-video": {"lpips": None}}.get(name, {})
    if name == "shipped":
        # The last round then trains in the run's own directory.
        settings = {key: value for key, value in settings.items() if "bank_round" not in key}
        settings |= {"bank_round": None, "head.objectness_prior": False}
    expected, run = Run(tmp_path / "expected"), Run(tmp_path / "run")
    slotseg.train(name, data, expected.directory, settings=settings)
    slotseg.train(name, data, run.directory, settings=settings | {"train.validate_every": 2})
    rows = list_validation_rows(run)
    assert [row["step"] for row in rows] == [2, 3]
    assert f"validation/{score_name}" in rows[0]
    torch.testing.assert_close(run.read_weights(), expected.read_weights(), rtol=0, atol=0)


@pytest.mark.slow
def test_unlabelled_run_sends_masks_and_the_collapse_check_to_wandb(
    three_scenes, tmp_path, monkeypatch, run_command
):
    wandb = mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    options = format_set_options(build_toy_settings(RECIPE) | {"train.validate_every": 3})
    options += ["--logger", "wandb", "--logger", "csv"]
    images = three_scenes / "images"
    status, _, errors = run_command("train", RECIPE, images, "--out", tmp_path, *options)
    assert status == 0, errors
    *rows, image_row = (call.args[0] for call in wandb.init().log.call_args_list)
    assert rows == Run(tmp_path).read_metrics()
    assert rows == read_csv_rows(tmp_path / "logs/csv/version_0/metrics.csv")
    assert set(rows[-1]) == {"step", "validation/collapse_warnings"}
    assert image_row == {"examples/masks": wandb.Image.return_value, "step": 3}
    wandb.init().finish.assert_called_once_with(exit_code=0)


@pytest.mark.slow
def test_loggers_and_progress_cover_all_stages(three_scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(monitoring, "_MIN_EXAMPLES_TO_TIME_STAGES", 0)
    monkeypatch.setattr(progress, "PROGRESS_LINE_INTERVAL_SECONDS", 0)
    run, settings = Run(tmp_path / "run"), build_toy_settings(STAGED_RECIPE)
    images, logger = three_scenes / "images", CSVLogger(tmp_path)
    slotseg.train(STAGED_RECIPE, images, run.directory, settings=settings, loggers=logger)
    stage_rows = [
        {key if key == "step" else f"predictor/{key}": value for key, value in row.items()}
        for row in run.get_stage("predictor").read_metrics()
    ]
    assert stage_rows
    logged_rows = read_csv_rows(tmp_path / "lightning_logs/version_0/metrics.csv")
    assert logged_rows == [*stage_rows, *run.read_metrics()]
    assert "over all stages" in capsys.readouterr().err


def test_unknown_or_missing_logger_is_refused_before_any_work(tmp_path, monkeypatch):
    images = [np.zeros((4, 4, 3), np.uint8)]
    with pytest.raises(SlotsegError, match="`loggers` cannot be 'mlflow'"):
        slotseg.train(RECIPE, images, tmp_path / "run", loggers="mlflow")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SlotsegError, match=r"slotseg\[wandb\]"):
        slotseg.train(RECIPE, images, tmp_path / "run", loggers=["wandb"])
    assert not (tmp_path / "run").exists()


def test_profile_of_a_linear_layer_matches_its_formulas(tmp_path):
    class LinearTask(Task):
        example_count = 4

        def __init__(self):
            super().__init__()
            self.model = nn.Linear(30, 20, bias=False)

        def load_batch(self, indices, generator):
            return torch.ones(len(indices), 30)

        def forward(self, batch, progress):
            return {"output": self.model(batch).sum()}

    profiler, config = CostProfiler(), TrainConfig(steps=7, batch_size=50, learning_rate=0.1)
    profiler.profile_stage(LinearTask(), config, Run(tmp_path), CPU)
    (cost,) = profiler.stages
    assert cost.parameter_count == 600
    # One product for the output, and one for the gradient of the weights.
    assert cost.step_flops == 2 * (2 * 50 * 30 * 20)
    # The weights with their gradient and two moments, and the input.
    assert cost.memory_bytes == 4 * (4 * 600 + 50 * 30)
    assert cost.seconds == 7 * cost.step_seconds > 0
    profiler.profile_stage(LinearTask(), config, Run(tmp_path), CPU, minutes=10)
    assert profiler.stages[-1].seconds == pytest.approx(600, rel=0.01)


@pytest.mark.slow
def test_cost_of_adapt_has_no_stage():
    config = load_recipe("adapt").apply_overrides(build_toy_settings("adapt"))
    cost = estimate_cost(config, CPU)
    assert cost.stages == []
    assert "total" in cost.format_table()


@pytest.mark.slow
def test_cost_lists_stages_and_downloads_without_downloading(monkeypatch):
    monkeypatch.setattr(hub, "hf_hub_download", None)
    monkeypatch.setattr(pretrained, "find_cached_file", lambda *_: None)
    settings = build_toy_settings("movi-c/predictive-prior")
    settings |= {"encoder.pretrained": True, "lpips.weight": 0, "train.steps": 1000}
    cost = estimate_cost(load_recipe("movi-c/predictive-prior").apply_overrides(settings), CPU)
    assert [(stage.stage_path, stage.steps) for stage in cost.stages] == [
        (("predictor",), 3),
        ((), 1000),
    ]
    assert cost.downloads == {
        f"timm/{dinov2.NAME}": 88,
        "timm/test_vit.r160_in1k": 1,  # 370,000 parameters in fp32
        "timm/vgg16.tv_in1k": 553,
    }


@pytest.mark.slow
def test_recipes_prints_the_cost_of_a_config_file(tmp_path, run_command):
    settings = build_toy_settings("quick-video") | {"train.steps": 1234, "lpips": None}
    path = tmp_path / "recipe.json"
    path.write_text(load_recipe("quick-video").apply_overrides(settings).model_dump_json())
    status, output, _ = run_command("recipes", path, "--cost")
    header, stage, total, downloads, _ = output.splitlines()
    assert status == 0
    assert header.split() == ["Stage", "Steps", "Batch", "Parameters", "FLOPs", "Memory", "Time"]
    assert stage.split()[:3] == ["main", "1,234", "3"]
    assert total.split()[-1] == stage.split()[-1]
    assert downloads == "Downloads, once: none"
