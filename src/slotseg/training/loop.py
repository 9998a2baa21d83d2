"""The training loop of every task: a session that advances step by step, and its driver."""

import math
import time
from collections import deque
from contextlib import closing
from statistics import median

import torch

from slotseg.core.allocator import retain_freed_memory
from slotseg.core.distributed import processes
from slotseg.core.errors import SlotsegError
from slotseg.core.hardware import Hardware
from slotseg.core.interrupts import capture_interrupts
from slotseg.core.progress import format_duration, track_progress
from slotseg.core.randomness import seed_global_generators
from slotseg.runs.run import Run
from slotseg.training.batches import BatchLoader
from slotseg.training.executors import Losses, create_executor
from slotseg.training.schedule import TrainConfig
from slotseg.training.state import TrainingState
from slotseg.training.task import Task

LOG_INTERVAL_STEPS = 10
CHECKPOINT_INTERVAL_SECONDS = 30.0

_TIMING_REPEATS = 5
# A GPU works while the next steps are loaded and queued, so it is timed over several.
_STEPS_PER_GPU_TIMING = 10
_THROUGHPUT_WINDOW_STEPS = 200


class TrainingSession:
    """Trains one task in one run, a step at a time, resuming from the run's checkpoint.

    The host waits for the device only on steps that log, validate or save a checkpoint. With
    `config.cuda_graph` each session has its own stream, so one process can interleave many.

    Args:
        task: The model, data and losses.
        config: The schedule. Its `max_epochs` is applied here.
        run: Receives the metrics, checkpoints and final weights.
        hardware: The device and precision.
        seed: Decides the data order and the noise.
        log_interval: The number of steps between rows of metrics.

    Attributes:
        config: The schedule, with the step count after `max_epochs`.
        losses: The last logged losses and "gradient_norm", averaged over the processes.
    """

    def __init__(
        self,
        task: Task,
        config: TrainConfig,
        run: Run,
        hardware: Hardware,
        seed: int,
        log_interval: int = LOG_INTERVAL_STEPS,
    ) -> None:
        self.config = config.limit_to_max_epochs(task.example_count)
        self.losses: dict[str, float] = {}
        self._task = task
        self._run = run
        self._hardware = hardware
        self._seed = seed
        self._log_interval = log_interval
        loader = BatchLoader(task, self.config, hardware.device, seed)
        self._executor = create_executor(task, self.config, hardware, seed)
        self._state = TrainingState(task.model, self._executor.optimizer)
        self._device_losses: Losses = {}
        checkpoint = run.read_checkpoint()
        if checkpoint:
            self._state.load_checkpoint(checkpoint)
        run.truncate_metrics(self.step_count if checkpoint else -1)
        if self.config.select_best_every and not checkpoint:
            self._update_best_weights()
        self._batches = loader.prefetch_steps(range(self.step_count, self.config.steps))
        self._checkpoint_time = time.monotonic()

    @property
    def step_count(self) -> int:
        """The number of completed steps, including those before a resume."""
        return self._state.step_count

    @property
    def is_complete(self) -> bool:
        """Whether all steps are done."""
        return self.step_count >= self.config.steps

    @property
    def is_collective_step(self) -> bool:
        """Whether processes may communicate now; that makes a GPU wait, so only when they log."""
        return processes.world_size == 1 or self._is_due(self._log_interval)

    def step(self) -> None:
        """Runs the next step, and then whichever of logging, checkpoint and validation are due.

        Raises:
            SlotsegError: A loss is not finite.
        """
        self._device_losses = self._executor.execute(self.step_count, next(self._batches))
        self._state.step_count += 1
        if self._is_due(self._log_interval):
            self.losses = self._read_losses()
            self._run.log_metrics({"step": self.step_count} | self.losses)
        if self._is_due(self.config.select_best_every):
            self._update_best_weights()
        if self._is_due(self.config.validate_every):
            # The monitor loads its own model from the checkpoint, so it cannot affect training.
            self.save_checkpoint()
            self._run.monitor.validate_run(self._run, self.step_count)
        elif self.is_collective_step and self._is_checkpoint_due():
            self.save_checkpoint()

    def save_checkpoint(self) -> None:
        """Stores the current state, from which a later session resumes exactly.

        Raises:
            SlotsegError: A loss is not finite. The earlier checkpoint is kept.
        """
        self._read_losses()
        self._run.save_checkpoint(self._state.to_checkpoint())
        self._checkpoint_time = time.monotonic()

    def finish(self) -> None:
        """Stores the final weights, or the best ones with `select_best_every`, and closes."""
        self.close()
        self._state.restore_best_weights()
        self._run.finish(self._task.model)
        self._task.eval()

    def close(self) -> None:
        """Stops the batch loader, and waits for the queued steps."""
        self._batches.close()
        self._executor.synchronize()

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and (self.is_complete or self.step_count % interval == 0)

    def _is_checkpoint_due(self) -> bool:
        elapsed_seconds = processes.gather(lambda: time.monotonic() - self._checkpoint_time)
        return max(elapsed_seconds) >= CHECKPOINT_INTERVAL_SECONDS

    def _update_best_weights(self) -> None:
        self._executor.synchronize()
        self._task.model.eval()
        with (
            torch.no_grad(),
            seed_global_generators(self._seed, "held out"),
            self._hardware.autocast(),
        ):
            loss = self._task.compute_validation_loss()
        self._task.model.train()
        self._state.update_best_weights(loss)
        self._run.log_metrics({"step": self.step_count, "held_out": loss})

    def _read_losses(self) -> dict[str, float]:
        self._executor.synchronize()
        local_losses = {name: float(loss) for name, loss in self._device_losses.items()}
        rows = processes.gather(lambda: local_losses)
        losses = {name: sum(row[name] for row in rows) / len(rows) for name in local_losses}
        if not all(map(math.isfinite, losses.values())):
            raise SlotsegError(
                f"The loss is not finite at step {self.step_count}; any earlier checkpoint is "
                "kept. Start a new run with a lower learning_rate."
            )
        return losses


class _ProgressStatus:
    """Formats a session's losses, throughput and remaining time."""

    def __init__(self, session: TrainingSession, run: Run) -> None:
        self._session = session
        self._run = run
        self._step_times = deque[float](maxlen=_THROUGHPUT_WINDOW_STEPS)

    def update(self) -> str:
        """Records that a step has ended, and returns the text to show."""
        session, step_times = self._session, self._step_times
        step_times.append(time.perf_counter())
        parts = [
            f"{name} {value:.3g}"
            for name, value in session.losses.items()
            if name != "gradient_norm"
        ]
        if len(step_times) > 1:
            step_seconds = (step_times[-1] - step_times[0]) / (len(step_times) - 1)
            parts.append(f"{session.config.batch_size / step_seconds:,.1f} examples/s")
            remaining_seconds = (session.config.steps - session.step_count) * step_seconds
            if not session.is_complete:
                parts.append(self._format_remaining_time(remaining_seconds))
        return ", ".join(parts)

    def _format_remaining_time(self, stage_seconds: float) -> str:
        text = f"{format_duration(stage_seconds)} left"
        if not self._run.stage_path:
            return text
        later_seconds = self._run.monitor.estimate_later_seconds(self._run)
        if later_seconds is None:
            return f"{text} in this stage"
        return f"{text}, {format_duration(stage_seconds + later_seconds)} over all stages"


def train_task(task: Task, config: TrainConfig, run: Run, hardware: Hardware, seed: int) -> None:
    """Trains `task` to the end, with a progress bar, or loads it if `run` is finished.

    Afterwards `task` is on the device, in eval mode, with the run's final weights. The arguments
    are those of `TrainingSession`.

    Raises:
        KeyboardInterrupt: Ctrl-C was pressed. A checkpoint has been saved.
        SlotsegError: A loss is not finite.
    """
    if not run.is_finished:
        with (
            retain_freed_memory(),
            closing(TrainingSession(task, config, run, hardware, seed)) as session,
        ):
            _run_remaining_steps(session, task.label, run)
            session.finish()
    run.load_weights_into(task.model)
    task.to(hardware.device).eval()


def _run_remaining_steps(session: TrainingSession, label: str, run: Run) -> None:
    first_step, total = session.step_count, session.config.steps
    status = _ProgressStatus(session, run)
    with capture_interrupts(deferred=True) as interrupt_event:
        for _ in track_progress(range(first_step, total), label, total, first_step, status.update):
            session.step()
            if session.is_collective_step and any(processes.gather(interrupt_event.is_set)):
                session.save_checkpoint()
                raise KeyboardInterrupt


def measure_step_seconds(task: Task, config: TrainConfig, hardware: Hardware) -> float:
    """Returns the median time of a few real steps of `config`, which change `task`'s weights."""
    steps_per_timing = _STEPS_PER_GPU_TIMING if hardware.device.type == "cuda" else 1
    config = config.replace(steps=_TIMING_REPEATS * steps_per_timing)
    loader = BatchLoader(task, config, hardware.device, seed=0)
    executor = create_executor(task, config, hardware, seed=0)
    steps = range(config.steps)
    batches = loader.prefetch_steps(steps) if steps_per_timing > 1 else map(loader.load_step, steps)
    durations = []
    with retain_freed_memory():
        for first_step in steps[::steps_per_timing]:
            start_time = time.perf_counter()
            for step in range(first_step, first_step + steps_per_timing):
                losses = executor.execute(step, next(batches))
            executor.synchronize()
            losses["gradient_norm"].item()
            durations.append((time.perf_counter() - start_time) / steps_per_timing)
    return median(durations)
