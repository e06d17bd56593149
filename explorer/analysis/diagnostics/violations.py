"""Where a run's values left a format's range, read off its statistics."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from explorer.analysis.diagnostics.ablations import TensorLocation
from explorer.analysis.diagnostics.ranges import Ranges
from explorer.devices.statistics import Statistics
from explorer.formats.floats import FloatFormat
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.runtime.measurements import Tag
from explorer.runtime.program import Program

_NOTHING = Statistics()


class Fault(Enum):
    TOO_LARGE = auto()  # A computed value became infinite.
    SATURATED = auto()  # A stored value stopped at the format's largest.
    MASK = auto()  # So did an attention mask.
    MASKED_SUM = auto()  # A mask and a score overflowed together, in a whole row.
    INFINITE = auto()  # An operator gave infinities where the reference fits, as in 1 / 0.
    NAN = auto()
    GUARD = auto()  # A constant, such as an epsilon, became zero.
    TOO_SMALL = auto()  # Other values became zero, or kept few digits.


@dataclass(frozen=True)
class RangeViolation:
    fault: Fault
    location: TensorLocation
    value: float  # The magnitude that does not fit. NaN where there is none.
    count: int  # Zero if it is not known.


class RangeViolations:
    """Lists where a run left a range and the reference did not, without what is inherited."""

    def __init__(
        self,
        program: Program,
        found: Mapping[Tag, Statistics],
        expected: Mapping[Tag, Statistics],
        ranges: Ranges,
    ) -> None:
        self._graph, self._steps = program.graph, program.compiled.steps
        self._found, self._expected, self._ranges = found, expected, ranges
        self._roles = roles_of(program.graph)
        self.spoiled: set[str] = set()  # Tensors with more infinities or NaNs than they should.
        self.all = self._scan()
        # In a loop, a node can inherit from a later one. That must not hide the only cause.
        feedback = self._graph.feedback
        while (
            fed_back := {s for s, name in feedback.items() if name in self.spoiled} - self.spoiled
        ):
            self.spoiled |= fed_back
            fewer = self._scan()
            if any(each.fault in (Fault.TOO_LARGE, Fault.INFINITE) for each in fewer):
                self.all = fewer

    def _scan(self) -> list[RangeViolation]:
        violations: list[RangeViolation] = []
        for index, node in enumerate(self._graph.nodes):
            inherited = bool(self.spoiled) and not self.spoiled.isdisjoint(node.value_inputs())
            if node.layer is None:
                self.spoiled.update(node.outputs if inherited else ())
                continue
            on_entry = list(self._of_inputs(index))
            inherited |= any(each.fault is Fault.TOO_LARGE for each in on_entry)
            violations += on_entry
            for position, fmt in enumerate(self._steps[index].writes):
                if fmt and node.outputs[position] in self._found:
                    violations += self._of_output(index, position, fmt, inherited)
        return violations

    def _of_inputs(self, index: int) -> Iterator[RangeViolation]:
        graph, node = self._graph, self._graph.nodes[index]
        for slot, (name, fmt) in enumerate(zip(node.inputs, self._steps[index].reads, strict=True)):
            if fmt is None or node.inputs.index(name) < slot:
                continue
            found = self._found.get((name, fmt) if name in graph.stored else (index, slot))
            if found is None or not node.operator.reads_values(slot):
                continue
            saturates = name in self._roles.saturating
            if found.overflows:
                fault = Fault.SATURATED if saturates else Fault.TOO_LARGE
                fault = Fault.MASK if saturates and name in self._roles.masks else fault
                location = TensorLocation(index, slot, True, fmt, True)
                yield RangeViolation(fault, location, found.absmax, int(found.overflows))
            if found.underflows:
                location = TensorLocation(index, slot, True, fmt, False)
                if saturates and (value := _lost_constant(graph, name, found, fmt)):
                    yield RangeViolation(Fault.GUARD, location, value, int(found.underflows))
                elif not saturates and _vanishes(self._ranges.of(name), fmt):
                    yield RangeViolation(
                        Fault.TOO_SMALL, location, found.absmax, int(found.underflows)
                    )

    def _of_output(
        self, index: int, position: int, fmt: FloatFormat, inherited: bool
    ) -> Iterator[RangeViolation]:
        node = self._graph.nodes[index]
        name = node.outputs[position]
        ours, theirs = self._found[name], self._expected.get(name, _NOTHING)
        saturates = name in self._roles.saturating
        infinities = int(ours.infinities - theirs.infinities - theirs.overflows)
        nans = int(ours.nans - theirs.nans)
        if infinities > 0 or nans > 0 or (ours.overflows and not saturates):
            self.spoiled.add(name)
        if ours.overflows or ((infinities > 0 or nans > 0) and not inherited):
            location = TensorLocation(index, position, False, fmt, True)
            if ours.overflows:
                fault = Fault.SATURATED if saturates else Fault.TOO_LARGE
                yield RangeViolation(fault, location, ours.absmax, int(ours.overflows))
            elif infinities > 0 and theirs.absmax > fmt.max:  # It overflowed in the arithmetic.
                yield RangeViolation(Fault.TOO_LARGE, location, theirs.absmax, infinities)
            elif infinities > 0:
                yield RangeViolation(Fault.INFINITE, location, math.nan, infinities)
            if nans > 0 and not inherited:
                yield RangeViolation(Fault.NAN, location, math.nan, nans)
        if _vanishes(theirs.absmax, fmt) and not saturates:
            read = map(self._ranges.of, node.value_inputs())
            if not any(_vanishes(largest, fmt) for largest in read):
                location = TensorLocation(index, position, False, fmt, False)
                yield RangeViolation(Fault.TOO_SMALL, location, theirs.absmax, int(ours.underflows))


def _vanishes(largest: float, fmt: FloatFormat) -> bool:
    return 0 < largest <= fmt.smallest_subnormal / 2


def _lost_constant(graph: Graph, name: str, found: Statistics, fmt: FloatFormat) -> float | None:
    """Return the size of a constant that rounded to zero. A few small weights are none."""
    if name in graph.weights:
        values = graph.weights[name]
        is_single = _vanishes(found.absmax, fmt) and (values == values.flat[0]).all()
        return found.absmax if is_single else None
    if name in graph.constants:
        sizes = np.abs(graph.constants[name].astype(np.float64))
        return float(sizes[sizes > 0].min())
    is_lost = _vanishes(found.absmax, fmt) and name not in roles_of(graph).learned
    return found.absmax if is_lost else None
