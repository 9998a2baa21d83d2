"""Small training tasks for tests of the loop."""

import torch
from torch import nn

from slotseg.core.hardware import Hardware
from slotseg.core.randomness import seed_global_generators
from slotseg.runs.run import Run
from slotseg.training.loop import TrainingSession, train_task
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task

CPU = Hardware(torch.device("cpu"), "fp32")
NETWORK_CONFIG = TrainConfig(steps=12, batch_size=8, learning_rate=0.01, muon=True)


class NetworkTask(Task):
    """A regression that uses all that a captured step must reproduce.

    It has buffers, noise, the progress, Muon matrices of equal and of different shapes, two
    learning rate scales, an unused parameter, and batches of two shapes that hold a None.
    """

    example_count = 40

    def __init__(self):
        super().__init__()
        with seed_global_generators(0):
            self.model = nn.Sequential(
                nn.Linear(16, 48, bias=False),
                nn.BatchNorm1d(48),
                nn.Tanh(),
                nn.Linear(48, 16),
                nn.Tanh(),
                nn.Linear(16, 16),
                nn.Tanh(),
                nn.Linear(16, 16),
            )
            self.model.register_parameter("unused", nn.Parameter(torch.ones(16, 16)))
            self.inputs = torch.randn(self.example_count, 16)

    def load_batch(self, indices, generator):
        is_shortened = torch.rand((), generator=generator) < 0.5
        return self.inputs[indices[1:] if is_shortened else indices], None

    def forward(self, batch, progress):
        inputs, _ = batch
        outputs = self.model(inputs + 0.1 * torch.randn_like(inputs))
        return {
            "error": (outputs - inputs.flip(1)).square().mean(),
            "penalty": 0.1 * progress * outputs.square().mean(),
        }

    def get_learning_rate_scale(self, parameter_name):
        return 0.5 if parameter_name.startswith("0.") else 1.0


def start_run(directory, config, monitor=None):
    run = Run(directory, monitor)
    run.start(config, "data")
    return run


def train_in_directory(directory, task, config, hardware=CPU, seed=0, monitor=None):
    run = start_run(directory, config, monitor)
    train_task(task, config, run, hardware, seed)
    return run


def train_interleaved(directory, config, hardware, seeds):
    """Advances one `NetworkTask` session for each seed in turn, and returns their runs."""
    runs = [start_run(directory / f"seed-{seed}", config) for seed in seeds]
    sessions = [
        TrainingSession(NetworkTask(), config, run, hardware, seed)
        for run, seed in zip(runs, seeds, strict=True)
    ]
    for _ in range(config.steps):
        for session in sessions:
            session.step()
    for session in sessions:
        session.finish()
    return runs


def train_with_resume(directory, config, hardware, stop_step):
    """Trains a `NetworkTask` in two sessions, the first of which ends after `stop_step` steps."""
    session = TrainingSession(NetworkTask(), config, start_run(directory, config), hardware, 0)
    for _ in range(stop_step):
        session.step()
    session.save_checkpoint()
    session.close()
    return train_in_directory(directory, NetworkTask(), config, hardware)
