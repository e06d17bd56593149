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

from explorer.analysis.calibration import Calibrator
from explorer.analysis.faults.examiner import Examiner
from explorer.analysis.faults.near_overflow import near_overflow
from explorer.analysis.faults.output_findings import mismatch_findings
from explorer.analysis.figures.comparison import Comparison
from explorer.analysis.figures.drift import WHOLE, worst
from explorer.analysis.figures.inference import inference_of
from explorer.analysis.figures.liveness import Liveness
from explorer.analysis.figures.memory import Memory, parameter_bytes
from explorer.analysis.figures.metrics import Metric
from explorer.analysis.figures.outputs import OutputJudge, OutputTally
from explorer.analysis.figures.padding import find_padding
from explorer.analysis.figures.samples import samples_in
from explorer.analysis.figures.subsets import SubsetJudge, Subsets
from explorer.analysis.reruns.batch_pass import Batch
from explorer.analysis.reruns.cache import CACHE_SHARE
from explorer.analysis.reruns.garbage import rare_full_collections
from explorer.analysis.reruns.program import Program
from explorer.analysis.reruns.replay import Replay
from explorer.analysis.reruns.runner import Judge, PassJob, Run, Runner, Tally
from explorer.analysis.reruns.station import Case, Site, Station
from explorer.analysis.result import Result
from explorer.devices import Device
from explorer.graph.graph import Graph, Port
from explorer.mapping import release_heap
from explorer.precision.calibration import Calibration
from explorer.precision.plan import Plan

_REMEMBERED_RESULTS = 32
_RUNS_PER_RELEASE = 20  # Of the heap's gaps, which cost time to touch again.


class Study:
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
        self.station = station = Station(
            graph, reference_graph, reference_plan, device, cache_bytes
        )
        self.original_plan = reference_graph.plan  # The dtypes in which the reference came.
        self.executor, self._reference = station.executor, station.reference
        self.calibrator = Calibrator(self.executor, batches, reference_plan, station.cache)
        self._lock, self._thread = threading.RLock(), threading.local()
        self._runs = itertools.count(1)
        self._take(batches, labels, notes, assumed_classes)

    def on(
        self,
        batches: Sequence[Batch],
        labels: Sequence[np.ndarray] | None,
        assumed_classes: int | None,
    ) -> "Study":
        """Return a study of other data, which shares the station, the calibration and the lock."""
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
        padding = self.station.cache.retrying(lambda: find_padding(self._reference, batches))
        self.comparison = comparison = Comparison(self.graph, self._ports, padding)
        self._cache = self.station.cache.section()
        self.cases = [
            Case(number, feeds, None if labels is None else labels[number], comparison, self._cache)
            for number, feeds in enumerate(batches)
        ]
        self._runner = Runner(self.station, self.cases)
        self._judge = OutputJudge(self._metric, assumed_classes)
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
    def site(self) -> Site:
        """Where this thread's batches are run."""
        return getattr(self._thread, "site", self.station)

    @contextlib.contextmanager
    def at(self, site: Site) -> Iterator[None]:
        """Run this thread's batches elsewhere, also those of a study that comes from ``on``."""
        before, self._thread.site = self.site, site
        try:
            yield
        finally:
            self._thread.site = before

    @rare_full_collections()
    def run(self, plan: Plan, cancelled: Callable[[], bool] = lambda: False) -> Result:
        plan = self.calibrator.calibrated(plan)
        key, cache = (plan, plan.calibration), self.station.cache
        with self._lock:
            if key in self._results:
                program, result = self._results.pop(key)
                self._runner.favour(program)
            else:
                program = self.station.program_of(plan)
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
        judge, found = SubsetJudge(subsets), []
        jobs = (PassJob(self.calibrator.calibrated(plan), judge) for plan in plans)
        with self._lock:
            tallies = (run.tally for run in self.site.map(jobs, self.cases, cancelled))
            while of_plan := list(itertools.islice(tallies, len(self.cases))):
                found.append(judge.drifts(self.comparison, of_plan))
                progress(len(found))
        return found

    def own_errors(self, plan: Plan, cancelled: Callable[[], bool]) -> dict[str, float]:
        """Return each layer's ``own`` error, in a pass that can be cancelled."""
        program = self.station.program_of(self.calibrator.calibrated(plan))
        return self.examiner.own_errors.of(program, cancelled)

    def judged(self, plan: Plan, judge: Judge[Tally], cancelled: Callable[[], bool]) -> list[Tally]:
        """Return what ``judge`` makes of each batch's outputs, on this machine."""
        job = PassJob(self.calibrator.calibrated(plan), judge)
        with self._lock:
            return [run.tally for run in self.station.map([job], self.cases, cancelled)]

    @contextlib.contextmanager
    def replaying(self, plan: Plan) -> Iterator[tuple[Replay, Replay]]:
        """Give access to the reference's tensors and to a plan's. Runs wait meanwhile."""
        plan = self.calibrator.calibrated(plan)
        with self._lock:
            source = self.batches, self.comparison, self._cache
            yield Replay(self._reference, *source), Replay(self.station.program_of(plan), *source)

    def _measure(self, program: Program, cancelled: Callable[[], bool]) -> Result:
        started = time.perf_counter()
        graph, runner, tally = program.graph, self._runner, OutputTally()
        run = runner.run(program, self._judge, tally.add, self.site, cancelled)
        if self._baseline is None:
            self.examiner = self._examiner(run, tally)
            self._notes += tuple(_reference_notes(tally))
        drifts = self.comparison.drifts(tally.statistics)
        findings, layers = self.examiner.examine(program, run.statistics, drifts, cancelled)
        findings += mismatch_findings(graph, self._ports, tally.mismatches)
        findings.sort(key=lambda each: each.harmless)
        coverage = self.examiner.coverage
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
            outputs=tally.outputs,
            reference=tally.reference,
            agreement=tally.agreement.value,
            accuracy=tally.accuracy.value,
            reference_accuracy=baseline.accuracy if baseline else tally.accuracy.value,
            kl_divergence=tally.kl_divergence.value,
            cosine=tally.cosine.value,
            metric=tally.metric.value,
            reference_metric=baseline.metric if baseline else tally.metric.value,
            measured=MappingProxyType(tally.measured),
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
        peak = self._liveness[graph].peak(program.assignment)
        return Memory(parameter_bytes(graph, program.assignment), peak)

    def _examiner(self, reference_run: Run, tally: OutputTally) -> Examiner:
        return Examiner(
            self.graph,
            Replay(self._reference, self.batches, self.comparison, self._cache),
            reference_run.statistics,
            tally.statistics,
            self._runner.first_shapes,
            self._lock,
            from_pytorch=self._from_pytorch,
        )


def _reference_notes(tally: OutputTally) -> list[str]:
    return [
        f"The reference's output {name!r} has {count:,.0f} values that are NaN or infinite. "
        "They are left out of the drift."
        for name, parts in tally.statistics.items()
        if (count := parts[WHOLE].nans + parts[WHOLE].infinities)
    ]
