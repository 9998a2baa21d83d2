"""One optimisation step, executed eagerly or as a CUDA graph."""

import gc
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from slotseg.core.distributed import processes
from slotseg.core.errors import SlotsegError, format_option
from slotseg.core.hardware import Hardware
from slotseg.core.randomness import derive_seed, seed_global_generators
from slotseg.training.batches import MicroBatch
from slotseg.training.optimizer import ModelOptimizer
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task

Losses = dict[str, Tensor]

_WARMUP_STEPS = 3


class StepExecutor:
    """Runs the forward pass, the backward pass, clipping and the update, on the current stream.

    Creating it moves `task` to the device, and puts its model in training mode.

    Attributes:
        optimizer: The optimiser of the task's model.
    """

    def __init__(self, task: Task, config: TrainConfig, hardware: Hardware, seed: int) -> None:
        self._task = task.to(hardware.device)
        self._config = config
        self._hardware = hardware
        self._seed = seed
        self._compute_losses: Any = task
        if config.compile:
            # A graph has fixed shapes, so kernels for dynamic shapes would only be slower.
            self._compute_losses = torch.compile(task, dynamic=False if config.cuda_graph else None)
        if processes.fabric:
            self._compute_losses = processes.fabric.setup_module(self._compute_losses)
        self.optimizer = ModelOptimizer(task.model, config, task.get_learning_rate_scale, hardware)
        task.eval().model.train()

    def execute(self, step: int, micro_batches: list[MicroBatch]) -> Losses:
        """Queues one step, without waiting for the device.

        Args:
            step: The index of the step, from 0.
            micro_batches: Its inputs, on any device.

        Returns:
            The scalar losses and "gradient_norm". They are valid from `synchronize` until the
            next step.
        """
        device = self._hardware.device
        micro_batches = tree_map_only(
            Tensor,
            lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"),
            micro_batches,
        )
        progress = torch.full((), step / self._config.steps, device=device)
        return self._run_step(micro_batches, progress, self._config.compute_learning_rate(step))

    def synchronize(self) -> None:
        """Makes the results of all queued steps visible to work on any stream."""

    def _run_step(
        self,
        micro_batches: list[MicroBatch],
        progress: Tensor,
        learning_rate: float | Tensor,
        is_capturing: bool = False,
    ) -> Losses:
        totals: Losses = {}
        for micro_batch in micro_batches:
            # A generator cannot be seeded during a capture; each replay is seeded instead.
            seeding = seed_global_generators(self._seed, "step", *micro_batch.seed_key)
            with (
                nullcontext() if is_capturing else seeding,
                self._defer_gradient_sync(micro_batch is not micro_batches[-1]),
            ):
                with self._hardware.autocast():
                    losses = self._compute_losses(micro_batch.batch, progress)
                self._backpropagate_loss(
                    micro_batch.loss_weight * torch.stack(list(losses.values())).sum()
                )
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0.0) + micro_batch.loss_weight * loss.detach()
        gradient_norm = nn.utils.clip_grad_norm_(
            self._task.model.parameters(),
            self._config.clip_norm,
            foreach=None if self._hardware.device.type == "mps" else True,
        )
        self.optimizer.step(learning_rate)
        return totals | {"gradient_norm": gradient_norm}

    def _backpropagate_loss(self, loss: Tensor) -> None:
        if processes.fabric:
            processes.fabric.backward(loss)
        else:
            loss.backward()

    def _defer_gradient_sync(self, is_deferred: bool) -> AbstractContextManager[None]:
        if processes.fabric:
            return processes.fabric.no_backward_sync(self._compute_losses, enabled=is_deferred)
        return nullcontext()


class StaticStepExecutor(StepExecutor):
    """Runs each step from preallocated input buffers, with the schedule in device tensors.

    This is all that a CUDA graph needs except the capture, and it runs on any device. Each batch
    shape gets its own buffers, and a few warm-up steps whose effects are undone.

    Raises:
        SlotsegError: There are several processes.
    """

    def __init__(self, task: Task, config: TrainConfig, hardware: Hardware, seed: int) -> None:
        if processes.world_size > 1:
            raise SlotsegError(
                f"train.cuda_graph needs a single process, not {processes.world_size}. Unset it, "
                f"or leave out {format_option('devices')}."
            )
        super().__init__(task, config, hardware, seed)
        self._progress = torch.zeros((), device=hardware.device)
        self._learning_rate = torch.zeros((), device=hardware.device)
        self._buffers: dict[tuple[Any, ...], list[Any]] = {}

    def execute(self, step: int, micro_batches: list[MicroBatch]) -> Losses:
        """Copies the inputs into the buffers and queues the step; see `StepExecutor.execute`."""
        batches = [micro_batch.batch for micro_batch in micro_batches]
        inputs = tree_leaves(batches)
        signature = tuple(
            (value.shape, value.dtype) if isinstance(value, Tensor) else repr(value)
            for value in inputs
        )
        is_new_signature = signature not in self._buffers
        if is_new_signature:
            self._buffers[signature] = tree_map_only(Tensor, self._allocate_buffer, batches)
        buffers = self._buffers[signature]
        for buffer, value in zip(tree_leaves(buffers), inputs, strict=True):
            if isinstance(value, Tensor):
                buffer.copy_(value, non_blocking=buffer.is_cuda)
        self._progress.fill_(step / self._config.steps)
        self._learning_rate.fill_(self._config.compute_learning_rate(step))
        static_batches = [
            micro_batch._replace(batch=buffer)
            for micro_batch, buffer in zip(micro_batches, buffers, strict=True)
        ]
        if is_new_signature:
            self._warm_up(static_batches)
        return self._launch_step(signature, static_batches)

    def _allocate_buffer(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device=self._hardware.device)

    def _launch_step(self, signature: tuple[Any, ...], micro_batches: list[MicroBatch]) -> Losses:
        return self._run_step(micro_batches, self._progress, self._learning_rate)

    def _warm_up(self, micro_batches: list[MicroBatch]) -> None:
        """Compiles kernels and allocates the optimiser state, then restores all values in place."""
        snapshot = {key: tensor.clone() for key, tensor in self._get_mutable_tensors().items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*capturable=True")
            for _ in range(_WARMUP_STEPS):
                self._run_step(micro_batches, self._progress, self._learning_rate)
        for key, tensor in self._get_mutable_tensors().items():
            if key in snapshot:
                tensor.copy_(snapshot[key])
            else:
                # Both optimisers start every state tensor at zero.
                tensor.zero_()

    def _get_mutable_tensors(self) -> dict[tuple[str, str], Tensor]:
        groups = {"model": self._task.model.state_dict()} | self.optimizer.get_moments()
        return {
            (group_name, name): tensor
            for group_name, tensors in groups.items()
            for name, tensor in tensors.items()
        }


class CudaGraphExecutor(StaticStepExecutor):
    """Captures the step once for each batch shape, and replays it on a stream of its own.

    It also has its own generator state, so the graphs of several executors can run concurrently.
    """

    def __init__(self, task: Task, config: TrainConfig, hardware: Hardware, seed: int) -> None:
        super().__init__(task, config, hardware, seed)
        self._stream = torch.cuda.Stream(hardware.device)
        # The graphs never run concurrently, so they share their memory.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._default_generator = torch.cuda.default_generators[self._stream.device.index]
        self._generator = self._default_generator.clone_state()
        self._graphs: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, Losses]] = {}

    def execute(self, step: int, micro_batches: list[MicroBatch]) -> Losses:
        """Queues the step on this executor's stream; see `StepExecutor.execute`."""
        # The caller may have loaded weights, and the loader thread may have computed on the device.
        device = self._stream.device
        for stream in {torch.cuda.current_stream(device), torch.cuda.default_stream(device)}:
            self._stream.wait_stream(stream)
        for value in tree_leaves(micro_batches):
            if isinstance(value, Tensor) and value.is_cuda:
                value.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            return super().execute(step, micro_batches)

    def synchronize(self) -> None:
        """Waits for this executor's stream, and for no other."""
        self._stream.synchronize()

    def _launch_step(self, signature: tuple[Any, ...], micro_batches: list[MicroBatch]) -> Losses:
        if signature not in self._graphs:
            self._graphs[signature] = self._capture_step(micro_batches)
        graph, losses = self._graphs[signature]
        self._generator.manual_seed(derive_seed(self._seed, "step", *micro_batches[0].seed_key))
        graph.replay()
        return losses

    def _capture_step(self, micro_batches: list[MicroBatch]) -> tuple[torch.cuda.CUDAGraph, Losses]:
        # Collecting an earlier session's graph during the capture would invalidate the capture.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        with (
            self._use_own_generator(),
            # Loader threads go on pinning memory during the capture.
            torch.cuda.graph(
                graph,
                pool=self._memory_pool,
                stream=self._stream,
                capture_error_mode="thread_local",
            ),
        ):
            losses = self._run_step(
                micro_batches, self._progress, self._learning_rate, is_capturing=True
            )
        return graph, losses

    @contextmanager
    def _use_own_generator(self) -> Iterator[None]:
        """Binds the graph that is captured inside the block to this executor's generator state.

        Graphs that shared a state would overwrite each other's seed on the device.
        """
        shared_state = self._default_generator.graphsafe_get_state()
        self._default_generator.graphsafe_set_state(self._generator)
        try:
            yield
        finally:
            self._default_generator.graphsafe_set_state(shared_state)


def create_executor(task: Task, config: TrainConfig, hardware: Hardware, seed: int) -> StepExecutor:
    """Returns the executor of `task` that `config.cuda_graph` and `hardware` call for."""
    if not config.cuda_graph:
        return StepExecutor(task, config, hardware, seed)
    if hardware.device.type == "cuda":
        return CudaGraphExecutor(task, config, hardware, seed)
    return StaticStepExecutor(task, config, hardware, seed)
