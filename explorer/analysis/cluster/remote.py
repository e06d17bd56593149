"""What a worker is sent, and what it does with it.

Each parcel is Dask data of that one worker, so what the worker builds from it lasts until the
client lets go of it.
"""

import pickle
import threading
from dataclasses import dataclass, field
from typing import Any

import distributed
import numpy as np

from explorer.analysis.figures.comparison import Comparison
from explorer.analysis.reruns.batch_pass import Batch
from explorer.analysis.reruns.cache import CACHE_SHARE
from explorer.analysis.reruns.station import Case, Job, Station
from explorer.devices import CPU, select_device
from explorer.graph.graph import Graph
from explorer.precision.plan import Plan

_LOCK = threading.Lock()  # A station takes one batch at a time, and so does its device.


@dataclass(eq=False)
class Parcel:
    built: Any = field(default=None, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """Dask may move a parcel to disk, or to another worker."""
        return vars(self) | {"built": None}


@dataclass(eq=False)
class ModelParcel(Parcel):
    graph: Graph
    reference_graph: Graph
    reference_plan: Plan
    device: str  # As `select_device` takes it.
    cache_bytes: int | None

    def station(self) -> Station:
        if self.built is None:
            device, budget = select_device(self.device), self.cache_bytes
            if budget is None:
                # Several workers may share a machine's memory.
                limit = distributed.get_worker().memory_manager.memory_limit
                free = device.free_bytes()
                budget = int(CACHE_SHARE * (min(free, limit) if limit and device is CPU else free))
            self.built = Station(
                self.graph, self.reference_graph, self.reference_plan, device, budget
            )
        return self.built


@dataclass(eq=False)
class CaseParcel(Parcel):
    number: int
    feeds: Batch
    labels: np.ndarray | None
    comparison: Comparison

    def case(self, station: Station) -> Case:
        if self.built is None or self.built.cache.whole is not station.cache:
            self.built = Case(
                self.number, self.feeds, self.labels, self.comparison, station.cache.section()
            )
        return self.built


@dataclass(eq=False)
class JobParcel(Parcel):
    pickled: bytes  # So that each worker has its own, even in the client's process.

    def job(self) -> Job[Any]:
        if self.built is None:
            self.built = pickle.loads(self.pickled)
        return self.built


def do(model: ModelParcel, job: JobParcel, case: CaseParcel) -> Any:
    with _LOCK:
        station = model.station()
        return station.do(job.job(), case.case(station), lambda: False)
