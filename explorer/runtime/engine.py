"""A loaded model, with the place where its batches are run."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

from explorer.graph.graph import Graph
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Batch
from explorer.runtime.calibrator import Calibrator
from explorer.runtime.compile import Restrictions, compile
from explorer.runtime.program import Program
from explorer.runtime.worker import Backend, BatchState, Cancel, Job, LocalWorker, Outcome


class Engine:
    """Compiles plans and dispatches jobs for one model. Whoever runs batches holds ``lock``."""

    def __init__(self, worker: LocalWorker, calibration: Sequence[Batch]) -> None:
        self.worker, self.lock = worker, threading.RLock()
        reference_plan = worker.reference.plan
        self.calibrator = Calibrator(worker.executor, calibration, reference_plan, worker.cache)
        self._thread = threading.local()

    def program(self, plan: Plan) -> Program:
        """Return a plan calibrated and compiled."""
        return self.worker.program_of(plan, self.calibrator)

    def deployed(self, plan: Plan, target: Restrictions) -> Graph:
        """Return the graph that an export of a plan holds, with the weights that runs read."""
        executor = self.worker.executor
        return executor.weights.deployed(compile(executor.graph, plan, target, self.calibrator))

    @property
    def backend(self) -> Backend:
        """Where this thread's batches are run."""
        return getattr(self._thread, "backend", self.worker)

    @contextlib.contextmanager
    def using(self, backend: Backend) -> Iterator[None]:
        """Run this thread's batches elsewhere for a while."""
        before, self._thread.backend = self.backend, backend
        try:
            yield
        finally:
            self._thread.backend = before

    def map(
        self, jobs: Iterable[Job[Outcome]], states: Sequence[BatchState], cancelled: Cancel
    ) -> Iterator[Outcome]:
        return self.backend.map(jobs, states, cancelled)
