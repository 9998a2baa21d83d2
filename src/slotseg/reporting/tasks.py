"""Runs the review server's long tasks in the background, one at a time."""

import threading
import traceback
from collections.abc import Callable
from typing import Literal, NamedTuple

from slotseg.core.errors import SlotsegError
from slotseg.core.progress import escape_unprintable, observe_progress


class TaskStatus(NamedTuple):
    """A task's state, a sentence for the user, and its current stage's progress from 0 to 1."""

    state: Literal["running", "succeeded", "failed"]
    message: str
    fraction: float | None = None


class TaskRunner:
    """Runs one task at a time in a daemon thread. A task that is killed resumes when repeated.

    Attributes:
        status: That of the latest task, or None before the first.
    """

    def __init__(self) -> None:
        self.status: TaskStatus | None = None
        self._lock = threading.Lock()

    def start_task(self, run_task: Callable[[], str]) -> None:
        """Starts `run_task`, which returns a sentence on its outcome.

        Raises:
            SlotsegError: Another task is running.
        """
        with self._lock:
            if self.status and self.status.state == "running":
                raise SlotsegError("Another export or retraining is running. Wait for it to end.")
            self.status = TaskStatus("running", "Starting")
        threading.Thread(target=self._run_task, args=[run_task], daemon=True).start()

    def _run_task(self, run_task: Callable[[], str]) -> None:
        try:
            with observe_progress(self._record_progress):
                self.status = TaskStatus("succeeded", escape_unprintable(run_task()))
        except (SlotsegError, OSError) as error:
            self.status = TaskStatus("failed", escape_unprintable(str(error)))
        except Exception as error:
            traceback.print_exc()
            self.status = TaskStatus("failed", f"{error!r}. The terminal has the traceback.")

    def _record_progress(self, label: str, completed: int, total: int | None) -> None:
        if total:
            self.status = TaskStatus("running", f"{label}: {completed}/{total}", completed / total)
        else:
            self.status = TaskStatus("running", f"{label}: {completed}")
