"""The optimisers and the schedule."""

import pytest
import torch
from torch import nn

from slotseg.core.randomness import seed_global_generators
from slotseg.training.muon import Muon
from slotseg.training.optimizer import ModelOptimizer
from slotseg.training.schedule import TrainConfig, get_batch_indices
from slotseg.training.state import TrainingState
from tests.helpers.tasks import CPU, NETWORK_CONFIG


@pytest.mark.parametrize(("example_count", "batch_size"), [(1, 4), (7, 3), (12, 4)])
def test_each_epoch_holds_every_example_once(example_count, batch_size):
    indices = [
        index
        for step in range(example_count)
        for index in get_batch_indices(5, step, batch_size, example_count)
    ]
    assert len(indices) == example_count * batch_size
    for start in range(0, len(indices), example_count):
        assert sorted(indices[start : start + example_count]) == list(range(example_count))


def test_learning_rate_warms_up_and_decays_to_a_hundredth():
    config = TrainConfig(steps=1000, batch_size=1, learning_rate=1)
    learning_rates = [config.compute_learning_rate(step) for step in (0, 500, 1000)]
    assert learning_rates == pytest.approx([0.02, 0.505, 0.01])


def test_muon_resumes_exactly_and_leaves_thin_weights_to_adamw():
    def create_state():
        with seed_global_generators(0):
            model = nn.Sequential(nn.Conv2d(4, 16, 3), nn.Conv2d(16, 2, 1))
        return TrainingState(model, ModelOptimizer(model, NETWORK_CONFIG, lambda _: 1, CPU))

    def run_step(state):
        state.model(torch.arange(100.0).view(1, 4, 5, 5).sin()).square().sum().backward()
        state.optimizer.step(0.01)
        return {key: value.clone() for key, value in state.to_checkpoint().items()}

    original, resumed = create_state(), create_state()
    checkpoint = run_step(original)
    resumed.load_checkpoint(checkpoint)
    assert [key for key in checkpoint if "muon" in key] == ["muon0/momentum_buffer"]
    assert not torch.equal(checkpoint["model/0.weight"], create_state().model[0].weight)
    torch.testing.assert_close(run_step(resumed), run_step(original), rtol=0, atol=0)


@pytest.mark.parametrize("learning_rate", [0.01, torch.tensor(0.01)], ids=["single", "batched"])
@pytest.mark.parametrize("shape", [(24, 64), (64, 24), (24, 24)])
def test_muon_agrees_with_torch_optim(shape, learning_rate):
    initial, *gradients = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    actual, expected = initial.clone(), initial.clone()
    optimizers = (
        Muon([{"params": [actual], "lr": learning_rate, "weight_decay": 0.1}]),
        torch.optim.Muon(
            [expected], lr=0.01, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        ),
    )
    for gradient in gradients:
        actual.grad = expected.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.04 * (expected - initial).norm()
