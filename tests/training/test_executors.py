"""The static-buffer path of `train.cuda_graph`, on the CPU. `test_gpu.py` adds the capture."""

import pytest
import torch

from slotseg.training import executors
from tests.helpers.tasks import (
    CPU,
    NETWORK_CONFIG,
    NetworkTask,
    train_in_directory,
    train_interleaved,
    train_with_resume,
)

STATIC_CONFIG = NETWORK_CONFIG.replace(cuda_graph=True)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("muon", [False, True])
def test_static_steps_equal_eager_steps(tmp_path, muon, accumulate):
    config = NETWORK_CONFIG.replace(muon=muon, accumulate=accumulate)
    eager = train_in_directory(tmp_path / "eager", NetworkTask(), config)
    static = train_in_directory(tmp_path / "static", NetworkTask(), config.replace(cuda_graph=True))
    torch.testing.assert_close(static.read_weights(), eager.read_weights(), rtol=0, atol=1e-4)
    assert static.read_metrics() == [pytest.approx(row, rel=1e-3) for row in eager.read_metrics()]


def test_warm_up_changes_neither_weights_nor_optimizer_state(tmp_path, monkeypatch):
    run = train_in_directory(tmp_path / "warmed-up", NetworkTask(), STATIC_CONFIG)
    monkeypatch.setattr(executors, "_WARMUP_STEPS", 0)
    expected = train_in_directory(tmp_path / "expected", NetworkTask(), STATIC_CONFIG)
    torch.testing.assert_close(run.read_weights(), expected.read_weights(), rtol=0, atol=0)


def test_steps_reuse_one_buffer_for_each_batch_shape(tmp_path):
    task, inputs = NetworkTask(), []
    task.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments))
    train_in_directory(tmp_path, task, STATIC_CONFIG)
    assert len({batch[0].data_ptr() for batch, _ in inputs}) == 2
    assert len({progress.data_ptr() for _, progress in inputs}) == 1


def test_static_resume_is_bit_identical(tmp_path):
    expected = train_in_directory(tmp_path / "expected", NetworkTask(), STATIC_CONFIG)
    resumed = train_with_resume(tmp_path / "resumed", STATIC_CONFIG, CPU, stop_step=5)
    torch.testing.assert_close(resumed.read_weights(), expected.read_weights(), rtol=0, atol=0)


def test_interleaved_sessions_equal_separate_sessions(tmp_path):
    for seed, run in enumerate(train_interleaved(tmp_path, STATIC_CONFIG, CPU, seeds=range(2))):
        expected = train_in_directory(tmp_path / f"{seed}", NetworkTask(), STATIC_CONFIG, seed=seed)
        torch.testing.assert_close(run.read_weights(), expected.read_weights(), rtol=0, atol=0)
