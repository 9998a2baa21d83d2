"""The training loop: resuming, model selection, accumulation and progress."""

import signal

import pytest
import torch
from torch import nn

from slotseg import SlotsegError
from slotseg.core import progress
from slotseg.core.randomness import seed_global_generators
from slotseg.runs.monitor import RunMonitor
from slotseg.runs.run import Run
from slotseg.training import loop
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task
from tests.helpers.tasks import CPU, train_in_directory

CONFIG = TrainConfig(steps=40, batch_size=6, learning_rate=0.1)


class LineTask(Task):
    """Fits y = 3x. `on_step` is called with each step, and may return a factor on the loss."""

    example_count = 20

    def __init__(self, noise=0.1, on_step=lambda step: None):
        super().__init__()
        with seed_global_generators(0):
            self.model = nn.Linear(1, 1)
        self.noise = noise
        self.on_step = on_step

    def load_batch(self, indices, generator):
        offset = self.noise * torch.rand(1, generator=generator)
        return torch.tensor(indices)[:, None] / 10 - 1 + offset

    def forward(self, batch, progress):
        factor = self.on_step(round(float(progress) * CONFIG.steps)) or 1
        error = self.model(batch) - 3 * batch + self.noise * torch.randn_like(batch)
        return {"error": factor * error.square().mean()}

    def compute_validation_loss(self):
        return abs(self.model.weight.item() - 1)


@pytest.mark.parametrize("select_best_every", [None, 5])
@pytest.mark.parametrize("cause", ["sigint", "crash"])
def test_resume_is_bit_identical(tmp_path, monkeypatch, cause, select_best_every):
    def interrupt_training(step):
        if step == 23 and cause == "crash":
            raise KeyboardInterrupt
        if step == 23:
            signal.raise_signal(signal.SIGINT)

    config = CONFIG.replace(select_best_every=select_best_every)
    expected = train_in_directory(tmp_path / "expected", LineTask(), config)
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0 if cause == "crash" else 1e9)
    with pytest.raises(KeyboardInterrupt):
        train_in_directory(tmp_path / "resumed", LineTask(on_step=interrupt_training), config)
    with (tmp_path / "resumed/metrics.jsonl").open("a") as file:
        file.write('{"step": 30}\n{"ste')
    steps = []
    resumed = train_in_directory(tmp_path / "resumed", LineTask(on_step=steps.append), config)
    assert steps[0] == (23 if cause == "crash" else 24)
    torch.testing.assert_close(resumed.read_weights(), expected.read_weights(), rtol=0, atol=0)
    assert resumed.read_metrics() == expected.read_metrics()


def test_select_best_every_keeps_the_weights_with_the_lowest_held_out_loss(tmp_path):
    last = train_in_directory(tmp_path / "last", LineTask(), CONFIG)
    best = train_in_directory(tmp_path / "best", LineTask(), CONFIG.replace(select_best_every=1))
    assert last.read_weights()["weight"] > 1.3
    assert abs(best.read_weights()["weight"] - 1) < 0.06


def test_monitor_reads_the_current_weights_and_changes_no_result(tmp_path):
    weights_by_step = {}

    class WeightsMonitor(RunMonitor):
        def validate_run(self, run, step):
            torch.rand(1)
            weights_by_step[step] = run.read_weights()

    expected = train_in_directory(tmp_path / "expected", LineTask(), CONFIG).read_weights()
    config = CONFIG.replace(validate_every=15)
    run = train_in_directory(tmp_path / "monitored", LineTask(), config, monitor=WeightsMonitor())
    assert list(weights_by_step) == [15, 30, 40]
    assert weights_by_step[15]["weight"] < weights_by_step[30]["weight"]
    torch.testing.assert_close(weights_by_step[40], expected, rtol=0, atol=0)
    torch.testing.assert_close(run.read_weights(), expected, rtol=0, atol=0)


def test_accumulation_equals_one_large_batch(tmp_path):
    expected = train_in_directory(tmp_path / "whole", LineTask(noise=0), CONFIG)
    run = train_in_directory(tmp_path / "split", LineTask(noise=0), CONFIG.replace(accumulate=4))
    torch.testing.assert_close(run.read_weights(), expected.read_weights())


def test_non_finite_loss_keeps_the_last_finite_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_SECONDS", 0)
    task = LineTask(on_step=lambda step: float("nan") if step == 12 else 1)
    with pytest.raises(SlotsegError, match="not finite at step 13"):
        train_in_directory(tmp_path, task, CONFIG)
    checkpoint = Run(tmp_path).read_checkpoint()
    assert checkpoint["progress/step"] == 12
    assert checkpoint["model/weight"].isfinite().all()


def test_training_preserves_the_global_generator_state(tmp_path):
    expected_state = torch.get_rng_state()
    train_in_directory(tmp_path, LineTask(), CONFIG)
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_redirected_progress_shows_losses_throughput_and_time_over_all_stages(
    tmp_path, monkeypatch, capsys
):
    class HourMonitor(RunMonitor):
        def estimate_later_seconds(self, run):
            return 3600.0

    monkeypatch.setattr(progress, "PROGRESS_LINE_INTERVAL_SECONDS", 0)
    stage = Run(tmp_path, HourMonitor()).get_stage("first")
    loop.train_task(LineTask(), CONFIG, stage, CPU, seed=0)
    lines = capsys.readouterr().err.splitlines()
    (line,) = (line for line in lines if line.startswith("Training: 20/40"))
    assert f"error {stage.read_metrics()[1]['error']:.3g}" in line
    assert "examples/s, 0:00:0" in line
    assert "left, 1:00:0" in line
