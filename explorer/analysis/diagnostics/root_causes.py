"""Deciding which violations harm the outputs, and finding the underflows that do.

Statistics settle what is plain. The rest goes to an ablation, which a healthy run never needs.
"""

import bisect
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from explorer.analysis.diagnostics.ablations import Ablations, TensorLocation, roundoff
from explorer.analysis.diagnostics.lineage import Lineage
from explorer.analysis.diagnostics.ranges import Ranges
from explorer.analysis.diagnostics.violations import Fault, RangeViolation, RangeViolations
from explorer.devices.statistics import Statistics
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.graph.roles import roles_of
from explorer.plan.precision import narrow_fields
from explorer.runtime.measurements import Tag
from explorer.runtime.program import Program
from explorer.runtime.worker import Cancel

BROKEN = 0.1  # From this drift on, a tensor is no longer an approximation of the reference.
_VISIBLE, _LOST = 0.01, 0.5
_JUMP = 4  # A layer whose drift is this many times what it inherits has lost something.
_TINY = 1e-18  # Its square is near the end of float32's range.
_NEARBY = 12  # Steps upstream in which the cause of a mild jump is sought.
_FEW = 3  # Up to so many suspects, and as many jumps, get ablations of their own.

_BY_ABLATION = (Fault.TOO_LARGE, Fault.SATURATED, Fault.TOO_SMALL)


class _Jump(NamedTuple):
    """A node at which an error appears that rounding does not explain."""

    node: int
    drift: float  # At most 1.
    is_unexplained: bool  # It is large, and narrow formats are no reason for it.


class RootCauseAnalysis:
    """Decides which of a run's violations do harm. Its outputs have ``drifts`` by tensor."""

    def __init__(
        self,
        program: Program,
        reference: Program,
        found: Mapping[Tag, Statistics],
        drifts: Mapping[str, float],
        violations: RangeViolations,
        *,
        ranges: Ranges,
        lineage: Lineage,
        ablations: Ablations,
        cancelled: Cancel,
    ) -> None:
        self._graph, self._program, self._reference = program.graph, program, reference
        self._found, self._drifts, self._violations = found, drifts, violations
        self._ranges, self._lineage = ranges, lineage
        self._effect = functools.partial(ablations.effect, cancelled=cancelled)
        self._roles, self._drift = roles_of(program.graph), max(drifts.values(), default=0)

    def verdicts(self) -> dict[RangeViolation, bool]:
        """Return each cause in order of execution, with whether it is harmless."""
        violations = list(map(self._counted, self._violations.all))
        cleared = self._cleared([each for each in violations if each.fault in _BY_ABLATION])
        verdicts = {
            each: each in cleared if each.fault in _BY_ABLATION else self._leaves_no_trace(each)
            for each in violations
        }
        masks = [each for each in violations if each.fault is Fault.MASK]
        rows = [each for each in violations if self.is_masked_row(each) and not verdicts[each]]
        if rows or self._unevens_a_row(masks):
            verdicts |= dict.fromkeys([*masks, *filter(None, map(self._masked_sum, rows))], False)

        wrecked: set[int] = set()  # What lies downstream of a harmful cause.
        for each, harmless in list(verdicts.items()):
            if each.location.node in wrecked and self._is_a_consequence(each):
                del verdicts[each]
            elif not harmless and each.fault in _BY_ABLATION and each.location.node not in wrecked:
                wrecked |= self._lineage.downstream([each.location.node])
        known = {each.location: each for each in verdicts}
        underflows = self._harmful_underflows(wrecked)
        for each in underflows:
            verdicts[known.get(each.location, each)] = False
        guards = [each for each in verdicts if each.fault is Fault.GUARD and verdicts[each]]
        verdicts |= dict.fromkeys(self._missed_guards(guards, underflows), False)
        return dict(
            sorted(verdicts.items(), key=lambda v: (v[0].location.node, not v[0].location.reads))
        )

    def is_masked_row(self, violation: RangeViolation) -> bool:
        node = self._graph.nodes[violation.location.node]
        return violation.fault is Fault.NAN and not self._roles.masks.isdisjoint(node.inputs)

    def _masked_sum(self, nan: RangeViolation) -> RangeViolation | None:
        """Return the overflow of mask plus score behind a NaN, which statistics leave out."""
        index = self._lineage.producers.get(self._graph.nodes[nan.location.node].inputs[0])
        if index is None or self._graph.nodes[index].op not in ("Add", "Sub", "Sum"):
            return None
        if self._graph.nodes[index].layer is None:
            return None
        if self._program.compiled.steps[index].writes[0] is not nan.location.fmt:
            return None
        location = TensorLocation(index, 0, False, nan.location.fmt, True)
        return RangeViolation(Fault.MASKED_SUM, location, math.nan, nan.count)

    def _unevens_a_row(self, masks: list[RangeViolation]) -> bool:
        """Whether saturating the masks changes the Softmax of a wholly masked row."""
        if not masks or not _VISIBLE <= self._drift < math.inf:
            return False
        softmaxes = (
            index
            for name in self._roles.masks
            for index in self._lineage.readers.get(name, ())
            if self._graph.nodes[index].op in ("Softmax", "Attention")
        )
        return (
            any(self._stands_out(index, _VISIBLE) for index in softmaxes)
            and self._effect([each.location for each in masks]).drift >= _VISIBLE
        )

    def _missed_guards(
        self, guards: list[RangeViolation], underflows: list[RangeViolation]
    ) -> list[RangeViolation]:
        """Try the lost constants whose layer shows an error, or which lie beside a harmful one."""
        beside = self._lineage.downstream(each.location.node for each in underflows)
        doubtful = [
            each
            for each in guards
            if each.location.node in beside
            or self._stands_out(each.location.node, _JUMP * roundoff(each.location.fmt))
        ]
        return [
            each
            for each in doubtful[:_FEW]
            if not self._effect([each.location]).is_within_rounding(each.location.fmt)
        ]

    def _stands_out(self, index: int, least: float) -> bool:
        """Whether the first output of a layer after a node drifts by more than it inherits."""
        node = self._graph.nodes[index]
        if node.layer is None:
            return False
        inherited = self._lineage.inherited(node.layer, self._found)
        return max(self._traces[name] for name in node.outputs) > max(least, _JUMP * inherited)

    def _counted(self, violation: RangeViolation) -> RangeViolation:
        """Fill in the count of values that underflowed in the arithmetic, before rounding."""
        if violation.count:
            return violation
        return replace(
            violation, count=self._effect([violation.location], at=violation.location.node).count
        )

    def _cleared(self, suspects: list[RangeViolation]) -> set[RangeViolation]:
        """Return the suspects that an ablation shows to be harmless. The rest count as harmful."""
        doubtful = [each for each in suspects if self._is_in_reference(each)]
        doubtful = [each for each in doubtful if self._trace(each) < math.inf]
        quiet = [each for each in doubtful if self._trace(each) < _VISIBLE]
        if len(doubtful) > _FEW and self._drift >= BROKEN:
            doubtful = quiet

        def is_harmless(group: list[RangeViolation]) -> bool:
            effect = self._effect([each.location for each in group])
            return all(effect.is_within_rounding(each.location.fmt) for each in group)

        groups = dict.fromkeys(tuple(group) for group in (doubtful, quiet) if len(group) > _FEW)
        cleared = next((set(group) for group in groups if is_harmless(list(group))), set())
        rest = sorted((each for each in doubtful if each not in cleared), key=self._trace)
        return cleared | {each for each in rest[:_FEW] if is_harmless([each])}

    def _is_in_reference(self, violation: RangeViolation) -> bool:
        """Whether the reference has the value too. Otherwise it comes from the run's errors."""
        location = violation.location
        if violation.fault in (Fault.INFINITE, Fault.NAN):
            return False
        return (
            not location.at_top or self._ranges.of(location.tensor(self._graph)) > location.fmt.max
        )

    def _is_a_consequence(self, violation: RangeViolation) -> bool:
        layer = str(self._graph.nodes[violation.location.node].layer)
        if violation.fault in (Fault.MASK, Fault.MASKED_SUM) or self._is_in_reference(violation):
            return False
        return self._lineage.inherited(layer, self._found) >= BROKEN

    def _leaves_no_trace(self, violation: RangeViolation) -> bool:
        """Whether a violation leaves no drift. A guard or a mask is presumed not to."""
        if violation.fault in (Fault.GUARD, Fault.MASK):
            return True
        return min(self._trace(violation), self._drift) < _noticeable(
            violation.location.fmt, _VISIBLE
        )

    def _trace(self, violation: RangeViolation) -> float:
        """Return the worst drift of the first finite outputs of layers after a violation."""
        return max(
            self._traces[name] for name in self._graph.nodes[violation.location.node].outputs
        )

    @functools.cached_property
    def _traces(self) -> dict[str, float]:
        traces = dict(self._drifts)
        for node in reversed(self._graph.nodes):
            for name in node.outputs:
                if name in self._roles.layer_outputs and name not in self._violations.spoiled:
                    traces[name] = self._lineage.drift(name, self._found)
            worst = max(traces.setdefault(name, 0) for name in node.outputs)
            for name in self._lineage.inputs(node):
                traces[name] = max(traces.get(name, 0), worst)
        return traces

    def _harmful_underflows(self, wrecked: set[int]) -> list[RangeViolation]:
        """Return the underflows whose ablation reproduces a jump in the drift."""
        ours = {each.dtype for each in self._program.plan.values()}
        finest = min((p.dtype.smallest_subnormal for p in self._reference.plan.values()), default=0)
        # A format with float32's exponents, such as bfloat16, loses only what is tiny there too.
        if not any(0 < self._ranges.of(name) < _TINY for name in self._roles.layer_outputs):
            finest = max(finest, FLOAT32.smallest_normal)
        coarser = [fmt for fmt in ours if fmt.smallest_subnormal > finest]
        least = min((_noticeable(fmt, BROKEN) for fmt in coarser), default=math.nan)
        if not self._drift >= least:
            return []
        jumps = [jump for jump in self._jumps(least) if jump.node not in wrecked]

        def cause_of(jump: _Jump) -> RangeViolation | None:
            steps = len(self._graph.nodes) if jump.is_unexplained else _NEARBY
            nodes = sorted(self._lineage.upstream(jump.node, steps))
            locations = [
                s for i in nodes for s in self._locations(i) if s.fmt.smallest_subnormal > finest
            ]
            return self._first_that_explains(locations, jump, least)

        jumps.sort(key=lambda jump: (-jump.drift, jump.node))
        causes = list(filter(None, map(cause_of, jumps[:_FEW])))
        # The worst may all lie on a branch that adds little to the outputs.
        rest = [jump for jump in jumps[_FEW:] if jump.is_unexplained]
        if not causes and rest and (cause := cause_of(max(rest, key=lambda jump: jump.node))):
            causes.append(cause)
        return causes

    def _jumps(self, least: float) -> Iterator[_Jump]:
        for each in self._violations.all:
            if each.fault in (Fault.INFINITE, Fault.NAN) and not self.is_masked_row(each):
                yield _Jump(each.location.node, 1, is_unexplained=True)
        plan = self._program.plan
        has_narrow_formats = any(map(narrow_fields, plan.values()))
        for path, indices in self._graph.layers.items():
            inherited = self._lineage.inherited(path, self._found)
            # Narrow formats make errors of their own, which later layers amplify.
            is_noisy = bool(narrow_fields(plan[path])) or (has_narrow_formats and inherited > least)
            for index in indices:
                for name in self._roles.layer_outputs.intersection(
                    self._graph.nodes[index].outputs
                ):
                    drift = self._lineage.drift(name, self._found)
                    sudden = drift >= _JUMP * inherited and (drift >= _LOST or not is_noisy)
                    tiny = 0 < self._ranges.of(name) < plan[path].dtype.smallest_normal
                    if least <= drift < math.inf and (sudden or tiny):
                        yield _Jump(index, min(drift, 1), drift >= BROKEN and not is_noisy)

    def _locations(self, index: int) -> list[TensorLocation]:
        node, step = self._graph.nodes[index], self._program.compiled.steps[index]
        if node.layer is None:
            return []
        formats = self._program.compiled.formats
        reads = [
            TensorLocation(index, slot, True, fmt, False)
            for slot, (name, fmt) in enumerate(zip(node.inputs, step.reads, strict=True))
            if fmt and not fmt.holds(formats[name]) and node.inputs.index(name) == slot
        ]
        return reads + [
            TensorLocation(index, at, False, f, False) for at, f in enumerate(step.writes) if f
        ]

    def _first_that_explains(
        self, locations: list[TensorLocation], jump: _Jump, least: float
    ) -> RangeViolation | None:
        def explains(count: int) -> bool:
            return self._effect(locations[:count], at=jump.node).drift >= jump.drift / 2

        if not locations or not explains(len(locations)):
            return None
        guilty = locations[: bisect.bisect_left(range(len(locations)), True, 1, key=explains)]
        effect = self._effect(guilty)
        if effect.drift < least / 2:
            return None
        return RangeViolation(Fault.TOO_SMALL, guilty[-1], effect.smallest, effect.count)


def _noticeable(fmt: FloatFormat, at_most: float) -> float:
    """Return a drift beyond what rounding to a format gives a healthy model."""
    return min(max(16 * roundoff(fmt), 1e-4), at_most)
