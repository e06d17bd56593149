"""A model on one device, where batches are run. A worker of a cluster has one of its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from explorer.analysis.figures.comparison import Comparison
from explorer.analysis.figures.drift import Layout
from explorer.analysis.reruns.batch_pass import Batch
from explorer.analysis.reruns.cache import ActivationCache, Cache
from explorer.analysis.reruns.checkpoints import LEVELS, checkpoints
from explorer.analysis.reruns.program import Program
from explorer.devices import Array, Device
from explorer.graph.executor import Executor
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.precision.plan import Plan

Outcome = TypeVar("Outcome", covariant=True)
Cancel = Callable[[], bool]

_RECENT_PLANS = 3  # Enough to toggle a layer, take that back, and toggle another.


@dataclass(eq=False)
class Case:
    """A batch, with what its station keeps of it."""

    number: int
    feeds: Batch
    labels: np.ndarray | None
    comparison: Comparison
    cache: ActivationCache
    masks: dict[str, Array] | None = field(default=None, init=False)  # On the device.
    # The reference's outputs, for the first batch alone.
    expected: dict[str, np.ndarray] | None = field(default=None, init=False)

    def layouts(
        self, reference: Program, outputs: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, Layout]:
        """``outputs`` are the reference's, if they are at hand."""
        return self.comparison.layouts(reference, self.number, self.feeds, self.cache, outputs)


class Job(Protocol[Outcome]):
    """What to do with each batch. It can be pickled, and gives the same on any station."""

    def __call__(self, station: "Station", case: Case, cancelled: Cancel) -> Outcome: ...


class Site(Protocol):
    """Where jobs are done: a Station, or a cluster."""

    def map(
        self, jobs: Iterable[Job[Outcome]], cases: Sequence[Case], cancelled: Cancel
    ) -> Iterator[Outcome]:
        """Yield the outcome of the first job for each case in order, and then the next job's."""


class Station:
    def __init__(
        self,
        graph: Graph,
        reference_graph: Graph,
        reference_plan: Plan,
        device: Device,
        cache_bytes: int,
    ) -> None:
        self.device, self.executor = device, Executor(graph, device)
        original = self.executor if reference_graph is graph else Executor(reference_graph, device)
        self.reference = Program(original, reference_plan)
        self._executors = list(dict.fromkeys((self.executor, original)))
        self.cache = Cache(self._executors, cache_bytes)
        self.recent: list[Program] = []
        self._checkpoints = checkpoints(graph, roles_of(graph).exits | roles_of(graph).static)

    def map(
        self, jobs: Iterable[Job[Outcome]], cases: Sequence[Case], cancelled: Cancel
    ) -> Iterator[Outcome]:
        return (self.do(job, case, cancelled) for job in jobs for case in cases)

    def do(self, job: Job[Outcome], case: Case, cancelled: Cancel) -> Outcome:
        return self.cache.retrying(lambda: job(self, case, cancelled))

    def program_of(self, plan: Plan) -> Program:
        known = (each for each in (*self.recent, self.reference) if self._runs(each, plan))
        return next(known, None) or Program(self.executor, plan)

    def favour(self, program: Program) -> None:
        """Make ``program`` the one that later changes most likely start from."""
        others = [other for other in self.recent if other is not program]
        self.recent = [program, *others][:_RECENT_PLANS]
        kept = [self.reference, *self.recent]
        ranks: dict[bytes, int] = {}
        for rank, each in reversed(list(enumerate(kept, LEVELS))):
            ranks.update(dict.fromkeys(each.keys.values(), rank))
        # A rerun starts from the last checkpoint before its change, in the plan and the reference.
        for name, level in self._checkpoints.items():
            ranks[program.keys[name]] = ranks[self.reference.keys[name]] = level
        self.cache.prioritize(ranks)
        wanted = [program, self.reference, *others[:1]]
        for executor in self._executors:
            executor.weights.keep_only([x.assignment for x in wanted if x.executor is executor])

    def _runs(self, program: Program, plan: Plan) -> bool:
        same = program.plan is plan or (
            program.plan == plan and program.plan.calibration == plan.calibration
        )
        return same and program.executor is self.executor
