"""Monitors a training run of any method: validation, loggers and the time over all stages."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from slotseg.api.cost import estimate_cost
from slotseg.api.methods import open_method
from slotseg.core.config import flatten_settings
from slotseg.core.distributed import processes
from slotseg.core.errors import SlotsegError
from slotseg.core.hardware import Hardware
from slotseg.core.progress import log_message, suppress_messages
from slotseg.runs.monitor import RunMonitor
from slotseg.runs.run import Run
from slotseg.training.loggers import ExperimentLogger
from slotseg.training.profiling import StageCost

# Timing the later stages takes seconds, which only a last stage of this many examples repays.
_MIN_EXAMPLES_TO_TIME_STAGES = 10_000
_SCORES_IN_MESSAGE = 3


class TrainingMonitor(RunMonitor):
    """Validates checkpoints, and sends the metrics and example images of all stages to loggers.

    Args:
        config: The config of the whole run.
        data: The data that `train` was given.
        hardware: The device to validate on.
        loggers: The open loggers; none outside the main process.
    """

    def __init__(
        self, config: Any, data: Any, hardware: Hardware, loggers: Sequence[ExperimentLogger]
    ) -> None:
        self._config = config
        self._data = data
        self._hardware = hardware
        self._loggers = loggers
        self._stage_costs: list[StageCost] | None = None

    def start_stage(self, run: Run) -> None:
        """Times all stages once, if `run` is not the last stage of a long training."""
        if self._stage_costs is not None or not run.stage_path or processes.world_size > 1:
            return
        self._stage_costs = []
        schedule = self._config.training.train
        if schedule.steps * schedule.batch_size >= _MIN_EXAMPLES_TO_TIME_STAGES:
            log_message("Timing the stages.")
            try:
                self._stage_costs = estimate_cost(self._config, self._hardware).stages
            except SlotsegError as error:
                log_message(f"The time over all stages is unknown. {error}")

    def estimate_later_seconds(self, run: Run) -> float | None:
        """Returns the measured time of the stages after `run`, or None if they were not timed."""
        costs = self._stage_costs or []
        paths = [cost.stage_path for cost in costs]
        if run.stage_path not in paths:
            return None
        return sum(cost.seconds for cost in costs[paths.index(run.stage_path) + 1 :])

    def log_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        """Logs `metrics` at `step`, with the stage path of `run` before their names."""
        named_metrics = {_qualify_name(run, name): value for name, value in metrics.items()}
        for logger in self._loggers:
            logger.log_metrics(named_metrics, step)

    def validate_run(self, run: Run, step: int) -> None:
        """Scores the checkpoint of `run`, and logs the scores, warnings and example images.

        A failure is reported, and does not stop the training.
        """
        if "task" not in run.read_settings():
            # An auxiliary stage, such as the predictor, has no scores of its own.
            return
        try:
            with suppress_messages():
                result = open_method(run, self._hardware).validate_checkpoint(self._data)
        except SlotsegError as error:
            log_message(f"Step {step} could not be validated. {error}")
            return
        scores = dict(_list_scalars(result.scores._asdict())) if result.scores else {}
        if scores:
            first_scores = list(scores.items())[:_SCORES_IN_MESSAGE]
            summary = ", ".join(f"{name} {value:.3g}" for name, value in first_scores)
            log_message(f"Validation at step {step}: {summary}")
        if result.warnings is not None:
            scores["collapse_warnings"] = len(result.warnings)
            for warning in result.warnings:
                log_message(f"Check the masks at step {step}. {warning}")
        if scores:
            run.log_metrics({"step": step} | {f"validation/{k}": v for k, v in scores.items()})
        self._log_images(run, step)

    def _log_images(self, run: Run, step: int) -> None:
        for logger in self._loggers:
            for name in run.list_image_names(prefix=""):
                if image := run.read_image(name):
                    logger.log_image(_qualify_name(run, f"examples/{name}"), image, step)


def _qualify_name(run: Run, name: str) -> str:
    return "/".join([*run.stage_path, name])


def _list_scalars(scores: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yields the finite real-valued scores by dotted name, and the mean of each per-step curve."""
    for name, value in flatten_settings(scores).items():
        if isinstance(value, list) and value and all(isinstance(item, float) for item in value):
            value = sum(value) / len(value)
        if isinstance(value, float) and math.isfinite(value):
            yield name, value
