"""Putting a Result together from what a run measured."""

import functools
import time
from collections.abc import Sequence
from types import MappingProxyType

from explorer.analysis.diagnostics.diagnose import Diagnostics
from explorer.analysis.diagnostics.near_overflow import near_overflow
from explorer.analysis.diagnostics.output_findings import mismatch_findings
from explorer.analysis.first_outputs import FirstOutputs
from explorer.analysis.liveness import Liveness
from explorer.analysis.memory import Memory, kv_cache_bytes, parameter_bytes
from explorer.analysis.result import Partial, Result, format_bytes
from explorer.errors import listing
from explorer.graph.sharing import readers_by_matrix
from explorer.objectives.drift import Drift
from explorer.objectives.metrics import percentile, perplexity
from explorer.objectives.outputs import OutputTotals
from explorer.objectives.parts import WHOLE
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Batch, Shapes
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.engine import Engine
from explorer.runtime.inference import inference_of
from explorer.runtime.program import Program
from explorer.runtime.runner import Run
from explorer.runtime.worker import Cancel
from explorer.targets.registry import target_named


class ResultBuilder:
    def __init__(
        self,
        engine: Engine,
        batches: Sequence[Batch],
        first: Batch,
        drift: Drift,
        diagnostics: Diagnostics,
        reference: OutputTotals,
        shapes: Shapes,
        notes: Sequence[str],
        samples: int,
        original: Memory | None = None,
        has_kv_cache: bool = False,
    ) -> None:
        """``reference`` is from the reference's run, and ``shapes`` from its largest batch.

        ``original`` is the memory of a reference with another graph.
        """
        self._engine, self._batches, self._drift = engine, batches, drift
        self._diagnostics, self._reference, self._samples = diagnostics, reference, samples
        self._first = first
        self._expected = FirstOutputs(
            reference.outputs, engine.worker.reference, first, engine.lock
        )
        self._notes = *notes, *_reference_notes(reference)
        graph = engine.worker.executor.graph
        self._objection = functools.cache(
            lambda name, *layer: target_named(name).objection(graph, *layer)
        )
        self._shared, self._shapes = readers_by_matrix(graph), shapes
        self._has_kv_cache = has_kv_cache
        self._liveness = functools.cache(lambda graph: Liveness(graph, shapes))
        self._reference_memory = original or self._memory(engine.worker.reference)

    def build(
        self, program: Program, run: Run, totals: OutputTotals, started: float, cancelled: Cancel
    ) -> Result:
        """Return a run's Result. ``started`` is the ``time.perf_counter()`` before it."""
        engine, coverage, plan = self._engine, self._diagnostics.coverage, program.plan
        drifts = self._drift.by_output(totals.statistics)
        findings, build = self._diagnostics.diagnose(program, run.statistics, drifts, cancelled)
        findings += mismatch_findings(program.graph, self._drift.ports, totals.mismatches)
        unmeasured = self._unmeasured(plan)
        layers = functools.cache(lambda: MappingProxyType(build()))
        notes = (
            *self._notes,
            *coverage.notes(unmeasured),
            *engine.calibrator.notes(plan),
            *self._target_notes(plan),
            *self._copy_notes(program.compiled),
        )
        return Result(
            seconds=time.perf_counter() - started,
            plan=plan,
            samples=self._samples,
            drift=coverage.drift(self._drift.error(totals.statistics), unmeasured),
            output_drifts=MappingProxyType(drifts),
            unmeasured=unmeasured,
            agreement=totals.agreement.value,
            accuracy=totals.accuracy.value,
            reference_accuracy=self._reference.accuracy.value,
            kl_divergence=totals.kl_divergence.value,
            kl_p99=percentile(totals.divergences, 99),
            perplexity=perplexity(totals.token_loss),
            reference_perplexity=perplexity(self._reference.token_loss),
            cosine=totals.cosine.value,
            metric=totals.metric.value,
            reference_metric=self._reference.metric.value,
            measured=MappingProxyType(totals.measured),
            _layers=layers,
            memory=self._memory(program),
            reference_memory=self._reference_memory,
            findings=tuple(sorted(findings, key=lambda each: each.harmless)),
            _notes=lambda: (*filter(None, [near_overflow(layers(), findings)]), *notes),
            recomputed=run.recomputed,
            device=run.device,
            _outputs=FirstOutputs(totals.outputs, program, self._first, engine.lock),
            _reference=self._expected,
            _drifts=totals.drifts,
            _labels=totals.accuracy.count,
            _inference=functools.cache(
                functools.partial(inference_of, program, self._batches, engine.lock)
            ),
        )

    def partial(self, plan: Plan, totals: OutputTotals, done: int, batches: int) -> Partial:
        drift = self._diagnostics.coverage.drift(
            self._drift.error(totals.statistics), self._unmeasured(plan)
        )
        return Partial(done, batches, drift, totals.kl_divergence.value, totals.agreement.value)

    def _unmeasured(self, plan: Plan) -> tuple[str, ...]:
        reference = self._engine.worker.reference
        return self._diagnostics.coverage.narrowed(plan, (reference.plan, reference.graph.plan))

    def _target_notes(self, plan: Plan) -> list[str]:
        if not plan.target:
            return []
        target, reasons = target_named(plan.target), dict[str, list[str]]()
        for path, precision in plan.items():
            if reason := self._objection(plan.target, path, precision):
                reasons.setdefault(reason, []).append(path)
        conflicts = target.conflicts(self._engine.worker.executor.graph, plan)
        found = [f"{why} ({listing(paths, 3)})" for why, paths in {**reasons, **conflicts}.items()]
        if not target.takes_cache(plan.kv_cache):
            found.append(f"a {plan.kv_cache} KV cache")
        parts = "; ".join(found)
        return [
            f"The target {plan.target!r} cannot run {parts}, so it would not give these figures."
        ] * bool(parts)

    def _copy_notes(self, compiled: CompiledPlan) -> list[str]:
        names = [name for name in self._shared if len(compiled.copies.get(name, ())) > 1]
        if not names:
            return []
        weights, first = compiled.graph.weights, names[0]
        sizes = [[x.bytes(weights[name].shape) for x in compiled.copies[name]] for name in names]
        extra = format_bytes(sum(sum(each) - max(each) for each in sizes))
        formats = [each.name for each in compiled.copies[first]]
        is_one = len(set(formats)) == 1
        remedy = (
            "Its layers need other scales." if is_one else "Give them one format to avoid that."
        )
        more = f" The same goes for {listing(names[1:], 3)}." if names[1:] else ""
        return [
            f"The layers {listing(self._shared[first], 3)} share the weight {first}, and hold it "
            f"in {len(formats)} copies ({' and '.join(formats)}).{more} That adds {extra}. {remedy}"
        ]

    def _memory(self, program: Program) -> Memory:
        peak = self._liveness(program.graph).peak(program.compiled)
        cache = kv_cache_bytes(program.compiled, self._shapes) if self._has_kv_cache else 0
        return Memory(parameter_bytes(program.compiled), peak, cache)


def _reference_notes(totals: OutputTotals) -> list[str]:
    return [
        f"The reference's output {name!r} has {count:,.0f} values that are NaN or infinite. "
        "They are left out of the drift."
        for name, parts in totals.statistics.items()
        if (count := parts[WHOLE].nans + parts[WHOLE].infinities)
    ]
