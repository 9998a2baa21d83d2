"""Measures the cost of training stages on a few small batches, in place of training them."""

import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from slotseg.core.hardware import Hardware
from slotseg.core.randomness import create_generator
from slotseg.runs.monitor import RunMonitor
from slotseg.runs.run import Run
from slotseg.training.loop import measure_step_seconds
from slotseg.training.schedule import TrainConfig, get_batch_indices
from slotseg.training.task import Task

_PROBE_BATCH_SIZE = 2
# A CPU is timed on the largest batch within these limits, and its time is scaled linearly.
_MAX_TIMED_STEP_SECONDS = 1.0
_MAX_TIMED_BYTES = 2**30
# A gradient and two moments.
_TRAINING_COPIES_PER_PARAMETER = 3
_CPU_BACKBONE_PRODUCTS = {"qlinear_pointwise", "_linear_pointwise", "_int_mm"}


class StageCost(NamedTuple):
    """The cost of one training stage.

    Attributes:
        stage_path: The stage's position in the run; empty for the last stage.
        steps: Its step count, before `max_epochs`.
        batch_size: The number of examples in a step.
        parameter_count: The number of trained parameters.
        step_flops: The floating-point operations of one step's products and convolutions.
        memory_bytes: The weights, gradients, optimiser state and activations of one step.
        step_seconds: The time of one step on this machine.
    """

    stage_path: tuple[str, ...]
    steps: int
    batch_size: int
    parameter_count: int
    step_flops: float
    memory_bytes: int
    step_seconds: float

    @property
    def seconds(self) -> float:
        """The time of all steps."""
        return self.steps * self.step_seconds


class CostProfiler(RunMonitor):
    """The monitor of a dry run, in which the trainer profiles each stage and trains no step.

    Attributes:
        stages: The costs so far, in training order.
    """

    def __init__(self) -> None:
        self.stages: list[StageCost] = []

    def profile_stage(
        self,
        task: Task,
        config: TrainConfig,
        run: Run,
        hardware: Hardware,
        minutes: float | None = None,
    ) -> None:
        """Appends the cost of one stage. The measurement changes the weights of `task`.

        Args:
            task: The model, data and losses.
            config: The schedule.
            run: The run or stage that would receive the results.
            hardware: The device to time.
            minutes: A time budget, which replaces `config.steps`.
        """
        task.to(hardware.device).eval().model.train()
        probe_size = min(_PROBE_BATCH_SIZE, config.batch_size)
        example_flops = _count_flops(task, probe_size, hardware) / probe_size
        start_time = time.perf_counter()
        example_bytes = _measure_activation_bytes(task, probe_size, hardware) / probe_size
        example_seconds = (time.perf_counter() - start_time) / probe_size
        task.zero_grad()

        max_timed_size = _MAX_TIMED_BYTES / max(1, example_bytes)
        if hardware.device.type == "cuda":
            free_bytes, _ = torch.cuda.mem_get_info(hardware.device)
            max_timed_size = free_bytes / 2 / max(1, example_bytes)
        else:
            max_timed_size = min(max_timed_size, _MAX_TIMED_STEP_SECONDS / example_seconds)
        timed_size = min(config.batch_size, max(probe_size, int(max_timed_size)))
        timed_config = config.replace(
            batch_size=timed_size, accumulate=1, compile=False, cuda_graph=False
        )
        step_seconds = measure_step_seconds(task, timed_config, hardware)
        step_seconds *= config.batch_size / timed_size

        trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
        state_bytes = sum(tensor.nbytes for tensor in (*task.parameters(), *task.buffers()))
        state_bytes += _TRAINING_COPIES_PER_PARAMETER * sum(tensor.nbytes for tensor in trained)
        micro_batch_size = math.ceil(config.batch_size / config.accumulate)
        self.stages.append(
            StageCost(
                stage_path=run.stage_path,
                steps=max(1, int(60 * minutes / step_seconds)) if minutes else config.steps,
                batch_size=config.batch_size,
                parameter_count=sum(parameter.numel() for parameter in trained),
                step_flops=example_flops * config.batch_size,
                memory_bytes=state_bytes + round(example_bytes * micro_batch_size),
                step_seconds=step_seconds,
            )
        )


def _run_forward_and_backward(task: Task, batch_size: int, hardware: Hardware) -> None:
    indices = get_batch_indices(0, 0, batch_size, task.example_count)
    batch = task.load_batch(indices, create_generator("profile"))
    batch = tree_map_only(Tensor, lambda tensor: tensor.to(hardware.device), batch)
    with hardware.autocast():
        losses = task(batch, torch.zeros((), device=hardware.device))
    torch.stack(list(losses.values())).sum().backward()


class _FlopCounter(TorchDispatchMode):
    """Applies PyTorch's FLOP formulas to each operation.

    `FlopCounterMode` also tracks modules, which fails on views that are made without gradients.
    """

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self.flop_count = 0
        self._formulas = flop_registry

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if formula := self._formulas.get(func.overloadpacket):
            self.flop_count += formula(*args, **kwargs, out_val=output)
        elif func.overloadpacket.__name__ in _CPU_BACKBONE_PRODUCTS:
            self.flop_count += 2 * output.numel() * args[0].shape[-1]
        return output


def _count_flops(task: Task, batch_size: int, hardware: Hardware) -> int:
    # Fused CPU attention has no formula.
    with _FlopCounter() as counter, sdpa_kernel(SDPBackend.MATH):
        _run_forward_and_backward(task, batch_size, hardware)
    return counter.flop_count


def _measure_activation_bytes(task: Task, batch_size: int, hardware: Hardware) -> int:
    """Returns the size of the tensors, other than weights, that the backward pass needs."""
    bytes_by_address: dict[int, int] = {}

    def record_tensor(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        _run_forward_and_backward(task, batch_size, hardware)
    for tensor in *task.parameters(), *task.buffers():
        bytes_by_address.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(bytes_by_address.values())
