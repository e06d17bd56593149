"""Running a plan beside the reference, recomputing only what is neither known nor cached."""

import itertools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from explorer.devices.cpu.parallel import serial_blas
from explorer.devices.statistics import Statistics
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import BatchPass, Shapes
from explorer.runtime.host_view import HostView
from explorer.runtime.measurements import COMPARED, NARROWED, Measurements, Tag
from explorer.runtime.program import Program
from explorer.runtime.worker import Backend, BatchState, Cancel, LocalWorker

Totals = TypeVar("Totals")

_KEPT_BYTES = 2**24  # Larger outputs of the reference are left to the cache, and to its budget.


@dataclass(frozen=True)
class Outputs:
    """One batch's outputs, by name."""

    source: Program  # The reference's, for whoever needs more of its tensors.
    state: BatchState
    run: HostView
    reference: HostView
    shared: dict[str, Any] = field(default_factory=dict, init=False)  # What reducers found so far.


Reducer = Callable[[Outputs], Totals]  # It gives figures that can be summed over batches.


@dataclass(frozen=True)
class BatchRun(Generic[Totals]):
    totals: Totals
    statistics: dict[Tag, Statistics]
    recomputed: set[str | None]  # The layers that were run again.
    shapes: Shapes  # Only of the reference.
    device: str


class PassJob(Generic[Totals]):
    """Computes a plan's outputs, or with None the reference's, and some nodes' statistics."""

    def __init__(
        self,
        plan: Plan | None,
        reducer: Reducer[Totals],
        unknown: Set[int] = frozenset(),
        known: Set[Tag] = frozenset(),
    ) -> None:
        """``known`` has the (weight, format) pairs whose statistics are cached."""
        self._plan, self._reducer, self._unknown, self._known = plan, reducer, unknown, known
        self._of_weights: dict[Tag, Statistics] = {}  # Measured once, and told with every batch.

    def __call__(
        self, worker: LocalWorker, state: BatchState, cancelled: Cancel
    ) -> BatchRun[Totals]:
        reference = worker.reference
        program = reference if self._plan is None else worker.program_of(self._plan)
        if worker.recent[:1] != [program]:
            worker.mark_recent(program)
        device, steps = worker.device, program.compiled.steps
        capacity = sum(
            len(step.reads) + len(step.writes) + len(step.narrows)
            for step in map(steps.__getitem__, self._unknown)
        )
        if state.masks is None:
            state.masks = state.padding.on_device(state.feeds, device)
        known = {*self._known, *self._of_weights}
        measurements = Measurements(device, capacity, known, state.masks)
        wanted = [program] if state.expected is not None else [program, reference]
        work = BatchPass(program, reference, state.cache, state.number, self._unknown, wanted)
        with serial_blas():  # Once, and not for each product.
            work.run(state.feeds, measurements, cancelled)

        outputs, expected = work.outputs(program), state.expected
        if expected is None:
            expected = outputs if program is reference else work.outputs(reference)
        if state.number == 0 and expected.nbytes <= _KEPT_BYTES:
            state.expected = expected
        statistics, nodes = measurements.collect(), program.graph.nodes
        self._of_weights |= {tag: x for tag, x in statistics.items() if _is_of_a_weight(tag)}
        return BatchRun(
            self._reducer(Outputs(reference, state, outputs, expected)),
            statistics | self._of_weights,
            {
                nodes[i].layer
                for task in work.tasks
                if task.program is program
                for i in task.unit.nodes
            },
            work.shapes if program is reference else {},
            device.label,
        )


@dataclass(frozen=True)
class Run:
    statistics: dict[Tag, Statistics]  # Over all batches.
    recomputed: int  # How many layers were run again.
    device: str  # The labels of all that ran a batch.


class Runner:
    """Runs all batches and caches statistics. Run the reference first: it finds the shapes."""

    def __init__(self, worker: LocalWorker, states: Sequence[BatchState]) -> None:
        self.first_shapes: Shapes = {}
        self.largest_shapes: Shapes = {}
        self._worker, self._states = worker, states
        self._of_nodes: dict[bytes, dict[Tag, Statistics]] = {}
        self._of_weights: dict[int, dict[Tag, Statistics]] = {}  # By the id of their graph.

    def mark_recent(self, program: Program) -> None:
        worker = self._worker
        worker.mark_recent(program)
        live = {key for each in (worker.reference, *worker.recent) for key in each.keys.values()}
        self._of_nodes = {key: found for key, found in self._of_nodes.items() if key in live}

    def forget_plans(self) -> None:
        self._worker.recent, self._of_weights = [], {}
        self.mark_recent(self._worker.reference)

    def run(
        self,
        program: Program,
        reducer: Reducer[Totals],
        on_totals: Callable[[Totals], None],
        backend: Backend,
        cancelled: Cancel,
    ) -> Run:
        """Run every batch. Figures are summed in the batches' order, wherever they were run."""
        self.mark_recent(program)
        worker, states = self._worker, self._states
        layer_nodes = [index for nodes in program.graph.layers.values() for index in nodes]
        unknown = {i for i in layer_nodes if program.node_key(i) not in self._of_nodes}
        of_weights = self._of_weights.setdefault(id(program.graph), {})
        is_reference = program is worker.reference
        job = PassJob(None if is_reference else program.plan, reducer, unknown, set(of_weights))
        # The first batch decides what kind each output is.
        here = 0 if self.first_shapes else 1
        found: dict[Tag, Statistics] = dict(of_weights)
        recomputed, devices = set[str | None](), set[str]()
        for number, run in enumerate(
            itertools.chain(
                worker.map([job], states[:here], cancelled),
                backend.map([job], states[here:], cancelled),
            )
        ):
            recomputed |= run.recomputed
            devices.add(run.device)
            for tag, statistics in run.statistics.items():
                if tag not in found:
                    found[tag] = statistics
                elif not _is_of_a_weight(tag):
                    found[tag] += statistics
            if is_reference:
                self._note_shapes(number, run.shapes)
            on_totals(run.totals)

        # Only a run that got through every batch has statistics worth keeping, and another
        # device's differ in their last digits.
        if devices == {worker.device.label}:
            self._remember(program, unknown, found)
        for index in layer_nodes:
            if index not in unknown:
                found.update(self._of_nodes[program.node_key(index)])
        return Run(found, len(recomputed - {None}), " and ".join(sorted(devices)))

    def _remember(self, program: Program, nodes: Set[int], found: dict[Tag, Statistics]) -> None:
        rest = dict(found)
        for index in nodes:
            node = program.graph.nodes[index]
            slots = (COMPARED, *range(len(node.inputs)))
            tags: list[Tag] = [*node.outputs, *((index, slot) for slot in slots)]
            tags += [(index, slot, NARROWED) for slot in program.compiled.steps[index].narrows]
            self._of_nodes[program.node_key(index)] = {t: rest.pop(t) for t in tags if t in rest}
        self._of_weights[id(program.graph)].update(rest)

    def _note_shapes(self, batch: int, shapes: Shapes) -> None:
        def volume(shapes: Shapes) -> int:
            return sum(map(math.prod, shapes.values()))

        if len(shapes) > len(self.first_shapes) and batch == 0:
            self.first_shapes = shapes
        if not self.largest_shapes or volume(shapes) > volume(self.largest_shapes):
            self.largest_shapes = shapes


def _is_of_a_weight(tag: Tag) -> bool:
    return isinstance(tag, tuple) and isinstance(tag[0], str)
