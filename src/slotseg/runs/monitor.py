"""The interface through which a caller observes a run and its stages while they train."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slotseg.runs.run import Run


class RunMonitor:
    """Receives the events of a training run. This base class ignores them."""

    def start_stage(self, run: "Run") -> None:
        """Is called before the task of the unfinished run or stage `run` is built."""

    def log_metrics(self, run: "Run", step: int, metrics: Mapping[str, float]) -> None:
        """Receives the `metrics` that the run or stage `run` has logged after `step` steps."""

    def validate_run(self, run: "Run", step: int) -> None:
        """Is called every `validate_every` steps, once `run` has a checkpoint of `step`."""

    def estimate_later_seconds(self, run: "Run") -> float | None:
        """Returns the training time of the stages after `run`, or None if it is unknown."""
        return None
