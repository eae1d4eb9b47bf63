"""Turning SIGTERM and Ctrl-C into a request that the loop grants between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from bittrue.errors import RunError


class Interrupted(RunError):
    """Training was asked to stop, and has saved its state where it has a file for it."""


@contextmanager
def stop_requests(enabled: bool) -> Iterator[threading.Event]:
    """Yields an event that the first signal sets. A second Ctrl-C stops at once."""
    requested = threading.Event()

    def request(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    is_allowed = enabled and threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_allowed else ()
    previous = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
