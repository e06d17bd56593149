"""Sparing a load or a run most of Python's full collections of garbage.

Both make many small objects that last. Each full collection visits all of them and frees none,
which takes a tenth of the time on a model of thousands of layers.
"""

import contextlib
import gc
import threading
from collections.abc import Iterator

_RARER = 10
_LOCK = threading.Lock()


@contextlib.contextmanager
def rare_full_collections() -> Iterator[None]:
    if not _LOCK.acquire(blocking=False):  # An outer call, or another thread, has seen to it.
        yield
        return
    young, middle, old = gc.get_threshold()
    try:
        gc.set_threshold(young, middle, old * _RARER)
        yield
    finally:
        gc.set_threshold(young, middle, old)
        _LOCK.release()
