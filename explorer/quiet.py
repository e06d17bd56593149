"""Keeping what a C library prints out of standard output."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()


@contextlib.contextmanager
def stdout_to(descriptor: int) -> Iterator[None]:
    """This holds for the whole process, so other threads take turns."""
    with _LOCK, contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A process may have no standard output.
            before = os.dup(1)
            stack.callback(os.close, before)
            stack.callback(os.dup2, before, 1)
            stack.callback(_flush)
            _flush()
            os.dup2(descriptor, 1)
        yield


def _flush() -> None:
    """Into a pipe, C keeps its text until the process ends."""
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
