"""A thread pool for jobs that may last a fraction of a millisecond.

A pool of futures would cost as much as such a job: waking a thread takes that long, and so does
waiting for the GIL. Here a worker spins for a moment after each job, and it and the caller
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


def work_counter_for(parts: int) -> np.ndarray:
    """Return a new counter, laid out as ``kernels.work_counter`` describes."""
    return np.array([parts, 0, 0], np.int64)


class _Job:
    def __init__(self, work: Work, counter: np.ndarray) -> None:
        self.work: Work | None = work  # None once it is too late to join.
        self.counter = counter
        self.joined: list[threading.Lock] = []  # Each is held until its worker is done.
        self.errors: list[BaseException] = []

    def run_in_worker(self) -> None:
        done = threading.Lock()
        with done:
            self.joined.append(done)
            try:
                if work := self.work:
                    work(self.counter)
            except BaseException as error:
                self.errors.append(error)


class ThreadPool:
    def __init__(self) -> None:
        # numba takes a moment to import, and small models never need it.
        from explorer.devices.cpu.kernels import work_counter

        self._kernels = work_counter
        # Compiled here: a worker would do it after its job, and hold numba's lock across a fork.
        work_counter.finish(work_counter_for(0), work_counter_for(0), False)
        self._jobs: queue.SimpleQueue[_Job | Work | None] = queue.SimpleQueue()
        self._runs = np.zeros(1, np.int64)
        self._threads: list[threading.Thread] = []
        # The next job's counter exists before the job does, so that workers can spin on it.
        self._upcoming = collections.deque([work_counter_for(0)])
        self._is_shut_down = False
        atexit.register(self._shutdown)

    def run(self, work: Work, workers: int, parts: int) -> None:
        """Call ``work`` in this thread, and in each worker that is ready before it returns.

        All get the same work counter. Spinning workers start once a part has been claimed.
        """
        job = _Job(work, self._next_counter(workers))
        job.counter[0] = parts
        try:
            for _ in self._threads[:workers]:
                self._jobs.put(job)
            self._runs += 1
            work(job.counter)
        finally:
            job.work = None
            if job.joined:
                self._kernels.await_workers(job.counter, len(job.joined))
                for done in list(job.joined):
                    with done:
                        pass
        if job.errors:
            raise job.errors[0]

    def start(self, work: Work, workers: int, threads: int) -> None:
        """Call ``work`` in some workers, of a pool that has at least so many ``threads``.

        It gets an array with the number of runs so far, and should make way when that changes.
        """
        counter = self._next_counter(threads)
        for _ in self._threads[:workers]:
            self._jobs.put(work)
        counter[1] = 1  # As a kernel's first claim does, it starts the spinning workers.

    def _next_counter(self, workers: int) -> np.ndarray:
        if len(self._threads) < workers:
            self._spawn(workers)
        self._upcoming.append(work_counter_for(0))
        return self._upcoming.popleft()

    def _spawn(self, count: int) -> None:
        with contextlib.suppress(RuntimeError):  # No thread can start.
            while len(self._threads) < count and not self._is_shut_down:
                thread = threading.Thread(target=self._serve, name="explorer-pool", daemon=True)
                thread.start()
                self._threads.append(thread)

    def _serve(self) -> None:
        while job := self._jobs.get():
            if isinstance(job, _Job):
                job.run_in_worker()
                self._kernels.finish(job.counter, self._upcoming[0], self._jobs.empty())
            else:
                job(self._runs)
            del job  # It may hold large arrays.

    def _shutdown(self) -> None:
        """Stop the workers: none may be in compiled code while the interpreter exits."""
        threads, self._threads, self._is_shut_down = self._threads, [], True
        for _ in threads:
            self._jobs.put(None)
        for thread in threads:
            thread.join(timeout=1)
