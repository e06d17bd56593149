"""Parallel loops on the CPU, with results that do not depend on the number of cores.

Work is cut into tasks by its shape alone, and a task gives the same bits on any thread. BLAS is
held to one thread meanwhile: its own pool would cut products differently for each thread count,
and would spin on the cores that the kernels need.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from explorer.devices.cpu.thread_pool import ThreadPool, Work, work_counter_for

Task = TypeVar("Task")

_CORES = os.cpu_count() or 1


class _Blas:
    """Holds BLAS to one thread for as long as any thread is inside."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: list[int] = []
        self.inside: set[int] = set()

    @functools.cached_property
    def _libraries(self) -> list[Any]:
        import threadpoolctl

        return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> int:
        """Return how many threads BLAS had, which is how users limit ours."""
        try:
            with self._lock:
                if not self.inside:
                    self._counts = self._present()
                self.inside.add(threading.get_ident())
                # In each thread, since some libraries keep a limit for each.
                self._set([1] * len(self._counts))
                return min(self._counts, default=_CORES)
        except BaseException:  # An interrupt must not leave the user's NumPy with one thread.
            self.__exit__()
            raise

    def __exit__(self, *_error: object) -> None:
        thread = threading.get_ident()
        with self._lock:
            try:
                if self.inside == {thread}:
                    self._set(self._counts)
            except KeyboardInterrupt:
                self._set(self._counts)
                raise
            finally:
                self.inside.discard(thread)

    def threads(self) -> int:
        with self._lock:
            return min(self._counts if self.inside else self._present(), default=_CORES)

    def _present(self) -> list[int]:
        return [library.get_num_threads() or 1 for library in self._libraries]

    def _set(self, counts: list[int]) -> None:
        for library, own, count in zip(self._libraries, self._counts, counts, strict=True):
            if own > 1:
                # From threadpoolctl 3.8, OpenBLAS ignores all threads but the first that set it.
                release = getattr(library, "clear_controlling_thread", lambda force: None)
                release(force=True)
                library.set_num_threads(count)
                release(force=True)


_blas, _ALREADY_SERIAL = _Blas(), contextlib.nullcontext()


def serial_blas() -> contextlib.AbstractContextManager[object]:
    """Hold BLAS to one thread. A nested use does nothing, so an interrupt cannot unbalance it."""
    return _ALREADY_SERIAL if threading.get_ident() in _blas.inside else _blas


def thread_count() -> int:
    return _blas.threads()


pool = functools.cache(ThreadPool)
_worker = threading.local()


def _forget_threads() -> None:
    """Start afresh after a fork: the parent's threads are gone, and one may have held the lock."""
    global _blas
    _blas = _Blas()
    pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def parallel_for(work: Callable[[Task], object], tasks: Sequence[Task]) -> None:
    """Call ``work`` on every task. The calling thread takes part, so busy workers delay nothing."""
    remaining: Iterator[Task] = iter(list(tasks))
    caller, errors = threading.get_ident(), cast(Any, np.geterr())

    def drain(counter: np.ndarray) -> None:
        try:
            if threading.get_ident() == caller:
                counter[1] = 1  # As a kernel's first claim does, it starts the workers.
            elif not vars(_worker):
                with serial_blas():  # Where a library keeps a limit for each thread, it now stays.
                    _worker.is_serial = True
            with np.errstate(**errors):
                for task in remaining:
                    work(task)
        finally:
            for _ in remaining:  # After an error or an interrupt, no more work starts.
                pass

    with serial_blas():
        parallel_kernel(drain, len(tasks), fewest=1)


def parallel_kernel(work: Work, parts: int, *, fewest: int = 4) -> None:
    """Call a kernel on several threads, each of which claims parts until none is left.

    It is for parts so short that a return to Python after each would be slow. The kernel's last
    argument is a work counter. There is at most one thread for every ``fewest`` parts.
    """
    if parts >= 2 * fewest and (threads := min(_blas.threads(), parts // fewest)) > 1:
        pool().run(work, threads - 1, parts)
    else:
        work(work_counter_for(parts))


@functools.lru_cache(maxsize=4096)
def pieces(length: int, most: int, *, multiple: int = 1) -> tuple[tuple[int, int], ...]:
    """Cut a range into the fewest nearly equal pieces that are at most ``most`` long."""
    units = -(-length // multiple)
    count = -(-units // max(most // multiple, 1))
    edges = [units * index // count * multiple for index in range(count)]
    return tuple(itertools.pairwise([*edges, length]))
