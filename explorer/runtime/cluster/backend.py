"""Handing jobs to workers, and their outcomes back in order, whichever workers are lost.

A batch goes to a worker that has it if it can, since that worker has its activations too. That is
why the choice is made here, and not by Dask's scheduler.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import distributed
from distributed.comm import CommClosedError

from explorer.errors import DeviceError, ExplorerError, InputError
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.cluster import remote
from explorer.runtime.worker import BatchState, Cancel, Job, LocalWorker, Outcome

PATIENCE_SECONDS = 60  # Without any worker.
_POLL_SECONDS = 0.5
_IN_FLIGHT = 2  # For each worker, so that it need not wait for the client.
_AHEAD = 16  # For each worker: how many outcomes may wait for an earlier one.
_MOST_LOSSES = 3  # Of workers under one batch, which is then likely their cause.


@dataclass(eq=False)
class _Worker:
    """A Dask worker, with the futures of the payloads that it has been sent."""

    address: str
    model: Any = None
    states: weakref.WeakKeyDictionary[BatchState, Any] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    jobs: weakref.WeakKeyDictionary["_Packed", Any] = field(
        default_factory=weakref.WeakKeyDictionary
    )


@dataclass(eq=False)
class _Packed:
    pickled: bytes


@dataclass(eq=False)
class _Task:
    job: _Packed
    state: BatchState
    worker: _Worker | None = None
    future: Any = None
    outcome: Any = None
    is_done: bool = False
    losses: int = 0


class DaskBackend:
    """Runs one model's jobs on one client's workers."""

    def __init__(
        self, client: Any, local_worker: LocalWorker, device: str, cache_bytes: int | None
    ) -> None:
        if not isinstance(client, distributed.Client) or client.asynchronous:
            raise InputError(
                "client must be a dask.distributed.Client that is not asynchronous, such as "
                f"Client(cluster), not {type(client).__name__}."
            )
        self.client, self._local_worker = client, local_worker
        self._settings = device, cache_bytes
        self._workers: dict[str, _Worker] = {}
        self._lock = threading.RLock()

    def map(
        self, jobs: Iterable[Job[Outcome]], states: Sequence[BatchState], cancelled: Cancel
    ) -> Iterator[Outcome]:
        waiting = (_Task(job, state) for job in map(_packed, jobs) for state in states)
        window = list(itertools.islice(waiting, 1))
        try:
            while window:
                if cancelled():
                    raise Cancelled
                with self._lock, self._explaining_disconnection():
                    self._find_workers(cancelled)
                    room = _AHEAD * len(self._workers) - len(window)
                    window += itertools.islice(waiting, max(room, 0))
                    self._hand_out(window)
                    self._collect([task for task in window if task.future is not None])
                while window and window[0].is_done:
                    yield window.pop(0).outcome
                    window += itertools.islice(waiting, int(not window))
        finally:
            for task in window:
                task.future = None  # Dask drops a task that no one waits for.

    def close(self) -> None:
        """Drop the futures now. Dask's timeouts leave cycles that would hold them for a while."""
        with self._lock:
            for worker in self._workers.values():
                worker.model = None
                worker.states.clear()
                worker.jobs.clear()
            self._workers = {}

    def _find_workers(self, cancelled: Cancel) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (addresses := self.client.nthreads()):
            if cancelled():
                raise Cancelled
            if time.monotonic() > deadline:
                raise DeviceError(
                    f"The Dask cluster has had no worker for {PATIENCE_SECONDS} s. Start some, or "
                    "leave out client to run here."
                )
            time.sleep(_POLL_SECONDS)
        self._workers = {each: self._workers.get(each) or _Worker(each) for each in addresses}

    def _hand_out(self, window: list[_Task]) -> None:
        load = Counter(task.worker for task in window if task.future is not None)
        free = [task for task in window if task.future is None and not task.is_done]
        for turn in range(_IN_FLIGHT):
            for worker in list(self._workers.values()):
                if load[worker] <= turn and (task := self._choose(free, worker, load)):
                    free.remove(task)
                    load[worker] += 1
                    self._start(task, worker)

    def _choose(
        self, free: list[_Task], worker: _Worker, load: Counter[_Worker | None]
    ) -> _Task | None:
        """Prefer its own batch, then no one's. Take another's only if this one would be idle."""
        if own := next((task for task in free if task.state in worker.states), None):
            return own
        holders = [[w for w in self._workers.values() if t.state in w.states] for t in free]
        new = (task for task, held in zip(free, holders, strict=True) if not held)
        late = (t for t, held in zip(free, holders, strict=True) if all(load[w] for w in held))
        return next(new, None) or (None if load[worker] else next(late, None))

    def _start(self, task: _Task, worker: _Worker) -> None:
        state, task.worker = task.state, worker
        try:
            if worker.model is None:
                worker.model = self._send_model(worker)
            if state not in worker.states:
                payload = remote.BatchPayload(
                    state.number, state.feeds, state.labels, state.padding, state.original
                )
                worker.states[state] = self._send(payload, worker)
            if task.job not in worker.jobs:
                worker.jobs[task.job] = self._send(remote.JobPayload(task.job.pickled), worker)
            payloads = worker.model, worker.jobs[task.job], worker.states[state]
            task.future = self.client.submit(
                remote.do, *payloads, workers=[worker.address], pure=False
            )
        except ExplorerError:
            raise
        except (OSError, KeyError, CancelledError) as error:  # The worker has just gone.
            self._lose(task, error)
            time.sleep(_POLL_SECONDS)  # For the scheduler to notice.

    def _send_model(self, worker: _Worker) -> Any:
        self._check_installation(worker.address)
        local_worker, reference = self._local_worker, self._local_worker.reference
        model = local_worker.executor.graph, reference.graph, reference.plan
        return self._send(remote.ModelPayload(*model, *self._settings), worker)

    def _check_installation(self, address: str) -> None:
        # A nested function is pickled whole, so a worker can call it without this package.
        def version() -> str | None:
            from importlib import metadata, util

            try:
                return metadata.version("precision-explorer")
            except metadata.PackageNotFoundError:
                return "" if util.find_spec("explorer") else None  # A checkout has no version.

        ours, theirs = version(), self.client.run(version, workers=[address])[address]
        if theirs is None or (ours and theirs and ours != theirs):
            raise DeviceError(
                f"The worker at {address} has {f'version {theirs} of' if theirs else 'no'} "
                "precision-explorer. Install the client's version on every worker."
            )

    def _send(self, payload: remote.Payload, worker: _Worker) -> Any:
        return self.client.scatter(payload, workers=[worker.address], hash=False, timeout=1)

    def _collect(self, running: list[_Task]) -> None:
        if not running:
            time.sleep(_POLL_SECONDS)
            return
        with contextlib.suppress(TimeoutError, CancelledError):
            distributed.wait([t.future for t in running], _POLL_SECONDS, "FIRST_COMPLETED")
        for task in running:
            if task.future.done():
                self._take(task)
            elif task.worker not in self._workers.values():
                self._lose(task, None)

    def _take(self, task: _Task) -> None:
        future, task.future = task.future, None
        try:
            task.outcome, task.is_done = future.result(), True
        except (CancelledError, distributed.KilledWorker) as error:
            self._lose(task, error)

    def _lose(self, task: _Task, error: BaseException | None) -> None:
        """Forget what the task's worker was sent, and let any worker take the task."""
        assert task.worker
        if self._workers.get(task.worker.address) is task.worker:
            del self._workers[task.worker.address]
        task.future, task.losses = None, task.losses + 1
        if task.losses > _MOST_LOSSES:
            raise DeviceError(
                f"{task.losses} Dask workers were lost while they had batch {task.state.number}. "
                "If they ran out of memory, give them more, or use smaller batches or a lower "
                "cache_bytes. Their logs say more."
            ) from error

    @contextlib.contextmanager
    def _explaining_disconnection(self) -> Iterator[None]:
        try:
            if self.client.status != "running":
                raise ConnectionError(f"it is {self.client.status}")
            yield
        except Exception as error:
            if self.client.status == "running" and not isinstance(error, CommClosedError):
                raise
            raise DeviceError(
                f"The Dask client has no scheduler ({error}). Make a new Client, or leave out "
                "client to run here."
            ) from error


def _packed(job: Job[Any]) -> _Packed:
    try:
        return _Packed(cloudpickle.dumps(job))
    except Exception as error:  # Whatever the objects in the metric's closure raise.
        raise InputError(
            f"The metric cannot be sent to the workers: {error}. Let it use only what can be "
            "pickled."
        ) from error
