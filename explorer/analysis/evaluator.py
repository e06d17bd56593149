"""Evaluating plans on one data set, against the reference."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from explorer.analysis.diagnostics.diagnose import Diagnostics
from explorer.analysis.original import Original, reduce_original
from explorer.analysis.result import Partial, Result
from explorer.analysis.result_builder import ResultBuilder
from explorer.analysis.result_cache import ResultCache
from explorer.errors import InputError
from explorer.graph.attention import attentions_of
from explorer.graph.graph import Port
from explorer.graph.roles import roles_of
from explorer.importers.teacher_forcing import has_decoder
from explorer.objectives.base import Directions, Objective
from explorer.objectives.divergence import Divergence
from explorer.objectives.drift import Drift
from explorer.objectives.language import find_next_tokens
from explorer.objectives.metrics import Metric
from explorer.objectives.outputs import OutputReducer, OutputTotals
from explorer.objectives.sample_reducer import SampleReducer
from explorer.objectives.samplewise import DRIFT, KL, Losses
from explorer.plan.plan import Plan, with_target
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import ActivationCache
from explorer.runtime.engine import Engine
from explorer.runtime.garbage import rare_full_collections
from explorer.runtime.host_view import HostView
from explorer.runtime.padding import find_padding
from explorer.runtime.program import Program
from explorer.runtime.replay import Replay
from explorer.runtime.runner import Outputs, PassJob, Reducer, Run, Runner, Totals
from explorer.runtime.sample_axes import SampleAxes, find_sample_axes
from explorer.runtime.samples import joined, samples_in, taken
from explorer.runtime.worker import BatchState, Cancel, never
from explorer.storage.mapping import release_heap

Watch = Callable[[Partial], None]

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
    original: Original | None = None  # The reference, if it has another graph.


class Evaluator:
    """Turns plans into Results, from any thread. Making one runs the reference."""

    def __init__(
        self, engine: Engine, data: Dataset, settings: Settings, whole: "Evaluator | None" = None
    ) -> None:
        """If the data is a part of ``whole``'s, shapes and memory are still of its batches."""
        self.engine, self.settings, self.data = engine, settings, data
        self.batches: Sequence[Batch] = data.batches
        worker, reference = engine.worker, engine.worker.reference
        self.graph, self.device = worker.executor.graph, worker.device
        self.reference_plan, self.samples = reference.plan, sum(map(samples_in, data.batches))
        self.drift = Drift(self.graph, settings.outputs)
        self._runs = itertools.count(1)
        with engine.lock:
            started, self._cache = time.perf_counter(), worker.cache.section()
            self.padding = worker.cache.retrying(lambda: find_padding(reference, data.batches))
            self.next_tokens = tokens = worker.cache.retrying(
                lambda: find_next_tokens(reference, settings.outputs, data.batches, self.padding)
            )
            self._reducer = OutputReducer(self.drift, settings.metric, data.assumed_classes, tokens)
            self.states = self._states_of(data.batches, data.labels, self._cache)
            self._runner: Runner = Runner(worker, self.states)
            self._results = ResultCache(self._cache)
            original = settings.original
            of_original = functools.partial(reduce_original, self._reducer) if original else None
            run, totals = self._measure(reference, never, of_original)
            self._reference_totals = totals
            scores = [p for p in settings.outputs if p.name == totals.measured.get("kl_divergence")]
            self.divergence = Divergence(self.drift, scores[0]) if scores else None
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
            sized = whole or self
            self.diagnostics.shown_shapes, shapes = (
                sized._runner.first_shapes,
                sized._runner.largest_shapes,
            )
            self._builder = ResultBuilder(
                engine,
                sized.batches,
                data.batches[0],
                self.drift,
                self.diagnostics,
                totals,
                shapes,
                data.notes,
                self.samples,
                original.memory if original else None,
                self.has_kv_cache,
            )
            if reference.graph is self.graph and not original:
                result = self._builder.build(reference, run, totals, started, never)
                self._results.put(reference, result)

    def _states_of(
        self, batches: Sequence[Batch], labels: Sequence[np.ndarray] | None, cache: ActivationCache
    ) -> list[BatchState]:
        original, retrying = self.settings.original, self.engine.worker.cache.retrying
        with self.engine.lock:
            answers = retrying(lambda: original.answers(batches)) if original else None
        return [
            BatchState(
                i,
                x,
                labels[i] if labels else None,
                self.padding,
                cache,
                answers[i] if answers else None,
            )
            for i, x in enumerate(batches)
        ]

    @property
    def generates(self) -> bool:
        """Whether it is a causal language model, or has a decoder of tokens."""
        return self.next_tokens is not None or has_decoder(self.graph)

    @property
    def has_kv_cache(self) -> bool:
        return self.generates and bool(attentions_of(self.graph))

    @property
    def main_measure(self) -> str:
        """What plots and sensitivities show. Drift misranks a causal language model's layers."""
        return KL if self.next_tokens and self.divergence else DRIFT

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor that the first or the largest batch reached."""
        return self._runner.largest_shapes | self._runner.first_shapes

    @property
    def has_samples(self) -> bool:
        """Whether inputs and outputs can be told apart by sample, and not just by batch."""
        count = samples_in(self.batches[0])
        shapes = (self._reference_totals.shapes[port.name] for port in self.settings.outputs)
        has_rows = count == 1 or any(shape[:1] == (count,) for shape in shapes)
        return has_rows and bool(self._axes.of) and self._axes.is_first

    @functools.cached_property
    def _axes(self) -> SampleAxes:
        with self.engine.lock:
            return find_sample_axes(self.engine.worker.reference, self.batches)

    def output_size(self, port: Port) -> int:
        """Return how many values an output has in the reference's first batch."""
        return math.prod(self._reference_totals.shapes[port.name])

    @property
    def values_per_sample(self) -> int:
        """How many values a sample has in the smallest judged output."""
        count = samples_in(self.batches[0]) if self.has_samples else 1
        return min(map(self.output_size, self.settings.outputs)) // count

    @property
    def answers_with_a_distribution(self) -> bool:
        """Whether one output is surely class or token scores, and all others only lead to it."""
        measured, upstream = self._reference_totals.measured, roles_of(self.graph).before_products
        name = measured.get("kl_divergence")
        others = (port.tensor for port in self.drift.ports if port.name != name)
        is_sure = measured.get("cosine") != name or measured.get("accuracy") == name
        return name is not None and is_sure and upstream.issuperset(others)

    @rare_full_collections()
    def run(self, plan: Plan, cancelled: Cancel = never, watch: Watch | None = None) -> Result:
        """Return a plan's Result, computing only what is not cached.

        ``watch`` is told the figures so far, after each batch but the last.
        """
        plan = self.engine.calibrator.calibrated(plan, cancelled)
        return self._measuring(plan)._run(plan, cancelled, watch)

    def measuring(self, plan: Plan) -> "Evaluator":
        """Return the evaluator of a plan's figures, with no sample that it was fitted to."""
        return self._measuring(self.engine.calibrator.calibrated(plan))

    def _measuring(self, plan: Plan) -> "Evaluator":
        is_fitted = any(fit.key and fit.methods for fit in plan.calibration.refinement.fits)
        with self.engine.lock:
            return self.unfitted if is_fitted else self

    @property
    def unfitted(self) -> "Evaluator":
        """The evaluator of the samples that refining leaves alone."""
        return self._unfitted or self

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
        return Evaluator(self.engine, self.data.subset(flags, note), self.settings, self)

    def _run(self, plan: Plan, cancelled: Cancel, watch: Watch | None) -> Result:
        with self.engine.lock:
            if known := self._results.get(plan):
                program, result = known
                self._runner.mark_recent(program)
            else:
                program, started = self.engine.worker.program_of(plan), time.perf_counter()
                run, totals = self._measure(program, cancelled, watch=watch)
                result = self._builder.build(program, run, totals, started, cancelled)
                if next(self._runs) % _RUNS_PER_RELEASE == 0:
                    release_heap()
            # Cache only this device's results: others round differently.
            if result.device == self.device.label:
                self._results.put(program, result)
            return result

    def losses(
        self, plan: Plan, measures: Collection[str], cancelled: Cancel
    ) -> tuple[float, dict[str, Losses]]:
        """Run a plan without diagnostics, for its drift and for some measures of each sample."""
        given = self.drift, self.divergence, self._reducer, self.settings.metric
        job = PassJob(plan, SampleReducer(measures, self.has_samples, *given))
        with self.engine.lock:
            found = [run.totals for run in self.engine.map([job], self.states, cancelled)]
        drift = self.drift.error(self.drift.combine(totals for totals, _ in found))
        return drift, {name: Losses.joined([x[name] for _, x in found]) for name in found[0][1]}

    def drift_of(self, outputs: Callable[[int], Mapping[str, np.ndarray]]) -> float:
        """Return the drift of the outputs that another runtime gave, for each batch's number."""

        def reducer(own: Outputs) -> Any:
            given = outputs(own.state.number)
            run = {n: np.asarray(given.get(n, y), y.dtype) for n, y in own.reference.items()}
            return self.drift.reduce(replace(own, run=HostView(run)))

        totals = self.reduce(self.reference_plan, reducer, never)
        return self.drift.error(self.drift.combine(totals))

    def probing(
        self,
        objective: Objective[Any],
        flags: Sequence[np.ndarray] | None = None,
        target: str | None = None,
    ) -> "Probing":
        """Return what sensitivities need, of all samples or of those flagged in each batch."""
        states, totals = self.states, self._reference_totals
        if flags is not None and not all(each.all() for each in flags):
            objective, section = objective.for_other_batches(), self.engine.worker.cache.section()
            states = self._states_of(self.samples_of(self.batches, flags), None, section)
        sums = totals.kl_divergence if isinstance(objective, Divergence) else totals.statistics
        return Probing(self, objective, objective.directions(sums), states, target)

    def samples_of(self, batches: Sequence[Batch], flags: Sequence[np.ndarray]) -> list[Batch]:
        """Return batches of just the flagged samples. Repeats fill those of a fixed size."""
        chosen = [(x, np.flatnonzero(y)) for x, y in zip(batches, flags, strict=True) if y.any()]
        if not self.has_samples:
            return [x for x, _ in chosen]
        if not self._axes.can_cut:
            return [self._axes.taken(x, np.resize(rows, samples_in(x))) for x, rows in chosen]
        # Each batch rounds every weight again, in each format.
        most = max(map(samples_in, batches))
        return joined([taken(x, rows) for x, rows in chosen], self.padding, most)

    def forget_plans(self) -> None:
        """Drop all that is kept of runs other than the reference's."""
        with self.engine.lock:
            self._results.clear()
            self._runner.forget_plans()
            vars(self).pop("_unfitted", None)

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

    def _measure(
        self,
        program: Program,
        cancelled: Cancel,
        reducer: Reducer[OutputTotals] | None = None,
        watch: Watch | None = None,
    ) -> tuple[Run, OutputTotals]:
        totals, numbers, count = OutputTotals(), itertools.count(1), len(self.states)

        def add(more: OutputTotals) -> None:
            totals.add(more)
            if watch and (done := next(numbers)) < count:
                watch(self._builder.partial(program.plan, totals, done, count))

        run = self._runner.run(program, reducer or self._reducer, add, self.engine, cancelled)
        return run, totals


@dataclass(frozen=True)
class Probing:
    """An objective, and the batches on which layers' effects on it are found."""

    evaluator: Evaluator
    objective: Objective[Any]
    directions: Directions
    states: Sequence[BatchState]
    target: str | None = None

    @property
    def base(self) -> Plan:
        """The plan that one layer at a time leaves."""
        return with_target(self.evaluator.reference_plan, self.target)

    @property
    def samples(self) -> int:
        return sum(samples_in(each.feeds) for each in self.states)

    def errors(
        self, plans: Iterable[Plan], cancelled: Cancel, progress: Callable[[int], None]
    ) -> list[float]:
        """Run plans for the objective alone."""
        engine, objective, found = self.evaluator.engine, self.objective, []
        jobs = (PassJob(plan, objective.reduce) for plan in plans)
        with engine.lock:
            reduced = (run.totals for run in engine.map(jobs, self.states, cancelled))
            while of_plan := list(itertools.islice(reduced, len(self.states))):
                found.append(objective.error(objective.combine(of_plan)))
                progress(len(found))
        return found
