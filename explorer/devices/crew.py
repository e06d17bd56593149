"""Threads that join the calling one for a job that may last a fraction of a millisecond.

A pool of futures would cost as much as such a job: waking a thread takes that long, and so does
waiting for the GIL. Here a helper stays awake for a moment after each job, and it and the caller
each need the GIL only while the other is in compiled code.
"""

import atexit
import collections
import contextlib
import queue
import threading
from collections.abc import Callable

import numpy as np

Work = Callable[[np.ndarray], object]


def turns_for(parts: int) -> np.ndarray:
    """See ``kernels.turns``."""
    return np.array([parts, 0, 0], np.int64)


class _Job:
    def __init__(self, work: Work, turns: np.ndarray) -> None:
        self.work: Work | None = work  # None once it is too late to join.
        self.turns = turns
        self.joined: list[threading.Lock] = []  # Each is held until its helper is done.
        self.errors: list[BaseException] = []

    def help(self) -> None:
        done = threading.Lock()
        with done:
            self.joined.append(done)
            try:
                if work := self.work:
                    work(self.turns)
            except BaseException as error:
                self.errors.append(error)


class Crew:
    def __init__(self) -> None:
        # numba takes a moment to import, and small models never need it.
        from explorer.devices.kernels import turns

        self._kernels = turns
        # Compiled here: a helper would do it after its job, and hold numba's lock across a fork.
        turns.leave(turns_for(0), turns_for(0), False)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        # The next job's turns exist before it does, so that helpers can watch them.
        self._upcoming = collections.deque([turns_for(0)])
        self._is_dismissed = False
        atexit.register(self._dismiss)

    def run(self, work: Work, helpers: int, parts: int) -> None:
        """Call ``work`` here, and in those helpers that are ready before it returns.

        All get the same turns. Helpers that are awake start once a part has been claimed.
        """
        self._upcoming.append(turns_for(0))
        job = _Job(work, self._upcoming.popleft())
        job.turns[0] = parts
        if len(self._threads) < helpers:
            self._hire(helpers)
        try:
            for _ in self._threads[:helpers]:
                self._jobs.put(job)
            work(job.turns)
        finally:
            job.work = None
            if job.joined:
                self._kernels.await_helpers(job.turns, len(job.joined))
                for done in list(job.joined):
                    with done:
                        pass
        if job.errors:
            raise job.errors[0]

    def _hire(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start.
            while len(self._threads) < count and not self._is_dismissed:
                thread = threading.Thread(target=self._serve, name="explorer-crew", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job.help()
            self._kernels.leave(job.turns, self._upcoming[0], self._jobs.empty())

    def _dismiss(self) -> None:
        """No helper may be in compiled code while the interpreter is taken down."""
        threads, self._threads, self._is_dismissed = self._threads, [], True
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join(timeout=1)
