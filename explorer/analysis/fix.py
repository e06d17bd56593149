"""Widening the layers whose values do not fit their dtype."""

import copy
import math
import numbers
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from explorer.analysis.diagnostics.ablations import TensorLocation, roundoff
from explorer.analysis.diagnostics.branches import reach_of
from explorer.analysis.diagnostics.output_findings import OUTPUT_KINDS
from explorer.analysis.diagnostics.ranges import wider
from explorer.analysis.diagnostics.root_causes import BROKEN
from explorer.analysis.diagnostics.streams import streams_of
from explorer.analysis.diagnostics.violations import Fault, RangeViolation
from explorer.analysis.evaluator import Evaluator
from explorer.analysis.result import Result, format_bytes, format_drift, with_first_note
from explorer.errors import InputError, listing
from explorer.formats.floats import FLOAT32, FloatFormat, widest
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.runtime.compile import compile
from explorer.runtime.worker import Cancel, never

Widening = tuple[str, FloatFormat]

_ROUNDINGS = 4  # From a drift of so many rounding errors, a stream's sums are tried wider.
_WORTHWHILE = 0.8  # They stay so if at most this share of the drift is left.
_MOST_WIDE = 0.03  # Of all weights. Beyond it, none is widened for a risk alone.
_ENOUGH_SAMPLES = 32
_FEW_INPUTS = "Other inputs can give far larger values than these few, so check the plan on more."


@dataclass(frozen=True, kw_only=True)
class Repair:
    result: Result  # Of the new plan, with `message` as its first note.
    widened: tuple[str, ...]
    runs: int
    broken: bool
    message: str


def misfits(evaluator: Evaluator, fmt: FloatFormat, headroom: float = 2) -> set[str]:
    """Return the layers that read or write a value that ``fmt`` cannot hold with that headroom.

    The reference's ranges decide it, so nothing is run. With any headroom, a residual stream
    fits only as a whole.
    """
    found = evaluator.diagnostics.ranges.misfits(fmt, headroom)
    streams = streams_of(evaluator.diagnostics.lineage) if found and headroom > 1 else ()
    groups = (g for each in streams for g in each.groups if found.intersection(g))
    return found.union(*groups, _at_risk(evaluator, fmt, headroom))


def _at_risk(evaluator: Evaluator, fmt: FloatFormat, headroom: float) -> dict[str, float]:
    """Return the layers in which other inputs could start a stream's overflow, with their reach.

    The largest come first, for as long as few weights are then wide.
    """
    graph, diagnostics = evaluator.graph, evaluator.diagnostics
    wide = diagnostics.ranges.misfits(fmt, headroom) if headroom > 1 else set()
    reaches: dict[str, float] = {}
    for stream in streams_of(diagnostics.lineage) if wide else ():
        if wide.intersection(stream.sums):
            with evaluator.engine.lock:
                own = reach_of(diagnostics.reference, stream)
            largest = max(own.values(), default=0)  # The norms then read such values too.
            reaches |= own | {path: largest for group in stream.norms for path in group}

    def weights(path: str) -> int:
        names = {name for index in graph.layers[path] for name in graph.nodes[index].inputs}
        arrays = (graph.weights[name] for name in names & graph.weights.keys())
        return sum(each.size for each in arrays if each.ndim > 1)

    room = _MOST_WIDE * sum(each.size for each in graph.weights.values()) - sum(map(weights, wide))
    found = {}
    for path in sorted(reaches.keys() - wide, key=lambda each: (-reaches[each], each)):
        if reaches[path] * headroom > fmt.max and weights(path) <= max(room, 0):
            found[path], room = reaches[path], room - weights(path)
    return found


def checked_headroom(headroom: float) -> float:
    is_number = isinstance(headroom, numbers.Real) and not isinstance(headroom, bool)
    if not is_number or not 1 <= headroom < math.inf:
        raise InputError(
            "headroom says how many times larger a layer's values may grow, so it must be a "
            f"number of at least 1, not {headroom!r}."
        )
    return float(headroom)


def fix(
    evaluator: Evaluator,
    plan: Plan,
    headroom: float = 2,
    cancelled: Cancel = never,
    pinned: Collection[str] = (),
) -> Repair:
    """Widen what the ranges rule out, and then whatever each run still shows to do harm."""
    headroom = checked_headroom(headroom)
    fixer = _OverflowFixer(evaluator, plan, headroom, cancelled, pinned)
    fixer.widen(fixer.by_ranges())
    misfit_count = len(fixer.widened)
    fixer.widen(fixer.by_streams())
    in_streams = len(fixer.widened) - misfit_count
    result, runs = evaluator.run(fixer.plan, cancelled), 1
    while fixer.widen(fixer.by_findings(result)):
        result, runs = evaluator.run(fixer.plan, cancelled), runs + 1
    bolder = copy.copy(fixer)
    if bolder.widen(bolder.by_rounded_sums(result.drift)):
        tried, runs = evaluator.run(bolder.plan, cancelled), runs + 1
        if tried.drift <= _WORTHWHILE * result.drift and not _trouble(tried):
            in_streams += len(bolder.widened) - len(fixer.widened)
            fixer, result = bolder, tried

    trouble = _trouble(result)
    caution = _FEW_INPUTS if fixer.widened and evaluator.samples < _ENOUGH_SAMPLES else ""
    changes = _changes(plan, result, fixer.widened, in_streams, headroom, runs)
    if fixer.withheld:
        changes += f" It would widen the pinned {listing(fixer.withheld, 3)} too, if unpinned."
        trouble = trouble and "The result is still broken."
    message = f"{changes} {trouble or caution}".strip()
    return Repair(
        result=with_first_note(result, message),
        widened=tuple(fixer.widened),
        runs=runs,
        broken=bool(trouble),
        message=message,
    )


def culprits(evaluator: Evaluator, result: Result, headroom: float, cancelled: Cancel) -> set[str]:
    """Return the layers that a run's harmful findings call for widening."""
    fixer = _OverflowFixer(evaluator, result.plan, headroom, cancelled)
    return {path for path, _ in fixer.by_findings(result)}


class _OverflowFixer:
    def __init__(
        self,
        evaluator: Evaluator,
        plan: Plan,
        headroom: float,
        cancelled: Cancel,
        pinned: Collection[str] = (),
    ) -> None:
        self._pinned = set(pinned)
        self.withheld: dict[str, None] = {}  # Pinned layers that it would have widened.
        self.plan, self._changed = plan, frozenset[str]()
        self._graph, self._diagnostics = evaluator.graph, evaluator.diagnostics
        self._evaluator, self._headroom, self._cancelled = evaluator, headroom, cancelled

    @property
    def widened(self) -> list[str]:
        return [path for path in self._graph.layers if path in self._changed]

    def widen(self, wanted: Iterator[Widening]) -> bool:
        """Return whether any layer changed. None gets wider than it is in the reference."""
        dtypes: dict[str, FloatFormat] = {}
        for path, fmt in wanted:
            limit, dtype = self._diagnostics.reference.plan[path].dtype, self.plan[path].dtype
            fmt = fmt if limit.holds(fmt) else limit
            if not dtype.holds(fmt) and path in self._pinned:
                self.withheld = self.withheld | {path: None}
            elif not dtype.holds(fmt):
                dtypes[path] = widest((fmt, dtypes.get(path, dtype)))
        self._changed = self._changed.union(dtypes)
        self.plan = self.plan.updated(
            {p: Precision(f, self.plan[p].weights, self.plan[p].inputs) for p, f in dtypes.items()}
        )
        return bool(dtypes)

    def by_ranges(self) -> Iterator[Widening]:
        ranges, plan = self._diagnostics.ranges, self.plan
        compiled = compile(self._graph, plan)
        for path, precision in plan.items():
            need = ranges.need(path, self._headroom)
            if need > precision.dtype.max and (
                path not in plan.upcasts
                or ranges.headroom_as_assigned(path, compiled) < self._headroom
            ):
                yield path, wider(precision.dtype, largest=need)

    def by_streams(self) -> Iterator[Widening]:
        """Widen whole residual streams, along which another input can move the largest values."""
        if self._headroom == 1:
            return
        for dtype in dict.fromkeys(each.dtype for each in self.plan.values()):
            for path, reach in _at_risk(self._evaluator, dtype, self._headroom).items():
                if self.plan[path].dtype is dtype and path not in self.plan.upcasts:
                    yield path, wider(dtype, largest=min(reach * self._headroom, FLOAT32.max))
        for stream in streams_of(self._diagnostics.lineage):
            for group in filter(self._changed.intersection, stream.groups):
                need = max(self._diagnostics.ranges.need(path, self._headroom) for path in group)
                for path in group:
                    if need > self.plan[path].dtype.max and path not in self.plan.upcasts:
                        yield path, wider(self.plan[path].dtype, largest=need)

    def by_rounded_sums(self, drift: float) -> Iterator[Widening]:
        """Widen a stream's sums, whose large values swallow the digits of what is added."""
        if self._headroom == 1 or not drift < BROKEN:
            return
        for stream in streams_of(self._diagnostics.lineage):
            norms = [path for group in stream.norms for path in group if path in self._changed]
            for path in stream.sums if norms else ():
                is_coarse = drift > _ROUNDINGS * roundoff(self.plan[path].dtype)
                if is_coarse and path not in self.plan.upcasts:
                    yield path, widest(self.plan[norm].dtype for norm in norms)

    def by_findings(self, result: Result) -> Iterator[Widening]:
        violations = [f.violation for f in result.findings if f.violation and not f.harmless]
        # A NaN or an infinity may only follow from one of the others.
        plain = [each for each in violations if each.fault not in (Fault.NAN, Fault.INFINITE)]
        for each in plain or violations:
            if each.fault in (Fault.MASK, Fault.MASKED_SUM):
                yield from self._masks()
            elif each.fault in (Fault.GUARD, Fault.TOO_SMALL):
                yield from self._underflow(each)
            elif plain:
                yield from self._overflow(each)
            else:
                yield from self._singularity(each)

    def _overflow(self, violation: RangeViolation) -> Iterator[Widening]:
        """Widen a layer that overflows only in this run, with the readers that would too."""
        location = violation.location
        nodes = [location.node]
        if not location.reads:
            nodes += [
                i for i, _ in self._diagnostics.lineage.layer_reads(location.tensor(self._graph))
            ]
        for path in map(self._layer, nodes):
            if (dtype := self.plan[path].dtype).max < violation.value * self._headroom:
                yield path, wider(dtype, largest=violation.value * self._headroom)

    def _underflow(self, violation: RangeViolation) -> Iterator[Widening]:
        """Follow the small values from reader to reader, for as long as losing them does harm."""
        first, lineage = self._layer(violation.location.node), self._diagnostics.lineage
        yield first, wider(self.plan[first].dtype, smallest=violation.value)
        pending, seen = [first], {first}
        while pending:
            indices = self._graph.layers[pending.pop()]
            outputs = [name for index in indices for name in self._graph.nodes[index].outputs]
            for index, slot in (read for name in outputs for read in lineage.layer_reads(name)):
                path = self._layer(index)
                dtype = self.plan[path].dtype
                location = TensorLocation(index, slot, True, dtype, False)
                if path in seen or not self._can_lose(location):
                    continue
                effect = self._diagnostics.ablations.effect([location], self._cancelled)
                if not effect.is_within_rounding(dtype):
                    yield path, wider(dtype, smallest=effect.smallest)
                    pending.append(path)
                    seen.add(path)

    def _can_lose(self, location: TensorLocation) -> bool:
        theirs = self._diagnostics.reference.compiled.steps[location.node].reads[location.position]
        return theirs is not None and theirs.smallest_subnormal < location.fmt.smallest_subnormal

    def _masks(self) -> Iterator[Widening]:
        """Widen every layer that a mask reaches, since a wholly masked row needs room."""
        masks = roles_of(self._graph).masks
        for node in self._graph.nodes:
            if node.layer is not None and not masks.isdisjoint((*node.inputs, *node.outputs)):
                yield node.layer, self._diagnostics.reference.plan[node.layer].dtype

    def _singularity(self, violation: RangeViolation) -> Iterator[Widening]:
        """Widen a layer that gave NaN or infinity from rounded inputs, and what feeds it."""
        node, lineage = self._graph.nodes[violation.location.node], self._diagnostics.lineage
        if not roles_of(self._graph).masks.isdisjoint(node.inputs):
            yield from self._masks()
            return
        path = self._layer(violation.location.node)
        for each in (path, *lineage.feeders(path)):
            yield each, self._diagnostics.reference.plan[each].dtype

    def _layer(self, index: int) -> str:
        return str(self._graph.nodes[index].layer)


def _changes(
    before: Plan, result: Result, widened: list[str], in_streams: int, headroom: float, runs: int
) -> str:
    outcome = f"After {runs} run{'s' * (runs > 1)}, the drift is {format_drift(result.drift)}"
    if not widened:
        return f"Fix found no layer to widen for a headroom of {headroom:g}. {outcome}."
    steps = Counter((before[path].dtype, result.plan[path].dtype) for path in widened)
    counts = " and ".join(
        f"{count} layer{'s' * (count > 1)} from {old} to {new}"
        for (old, new), count in steps.most_common()
    )
    size = format_bytes(result.memory.parameters)
    reason = f" Of them, {in_streams} fit but share a residual stream with one that does not."
    return (
        f"Fix widened {counts}: {listing(widened, 3)}.{reason if in_streams else ''} {outcome}, "
        f"with {size} of parameters."
    )


def _trouble(result: Result) -> str:
    """Say why the result is still broken, if it is."""
    harmful = [finding for finding in result.findings if not finding.harmless]
    if result.drift < BROKEN:
        harmful = [finding for finding in harmful if finding.kind != "clipped"]
        if not harmful:
            return ""
    if harmful:
        first = next((each for each in harmful if each.kind != "clipped"), harmful[0])
        if first.kind in OUTPUT_KINDS:
            return f"No value is out of range, so Fix can do no more. {first.message}"
        return f"The result is still broken: see the {first.kind} finding of {first.layer}."
    if math.isnan(result.drift):
        return "No value is out of range, but the outputs leave nothing to compare."
    measured = {path: layer.own for path, layer in result.layers.items() if layer.measured}
    worst = max(measured, key=measured.__getitem__, default=None)
    if worst is None or not measured[worst]:
        return "The result is still broken, though no value is out of range."
    return (
        "The result is still broken, though no value is out of range: it needs more precision. "
        f"{worst} adds the largest error of its own, {measured[worst]:.2g}."
    )
