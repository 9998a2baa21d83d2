"""Progress bars and messages, on standard error."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

# Importing rich draws a number from the caller's generator.
_random_state = random.getstate()
try:
    from rich import progress, table
    from rich.console import Console
finally:
    random.setstate(_random_state)

PROGRESS_LINE_INTERVAL_SECONDS = 30.0
"""How often progress is printed when standard error is not a terminal."""

# Messages hold file names, so nothing is interpreted as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_is_suppressed = ContextVar("is_suppressed", default=False)
_progress_observer: ContextVar[Callable[[str, int, int | None], None] | None] = ContextVar(
    "progress_observer", default=None
)
_LOG_LEVEL_LOCK = threading.RLock()
_BAR_WIDTH = 20


def escape_unprintable(text: str) -> str:
    """Returns `text` with control characters and undecodable bytes as escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_count(count: int, noun: str) -> str:
    """Returns `count` followed by `noun`, with a plural s unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_duration(seconds: float) -> str:
    """Returns `seconds` as H:MM:SS, preceded by the number of days if there are any."""
    return str(timedelta(seconds=round(seconds)))


def log_message(text: str) -> None:
    """Prints `text` as one line, unless this thread is inside `suppress_messages`."""
    if not _is_suppressed.get():
        console.print(escape_unprintable(text))


def log_skipped(name: str, cause: str) -> None:
    """Prints that the input `name` was skipped because of `cause`."""
    log_message(f"Skipped {name}: {cause}.")


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Discards this thread's messages and progress bars inside the block."""
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


@contextmanager
def observe_progress(observer: Callable[[str, int, int | None], None]) -> Iterator[None]:
    """Calls `observer` with the label, completed count and total of this thread's progress bars."""
    token = _progress_observer.set(observer)
    try:
        yield
    finally:
        _progress_observer.reset(token)


@contextmanager
def suppress_library_logs(*logger_names: str) -> Iterator[None]:
    """Limits the named loggers to errors inside the block, and then restores their levels."""
    with _LOG_LEVEL_LOCK:
        levels = {logger: logger.level for logger in map(logging.getLogger, logger_names)}
        try:
            for logger in levels:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


def track_progress[Item](
    items: Iterable[Item],
    label: str,
    total: int | None,
    completed: int = 0,
    get_status: Callable[[], str] | None = None,
) -> Iterator[Item]:
    """Yields `items` while showing a progress bar, or periodic lines if there is no terminal.

    Args:
        items: The work, one item for each unit of progress.
        label: The name of the work.
        total: The number of units, if known.
        completed: The units that were done before the first of `items`.
        get_status: Returns text to show after each item, in place of the remaining time.
    """
    if _is_suppressed.get():
        yield from items
        return
    status_column = progress.TextColumn(
        "{task.fields[status]}", markup=False, table_column=table.Column(no_wrap=False)
    )
    with progress.Progress(
        progress.TextColumn("{task.description:<22}", markup=False),
        progress.BarColumn(_BAR_WIDTH),
        progress.MofNCompleteColumn(),
        status_column if get_status else progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as bar:
        task_id = bar.add_task(label, total=total, completed=completed, status="")
        last_line_time = time.monotonic()
        for item in items:
            yield item
            bar.update(task_id, advance=1, status=get_status() if get_status else "")
            if observer := _progress_observer.get():
                observer(label, int(bar.tasks[0].completed), total)
            is_line_due = time.monotonic() - last_line_time >= PROGRESS_LINE_INTERVAL_SECONDS
            if is_line_due and not console.is_interactive:
                log_message(_format_progress_line(bar.tasks[0]))
                last_line_time = time.monotonic()


def _format_progress_line(task: progress.Task) -> str:
    line = f"{task.description}: {task.completed:.0f}"
    if task.total is not None:
        line += f"/{task.total:.0f}"
    if status := task.fields["status"]:
        return f"{line}, {status}"
    if task.time_remaining is None:
        return line
    return f"{line}, {format_duration(task.time_remaining)} left"
