"""A model with its data and its reference: plans go in, and Results come out."""

import contextlib
import copy
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MappingProxyType

import numpy as np

from explorer.analysis.diagnostics.diagnose import Diagnostics
from explorer.analysis.diagnostics.near_overflow import near_overflow
from explorer.analysis.diagnostics.output_findings import mismatch_findings
from explorer.analysis.liveness import Liveness
from explorer.analysis.memory import Memory, parameter_bytes
from explorer.analysis.result import Result
from explorer.analysis.runner import PassJob, Reducer, Run, Runner, Totals
from explorer.devices import Device
from explorer.graph.graph import Graph, Port
from explorer.objectives.comparison import Comparison
from explorer.objectives.drift import WHOLE, worst
from explorer.objectives.metrics import Metric
from explorer.objectives.outputs import OutputReducer, OutputTotals
from explorer.objectives.subsets import SubsetReducer, Subsets
from explorer.plan.calibration import Calibration
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import CACHE_SHARE
from explorer.runtime.calibrator import Calibrator
from explorer.runtime.garbage import rare_full_collections
from explorer.runtime.inference import inference_of
from explorer.runtime.padding import find_padding
from explorer.runtime.program import Program
from explorer.runtime.replay import Replay
from explorer.runtime.samples import samples_in
from explorer.runtime.worker import Backend, BatchState, LocalWorker
from explorer.storage.mapping import release_heap

_REMEMBERED_RESULTS = 32
_RUNS_PER_RELEASE = 20  # Of the heap's gaps, which cost time to touch again.


class Evaluator:
    """Safe to call from several threads: runs take turns."""

    def __init__(
        self,
        graph: Graph,
        batches: Sequence[Batch],
        *,
        outputs: Sequence[Port],
        labels: Sequence[np.ndarray] | None,
        device: Device,
        reference_graph: Graph,
        reference_plan: Plan,
        cache_bytes: int | None,
        notes: Sequence[str],
        metric: Metric | None = None,
        assumed_classes: int | None = None,
        from_pytorch: bool = False,
    ) -> None:
        self.graph, self.device, self._ports = graph, device, outputs
        self.reference_plan, self._metric, self._from_pytorch = reference_plan, metric, from_pytorch
        if cache_bytes is None:
            cache_bytes = int(device.free_bytes() * CACHE_SHARE)
        self.worker = worker = LocalWorker(
            graph, reference_graph, reference_plan, device, cache_bytes
        )
        self.original_plan = reference_graph.plan  # The dtypes in which the reference came.
        self.executor, self._reference = worker.executor, worker.reference
        self.calibrator = Calibrator(self.executor, batches, reference_plan, worker.cache)
        self._lock, self._thread = threading.RLock(), threading.local()
        self._runs = itertools.count(1)
        self._take(batches, labels, notes, assumed_classes)

    def on(
        self,
        batches: Sequence[Batch],
        labels: Sequence[np.ndarray] | None,
        assumed_classes: int | None,
    ) -> "Evaluator":
        """Return an evaluator of other data, which shares the worker, the calibration and the lock."""
        other = copy.copy(self)
        with self._lock:
            other._take(batches, labels, (), assumed_classes)
        return other

    def _take(
        self,
        batches: Sequence[Batch],
        labels: Sequence[np.ndarray] | None,
        notes: Sequence[str],
        assumed_classes: int | None,
    ) -> None:
        self.batches, self._notes, self.samples = (
            batches,
            tuple(notes),
            sum(map(samples_in, batches)),
        )
        padding = self.worker.cache.retrying(lambda: find_padding(self._reference, batches))
        self.comparison = comparison = Comparison(self.graph, self._ports, padding)
        self._cache = self.worker.cache.section()
        self.states = [
            BatchState(
                number, feeds, None if labels is None else labels[number], comparison, self._cache
            )
            for number, feeds in enumerate(batches)
        ]
        self._runner = Runner(self.worker, self.states)
        self._reducer = OutputReducer(self._metric, assumed_classes)
        self._results: dict[tuple[Plan, Calibration], tuple[Program, Result]] = {}
        self._baseline: Result | None = None
        self._liveness: dict[Graph, Liveness] = {}
        # Running the reference now shows at once whether the inputs and labels fit.
        result, plan = self._measure(self._reference, lambda: False), self.reference_plan
        if self._reference.executor is self.executor:
            self._results[plan, plan.calibration] = self._reference, result

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor that the first or the largest batch reached."""
        return self._runner.largest_shapes | self._runner.first_shapes

    @property
    def backend(self) -> Backend:
        """Where this thread's batches are run."""
        return getattr(self._thread, "backend", self.worker)

    @contextlib.contextmanager
    def at(self, backend: Backend) -> Iterator[None]:
        """Run this thread's batches elsewhere, also those of an evaluator that comes from ``on``."""
        before, self._thread.backend = self.backend, backend
        try:
            yield
        finally:
            self._thread.backend = before

    @rare_full_collections()
    def run(self, plan: Plan, cancelled: Callable[[], bool] = lambda: False) -> Result:
        plan = self.calibrator.calibrated(plan)
        key, cache = (plan, plan.calibration), self.worker.cache
        with self._lock:
            if key in self._results:
                program, result = self._results.pop(key)
                self._runner.mark_recent(program)
            else:
                program = self.worker.program_of(plan)
                result = self._measure(program, cancelled)
                if next(self._runs) % _RUNS_PER_RELEASE == 0:
                    release_heap()
            if result.device == self.device.label:  # Another's differs in its last digits.
                self._results[key] = program, result
            # The outputs of remembered results must not crowd out the activations.
            size = sum(y.nbytes for y in result.outputs.values())
            room = min(cache.budget // 4 // max(size, 1), _REMEMBERED_RESULTS)
            for forgotten in list(self._results)[: -max(room, 1)]:
                del self._results[forgotten]
            cache.reserve(self._cache, size * min(len(self._results), room))
            return result

    def forget_plans(self) -> None:
        """Drop all that is kept of runs other than the reference's, as a benchmark must."""
        with self._lock:
            self._results.clear()
            self._runner.forget_plans()

    def drifts_of_subsets(
        self, plan: Plan, subsets: Subsets, cancelled: Callable[[], bool] = lambda: False
    ) -> dict[str, float]:
        """Run a plan for its drift alone, on each subset of the samples."""
        (drifts,) = self.sweep([plan], subsets, cancelled)
        return drifts

    def sweep(
        self,
        plans: Iterable[Plan],
        subsets: Subsets,
        cancelled: Callable[[], bool],
        progress: Callable[[int], None] = lambda _done: None,
    ) -> list[dict[str, float]]:
        """The same for several plans, which a cluster runs side by side."""
        reducer, found = SubsetReducer(subsets), []
        jobs = (PassJob(self.calibrator.calibrated(plan), reducer) for plan in plans)
        with self._lock:
            reduced = (run.totals for run in self.backend.map(jobs, self.states, cancelled))
            while of_plan := list(itertools.islice(reduced, len(self.states))):
                found.append(reducer.drifts(self.comparison, of_plan))
                progress(len(found))
        return found

    def local_errors(self, plan: Plan, cancelled: Callable[[], bool]) -> dict[str, float]:
        """Return each layer's ``own`` error, in a pass that can be cancelled."""
        program = self.worker.program_of(self.calibrator.calibrated(plan))
        return self.diagnostics.local_errors.of(program, cancelled)

    def reduce(
        self, plan: Plan, reducer: Reducer[Totals], cancelled: Callable[[], bool]
    ) -> list[Totals]:
        """Return what ``reducer`` makes of each batch's outputs, on this machine."""
        job = PassJob(self.calibrator.calibrated(plan), reducer)
        with self._lock:
            return [run.totals for run in self.worker.map([job], self.states, cancelled)]

    @contextlib.contextmanager
    def replaying(self, plan: Plan) -> Iterator[tuple[Replay, Replay]]:
        """Give access to the reference's tensors and to a plan's. Runs wait meanwhile."""
        plan = self.calibrator.calibrated(plan)
        with self._lock:
            source = self.batches, self.comparison, self._cache
            yield Replay(self._reference, *source), Replay(self.worker.program_of(plan), *source)

    def _measure(self, program: Program, cancelled: Callable[[], bool]) -> Result:
        started = time.perf_counter()
        graph, runner, totals = program.graph, self._runner, OutputTotals()
        run = runner.run(program, self._reducer, totals.add, self.backend, cancelled)
        if self._baseline is None:
            self.diagnostics = self._diagnostics(run, totals)
            self._notes += tuple(_reference_notes(totals))
        drifts = self.comparison.drifts(totals.statistics)
        findings, layers = self.diagnostics.diagnose(program, run.statistics, drifts, cancelled)
        findings += mismatch_findings(graph, self._ports, totals.mismatches)
        findings.sort(key=lambda each: each.harmless)
        coverage = self.diagnostics.coverage
        unmeasured = coverage.narrowed(program.plan, (self.reference_plan, self.original_plan))
        seconds = time.perf_counter() - started

        baseline = self._baseline
        memory = self._memory(program)
        warning = near_overflow(layers, findings)
        notes = *self._notes, *coverage.notes(unmeasured), *self.calibrator.notes(program.plan)
        result = Result(
            plan=program.plan,
            drift=coverage.drift(worst(drifts.values()), unmeasured),
            output_drifts=MappingProxyType(drifts),
            unmeasured=unmeasured,
            outputs=totals.outputs,
            reference=totals.reference,
            agreement=totals.agreement.value,
            accuracy=totals.accuracy.value,
            reference_accuracy=baseline.accuracy if baseline else totals.accuracy.value,
            kl_divergence=totals.kl_divergence.value,
            cosine=totals.cosine.value,
            metric=totals.metric.value,
            reference_metric=baseline.metric if baseline else totals.metric.value,
            measured=MappingProxyType(totals.measured),
            layers=MappingProxyType(layers),
            memory=memory,
            reference_memory=baseline.memory if baseline else memory,
            findings=tuple(findings),
            notes=(*filter(None, [warning]), *notes),
            seconds=seconds,
            recomputed=run.recomputed,
            device=run.device,
            _inference=functools.cache(
                functools.partial(inference_of, program, self.batches, self._lock)
            ),
        )
        self._baseline = self._baseline or result
        return result

    def _memory(self, program: Program) -> Memory:
        graph, shapes = program.graph, self._runner.largest_shapes
        if graph not in self._liveness or self._liveness[graph].shapes is not shapes:
            self._liveness[graph] = Liveness(graph, shapes)
        peak = self._liveness[graph].peak(program.compiled)
        return Memory(parameter_bytes(graph, program.compiled), peak)

    def _diagnostics(self, reference_run: Run, totals: OutputTotals) -> Diagnostics:
        return Diagnostics(
            self.graph,
            Replay(self._reference, self.batches, self.comparison, self._cache),
            reference_run.statistics,
            totals.statistics,
            self._runner.first_shapes,
            self._lock,
            from_pytorch=self._from_pytorch,
        )


def _reference_notes(totals: OutputTotals) -> list[str]:
    return [
        f"The reference's output {name!r} has {count:,.0f} values that are NaN or infinite. "
        "They are left out of the drift."
        for name, parts in totals.statistics.items()
        if (count := parts[WHOLE].nans + parts[WHOLE].infinities)
    ]
