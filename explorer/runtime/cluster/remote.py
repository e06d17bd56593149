"""What a worker is sent, and what it does with it.

Each payload is Dask data of that one worker, so what the worker builds from it lasts until the
client lets go of it.
"""

import math
import pickle
import threading
from dataclasses import dataclass, field
from typing import Any

import distributed
import numpy as np

from explorer.devices import select_device
from explorer.graph.graph import Graph
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Batch
from explorer.runtime.padding import Padding
from explorer.runtime.shared_budget import CACHE_SHARE
from explorer.runtime.worker import Answers, BatchState, Job, LocalWorker

_LOCK = threading.Lock()  # A worker takes one batch at a time, and so does its device.


@dataclass(eq=False)
class Payload:
    built: Any = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what was built, since Dask may move a payload to disk or elsewhere."""
        return vars(self) | {"built": None}


@dataclass(eq=False)
class ModelPayload(Payload):
    graph: Graph
    reference_graph: Graph
    reference_plan: Plan
    device: str  # As `select_device` takes it.
    cache_bytes: int | None

    def worker(self) -> LocalWorker:
        if self.built is None:
            device, budget = select_device(self.device), self.cache_bytes
            if budget is None:
                # Several workers may share a machine's memory.
                limit = distributed.get_worker().memory_manager.memory_limit
                budget = int(CACHE_SHARE * device.free_bytes(limit or math.inf))
            self.built = LocalWorker(
                self.graph, self.reference_graph, self.reference_plan, device, budget
            )
        return self.built


@dataclass(eq=False)
class BatchPayload(Payload):
    number: int
    feeds: Batch
    labels: np.ndarray | None
    padding: Padding
    original: Answers | None

    def state(self, worker: LocalWorker) -> BatchState:
        if self.built is None or self.built.cache.whole is not worker.cache:
            self.built = BatchState(
                self.number,
                self.feeds,
                self.labels,
                self.padding,
                worker.cache.section(),
                self.original,
            )
        return self.built


@dataclass(eq=False)
class JobPayload(Payload):
    pickled: bytes  # So that each worker has its own, even in the client's process.

    def job(self) -> Job[Any]:
        if self.built is None:
            self.built = pickle.loads(self.pickled)
        return self.built


def do(model: ModelPayload, job: JobPayload, state: BatchPayload) -> Any:
    with _LOCK:
        worker = model.worker()
        return worker.do(job.job(), state.state(worker), lambda: False)
