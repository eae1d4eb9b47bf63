"""Keeps other libraries' chatter out of the terminal, and out of what `--json` prints."""

import ctypes
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path


@contextmanager
def quiet() -> Iterator[None]:
    """For Python code."""
    logging.disable(logging.WARNING)
    unread = io.StringIO()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stderr(unread),
            redirect_stdout(unread),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def silenced(descriptor: int) -> Iterator[None]:
    """For native code, which writes straight to standard output (1) or standard error (2)."""
    sys.stdout.flush()
    saved = os.dup(descriptor)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # C would hold on to the text until the process ends.
        os.dup2(saved, descriptor)
        os.close(saved)
