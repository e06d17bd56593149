"""A model on one device, where batches are run. Each Dask worker has one of its own."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from explorer.devices import Array, Device
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import ActivationCache, Cache
from explorer.runtime.compile import RangeSource, compile
from explorer.runtime.cut_points import LEVELS, cut_points
from explorer.runtime.executor import Executor
from explorer.runtime.host_view import HostView
from explorer.runtime.padding import Padding
from explorer.runtime.program import Program

Outcome = TypeVar("Outcome", covariant=True)
Cancel = Callable[[], bool]

_RECENT_PLANS = 3  # Enough to toggle a layer, take that back, and toggle another.


def never() -> bool:
    """A Cancel for work that nothing cancels."""
    return False


class Answers(NamedTuple):
    """What a reference with another graph gave for a batch, by the names of the outputs."""

    outputs: dict[str, np.ndarray]
    layouts: dict[str, Any]  # How the objectives divide each judged output.


@dataclass(eq=False)
class BatchState:
    """A batch, with what its worker keeps of it."""

    number: int
    feeds: Batch
    labels: np.ndarray | None
    padding: Padding
    cache: ActivationCache
    original: Answers | None = None  # These stand in for the outputs of the worker's reference.
    masks: dict[str, Array] | None = field(default=None, init=False)  # On the device.
    # The reference's outputs, for the first batch alone unless they are an original's.
    expected: HostView | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.expected = HostView(self.original.outputs) if self.original else None


class Job(Protocol[Outcome]):
    """What to do with each batch. It can be pickled, and gives the same on any worker."""

    def __call__(self, worker: "LocalWorker", state: BatchState, cancelled: Cancel) -> Outcome: ...


class Backend(Protocol):
    """Where jobs are done: a LocalWorker, or a cluster."""

    def map(
        self, jobs: Iterable[Job[Outcome]], states: Sequence[BatchState], cancelled: Cancel
    ) -> Iterator[Outcome]:
        """Yield the outcome of the first job for each state in order, and then the next job's."""


class LocalWorker:
    def __init__(
        self,
        graph: Graph,
        reference_graph: Graph,
        reference_plan: Plan,
        device: Device,
        cache_bytes: int | None,
    ) -> None:
        self.device, self.executor = device, Executor(graph, device)
        original = self.executor if reference_graph is graph else Executor(reference_graph, device)
        self.reference = Program(original, compile(reference_graph, reference_plan))
        self._executors = list(dict.fromkeys((self.executor, original)))
        self.cache = Cache(self._executors, cache_bytes)
        self.recent: list[Program] = []
        self._cut_points = cut_points(graph, roles_of(graph).layer_outputs | roles_of(graph).static)

    def map(
        self, jobs: Iterable[Job[Outcome]], states: Sequence[BatchState], cancelled: Cancel
    ) -> Iterator[Outcome]:
        return (self.do(job, state, cancelled) for job in jobs for state in states)

    def do(self, job: Job[Outcome], state: BatchState, cancelled: Cancel) -> Outcome:
        return self.cache.retrying(lambda: job(self, state, cancelled))

    def program_of(self, plan: Plan, calibration: RangeSource | None = None) -> Program:
        """Return a plan compiled for the model. A recent one is not compiled again."""
        for each in (*self.recent, self.reference):
            if each.executor is self.executor and (each.plan is plan or each.plan == plan):
                return each
        compiled = compile(self.executor.graph, plan, None, calibration)
        return Program(self.executor, compiled, (*self.recent, self.reference)[0])

    def mark_recent(self, program: Program) -> None:
        """Make ``program`` the one that later changes most likely start from."""
        others = [other for other in self.recent if other is not program]
        self.recent = [program, *others][:_RECENT_PLANS]
        kept = [self.reference, *self.recent]
        priorities: dict[bytes, int] = {}
        for priority, each in reversed(list(enumerate(kept, LEVELS))):
            priorities.update(dict.fromkeys(each.keys.values(), priority))
        # A rerun starts from the last cut point before its change, in the plan and the reference.
        for name, level in self._cut_points.items():
            priorities[program.keys[name]] = priorities[self.reference.keys[name]] = level
        self.cache.prioritize(priorities)
        wanted = [program, self.reference, *others[:1]]
        for executor in self._executors:
            executor.weights.keep_only([x.compiled for x in wanted if x.executor is executor])
