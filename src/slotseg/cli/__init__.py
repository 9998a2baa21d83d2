"""The `slotseg` process: its entry point, error reporting and exit status."""

import atexit
import gc
import io
import os
import sys
from contextlib import redirect_stdout, suppress
from typing import NoReturn

from slotseg.cli.application import app
from slotseg.cli.message_style import COMMAND_LINE_STYLE
from slotseg.core.errors import SlotsegError, use_message_style
from slotseg.core.interrupts import capture_interrupts

_INTERRUPTED_STATUS = 130
_GC_THRESHOLD = 100_000
_RESUMABLE_COMMANDS = {"discover", "finetune", "segment", "train"}


def run() -> None:
    """Runs `main` as the entry point of a dedicated process.

    Garbage collection while PyTorch is imported, and interpreter teardown afterwards, take seconds.
    So collections are made rare, and the process exits right after the libraries' exit handlers.
    """
    status = 1

    @atexit.register
    def exit_without_teardown() -> None:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)

    gc.set_threshold(_GC_THRESHOLD)
    try:
        main()
    except SystemExit as exit_request:
        status = int(exit_request.code or 0)


def main() -> None:
    """Runs the command in `sys.argv`, and reports expected errors in one line.

    Raises:
        SystemExit: Always. The status is 0 for success, 1 for an error, 2 for invalid usage, and
            130 for an interrupt.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # In a distributed job, only rank 0 prints results.
    rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
    with (
        redirect_stdout(sys.stdout if rank == 0 else io.StringIO()),
        capture_interrupts(deferred=False) as interrupt,
        use_message_style(COMMAND_LINE_STYLE),
    ):
        try:
            app()
        except BaseException as error:
            # Some libraries wrap a KeyboardInterrupt in their own exception type.
            if interrupt.is_set() or getattr(error, "code", None) == _INTERRUPTED_STATUS:
                is_resumable = _RESUMABLE_COMMANDS.intersection(sys.argv[1:2])
                message = "Stopped. Rerun the command to resume." if is_resumable else "Stopped."
                _exit_with_message(message, _INTERRUPTED_STATUS)
            if isinstance(error, SlotsegError):
                _exit_with_message(f"Error: {error}")
            if isinstance(error, OSError):
                _exit_with_message(f"Error: {_describe_os_error(error)}")
            raise


def _describe_os_error(error: OSError) -> str:
    cause = error.strerror or str(error)
    if error.filename:
        cause += f" ({error.filename})"
    return f"{cause}. Fix the cause and rerun the command."


def _exit_with_message(message: str, status: int = 1) -> NoReturn:
    from slotseg.core.progress import log_message

    log_message(message)
    sys.exit(status)
