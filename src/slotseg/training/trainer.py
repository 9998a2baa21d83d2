"""Builds a task with seeded initial weights, and trains it in a run."""

from collections.abc import Callable
from typing import NamedTuple

from slotseg.core.hardware import Hardware
from slotseg.core.randomness import seed_global_generators
from slotseg.runs.records import Record
from slotseg.runs.run import Run
from slotseg.training.loop import (
    LOG_INTERVAL_STEPS,
    TrainingSession,
    measure_step_seconds,
    train_task,
)
from slotseg.training.profiling import CostProfiler
from slotseg.training.schedule import TrainConfig
from slotseg.training.task import Task

BUDGET_STEPS = Record("steps", int)
"""The step count that a time budget was converted to."""


class Trainer(NamedTuple):
    """Trains the stages of a method.

    Attributes:
        hardware: The device and precision.
        seed: Decides the initial weights, the data order and the noise.
    """

    hardware: Hardware
    seed: int

    def fit[SomeTask: Task](
        self,
        build_task: Callable[[], SomeTask],
        config: TrainConfig,
        run: Run,
        seed_name: str,
        minutes: float | None = None,
        is_limit: bool = False,
    ) -> SomeTask:
        """Trains a task to the end, resuming from `run`, and returns it in eval mode.

        If `run` has an `initial_run`, the task starts from its weights. An earlier stage with the
        same settings and data is copied instead.

        Args:
            build_task: Returns a new task. With a time budget it is called twice.
            config: The schedule.
            run: The run or stage that receives the results.
            seed_name: Names the random stream of the initial weights; another name changes them.
            minutes: A time budget, which is converted to a step count once and then stored.
            is_limit: Whether the budget can only lower `config.steps`.
        """
        if isinstance(run.monitor, CostProfiler):
            task = self._build_task(build_task, seed_name, run)
            run.monitor.profile_stage(task, config, run, self.hardware, minutes)
            config = config.replace(steps=0, compile=False, cuda_graph=False)
            train_task(task, config, run, self.hardware, self.seed)
            return task
        if not run.is_finished:
            _reuse_initial_stage(run)
        if not run.is_finished:
            run.monitor.start_stage(run)
        if minutes and not run.is_finished:
            if run.read_record(BUDGET_STEPS) is None:
                with seed_global_generators("timing"):
                    step_seconds = measure_step_seconds(build_task(), config, self.hardware)
                run.save_record(BUDGET_STEPS, max(1, int(60 * minutes / step_seconds)))
            steps = run.require_record(BUDGET_STEPS)
            config = config.replace(steps=min(steps, config.steps) if is_limit else steps)
        task = self._build_task(build_task, seed_name, run)
        train_task(task, config, run, self.hardware, self.seed)
        return task

    def create_session(
        self,
        build_task: Callable[[], Task],
        config: TrainConfig,
        run: Run,
        seed_name: str,
        log_interval: int = LOG_INTERVAL_STEPS,
    ) -> TrainingSession:
        """Returns the session that `fit` would run, for the caller to advance step by step.

        Args:
            build_task: Returns a new task.
            config: The schedule.
            run: An unfinished run or stage.
            seed_name: Names the random stream of the initial weights.
            log_interval: The number of steps between rows of metrics.
        """
        task = self._build_task(build_task, seed_name, run)
        return TrainingSession(task, config, run, self.hardware, self.seed, log_interval)

    def _build_task[SomeTask: Task](
        self, build_task: Callable[[], SomeTask], seed_name: str, run: Run
    ) -> SomeTask:
        with seed_global_generators(self.seed, seed_name):
            task = build_task()
        if run.initial_run and run.initial_run.is_finished:
            run.initial_run.load_weights_into(task.model)
        return task


def _reuse_initial_stage(stage: Run) -> None:
    """Copies the initial run's stage if it has the settings and data of the earlier `stage`."""
    source = stage.initial_run
    if (
        stage.stage_path
        and source
        and source.is_finished
        and source.read_data_digest() == stage.read_data_digest()
        and source.read_settings() == stage.read_settings()
    ):
        stage.copy_from(source)
