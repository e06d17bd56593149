"""Evaluating plans on one data set, against the reference."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.analysis.diagnostics.diagnose import Diagnostics
from explorer.analysis.result import Result
from explorer.analysis.result_builder import ResultBuilder
from explorer.analysis.result_cache import ResultCache
from explorer.errors import InputError
from explorer.graph.graph import Port
from explorer.objectives.base import Directions, Objective
from explorer.objectives.drift import Drift
from explorer.objectives.metrics import Metric
from explorer.objectives.outputs import OutputReducer, OutputTotals
from explorer.objectives.subsets import SubsetReducer, Subsets
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Batch
from explorer.runtime.engine import Engine
from explorer.runtime.garbage import rare_full_collections
from explorer.runtime.padding import find_padding
from explorer.runtime.program import Program
from explorer.runtime.replay import Replay
from explorer.runtime.runner import Outputs, PassJob, Reducer, Run, Runner, Totals
from explorer.runtime.samples import samples_in, taken
from explorer.runtime.worker import BatchState, Cancel, never
from explorer.storage.mapping import release_heap

_RUNS_PER_RELEASE = 20  # Of the heap's gaps, which cost time to touch again.


@dataclass(frozen=True)
class Dataset:
    batches: Sequence[Batch]
    labels: Sequence[np.ndarray] | None = None  # For each batch.
    assumed_classes: int | None = None  # Their number, if the labels are a guess from folders.
    notes: Sequence[str] = ()
    numbers: Sequence[int] | None = (
        None  # Each sample's place among the inputs, if some are left out.
    )

    def subset(self, flags: Sequence[np.ndarray], note: str) -> "Dataset":
        """Return the samples that are flagged in each batch."""
        rows = {i: np.flatnonzero(each) for i, each in enumerate(flags) if each.any()}
        labels = self.labels and [
            self.labels[i][own] if self.labels[i].shape[:1] == flags[i].shape else self.labels[i]
            for i, own in rows.items()
        ]
        batches = [taken(self.batches[i], own) for i, own in rows.items()]
        places = np.flatnonzero(np.concatenate(flags)).tolist()
        numbers = places if self.numbers is None else [self.numbers[each] for each in places]
        notes = [note, *self.notes] if note else self.notes
        return Dataset(batches, labels, self.assumed_classes, notes, numbers)


@dataclass(frozen=True)
class Settings:
    """How a model is judged, on any data."""

    outputs: Sequence[Port]
    metric: Metric | None = None
    from_pytorch: bool = False


class Evaluator:
    """Turns plans into Results, from any thread. Making one runs the reference."""

    def __init__(self, engine: Engine, data: Dataset, settings: Settings) -> None:
        self.engine, self.settings, self.data, self.batches = engine, settings, data, data.batches
        worker, reference = engine.worker, engine.worker.reference
        self.graph, self.device = worker.executor.graph, worker.device
        self.reference_plan, self.samples = reference.plan, sum(map(samples_in, data.batches))
        self.drift = Drift(self.graph, settings.outputs)
        self.objective: Objective[Any] = self.drift  # What sensitivities and searches go by.
        self._reducer = OutputReducer(self.drift, settings.metric, data.assumed_classes)
        self._runs = itertools.count(1)
        with engine.lock:
            started, self._cache = time.perf_counter(), worker.cache.section()
            self.padding = worker.cache.retrying(lambda: find_padding(reference, data.batches))
            self.states = [
                BatchState(i, x, data.labels[i] if data.labels else None, self.padding, self._cache)
                for i, x in enumerate(data.batches)
            ]
            self._runner, self._results = Runner(worker, self.states), ResultCache(self._cache)
            run, totals = self._measure(reference, never)
            self._reference_totals = totals.statistics
            self.diagnostics = Diagnostics(
                self.graph,
                self._replay(reference),
                self.drift,
                run.statistics,
                totals.statistics,
                self._runner.first_shapes,
                engine.lock,
                from_pytorch=settings.from_pytorch,
            )
            shapes = self._runner.largest_shapes
            self._builder = ResultBuilder(
                engine, data.batches, self.drift, self.diagnostics, totals, shapes, data.notes
            )
            if reference.graph is self.graph:
                result = self._builder.build(reference, run, totals, started, never)
                self._results.put(reference, result)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor that the first or the largest batch reached."""
        return self._runner.largest_shapes | self._runner.first_shapes

    @rare_full_collections()
    def run(self, plan: Plan, cancelled: Cancel = never) -> Result:
        """Return a plan's Result, computing only what is not cached."""
        plan = self.engine.calibrator.calibrated(plan, cancelled)
        return self._measuring(plan)._run(plan, cancelled)

    def measuring(self, plan: Plan) -> "Evaluator":
        """Return the evaluator of a plan's figures, with no sample that it was fitted to."""
        return self._measuring(self.engine.calibrator.calibrated(plan))

    def _measuring(self, plan: Plan) -> "Evaluator":
        is_fitted = any(fit.key and fit.methods for fit in plan.calibration.refinement.fits)
        with self.engine.lock:
            return (is_fitted and self._unfitted) or self

    @functools.cached_property
    def _unfitted(self) -> "Evaluator | None":
        flags = [self.engine.calibrator.refiner.unfitted(batch) for batch in self.batches]
        count = sum(int(each.sum()) for each in flags)
        if not count:
            raise InputError(
                "The weights were refined on all of these samples, so no figure can be measured on "
                "them. Use other data."
            )
        note = (
            f"The figures are of the {count} of {self.samples} inputs that the weights were not "
            "fitted to. To measure on all, pass other data to load as calibration=."
        )
        if count == self.samples:
            return None
        return Evaluator(self.engine, self.data.subset(flags, note), self.settings)

    def _run(self, plan: Plan, cancelled: Cancel) -> Result:
        with self.engine.lock:
            if known := self._results.get(plan):
                program, result = known
                self._runner.mark_recent(program)
            else:
                program, started = self.engine.worker.program_of(plan), time.perf_counter()
                run, totals = self._measure(program, cancelled)
                result = self._builder.build(program, run, totals, started, cancelled)
                if next(self._runs) % _RUNS_PER_RELEASE == 0:
                    release_heap()
            # Cache only this device's results: others round differently.
            if result.device == self.device.label:
                self._results.put(program, result)
            return result

    def error(self, result: Result) -> float:
        """Return a Result's value of the objective."""
        return getattr(result, self.objective.name)

    def first_drift(self, outputs: Mapping[str, np.ndarray]) -> float:
        """Return the drift of outputs that another runtime gave for the first batch."""
        state, source = self.states[0], self.engine.worker.reference
        assert state.expected is not None
        run = {n: np.asarray(outputs.get(n, y), y.dtype) for n, y in state.expected.items()}
        return self.drift.error(self.drift.reduce(Outputs(source, state, run, state.expected)))

    def directions(self) -> Directions:
        """Return the objective's directions for backward passes."""
        return self.objective.directions(self._reference_totals)

    def forget_plans(self) -> None:
        """Drop all that is kept of runs other than the reference's."""
        with self.engine.lock:
            self._results.clear()
            self._runner.forget_plans()
            vars(self).pop("_unfitted", None)

    def sweep(
        self,
        plans: Iterable[Plan],
        subsets: Subsets,
        cancelled: Cancel = never,
        progress: Callable[[int], None] = lambda _done: None,
    ) -> list[dict[str, float]]:
        """Run plans for the objective alone, and return its value on each subset of the samples."""
        reducer, found = SubsetReducer(self.objective, subsets), []
        jobs = (PassJob(self.engine.calibrator.calibrated(plan), reducer) for plan in plans)
        with self.engine.lock:
            reduced = (run.totals for run in self.engine.map(jobs, self.states, cancelled))
            while of_plan := list(itertools.islice(reduced, len(self.states))):
                found.append(reducer.errors(of_plan))
                progress(len(found))
        return found

    def local_errors(self, plan: Plan, cancelled: Cancel) -> dict[str, float]:
        """Return each layer's ``own`` error, in a pass that can be cancelled."""
        return self.measuring(plan).diagnostics.local_errors.of(
            self.engine.program(plan), cancelled
        )

    def reduce(self, plan: Plan, reducer: Reducer[Totals], cancelled: Cancel) -> list[Totals]:
        """Return what ``reducer`` makes of each batch's outputs, on this machine."""
        job = PassJob(self.engine.calibrator.calibrated(plan), reducer)
        with self.engine.lock:
            return [run.totals for run in self.engine.worker.map([job], self.states, cancelled)]

    @contextlib.contextmanager
    def replaying(self, plan: Plan) -> Iterator[tuple[Replay, Replay]]:
        """Give access to the reference's tensors and to a plan's. Runs wait meanwhile."""
        program = self.engine.program(plan)
        with self.engine.lock:
            yield self._replay(self.engine.worker.reference), self._replay(program)

    def _replay(self, program: Program) -> Replay:
        return Replay(program, self.batches, self.padding, self._cache)

    def _measure(self, program: Program, cancelled: Cancel) -> tuple[Run, OutputTotals]:
        totals = OutputTotals()
        return self._runner.run(program, self._reducer, totals.add, self.engine, cancelled), totals
