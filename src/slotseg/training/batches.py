"""Loads the batches of a task. A batch is a function of the seed and the step alone."""

import os
import sys
from collections.abc import Generator, Iterable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from slotseg.core.concurrency import prefetch
from slotseg.core.distributed import processes
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import pin_for_device
from slotseg.core.randomness import create_generator
from slotseg.training.schedule import TrainConfig, get_batch_indices
from slotseg.training.task import Task

_MAX_LOADER_PROCESSES = 16


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass.

    Attributes:
        seed_key: Identifies the pass within the run, to seed its noise.
        loss_weight: The factor on its losses.
        batch: The result of `Task.load_batch`.
    """

    seed_key: tuple[int, ...]
    loss_weight: float
    batch: Any


class BatchLoader:
    """Loads this process's micro-batches. Two processes equal one with twice the `accumulate`.

    Raises:
        SlotsegError: The batch is smaller than the number of processes.
    """

    def __init__(self, task: Task, config: TrainConfig, device: torch.device, seed: int) -> None:
        if config.batch_size < processes.world_size:
            raise SlotsegError(
                f"A batch of {config.batch_size} cannot be shared by {processes.world_size} "
                f"processes. Raise batch_size, or lower {format_option('devices')}."
            )
        self._task = task
        self._config = config
        self._device = device
        self._seed = seed

    def load_step(self, step: int) -> list[MicroBatch]:
        """Returns the micro-batches of `step`, which counts from 0."""
        batch_size, world_size = self._config.batch_size, processes.world_size
        micro_batch_count = world_size * min(self._config.accumulate, batch_size // world_size)
        all_indices = get_batch_indices(self._seed, step, batch_size, self._task.example_count)
        micro_batches = []
        for position in range(processes.rank, micro_batch_count, world_size):
            seed_key = (step, position) if position else (step,)
            indices = all_indices[position::micro_batch_count]
            batch = self._task.load_batch(indices, create_generator(self._seed, "batch", *seed_key))
            # The factor undoes the averaging of gradients over the processes.
            loss_weight = world_size * len(indices) / batch_size
            micro_batches.append(MicroBatch(seed_key, loss_weight, batch))
        return micro_batches

    def prefetch_steps(self, steps: range) -> Generator[list[MicroBatch], None, None]:
        """Yields the micro-batches of `steps`, loaded ahead and pinned for a CUDA device."""
        loaded_steps: Iterable[list[MicroBatch]] = map(self.load_step, steps)
        if self._device.type == "cuda" and self._task.is_slow_to_load and sys.platform == "linux":
            core_count = len(os.sched_getaffinity(0)) // torch.cuda.device_count()
            loaded_steps = torch.utils.data.DataLoader(
                cast(Any, steps),
                batch_size=None,
                collate_fn=cast(Any, self.load_step),
                num_workers=max(1, min(core_count - 1, _MAX_LOADER_PROCESSES)),
                multiprocessing_context="fork",
                generator=create_generator("loaders"),
            )
        pin_tensor = partial(pin_for_device, device=self._device)
        yield from prefetch(tree_map_only(Tensor, pin_tensor, step) for step in loaded_steps)
