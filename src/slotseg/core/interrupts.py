"""Handling of Ctrl-C, which must not interrupt a weight update or be reported as an error."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def capture_interrupts(deferred: bool) -> Iterator[threading.Event]:
    """Yields an event that SIGINT sets. Outside the main thread it is never set.

    Args:
        deferred: If true, SIGINT only sets the event; otherwise it also raises KeyboardInterrupt.
    """
    interrupt_event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupt_event
        return

    def handle_signal(*_: object) -> None:
        interrupt_event.set()
        if not deferred:
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, handle_signal)
    try:
        yield interrupt_event
    finally:
        signal.signal(signal.SIGINT, previous_handler)
