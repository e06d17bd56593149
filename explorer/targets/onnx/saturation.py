"""Saturating casts. In a run, stored values saturate where ONNX's Cast would overflow."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from explorer.devices import CPU
from explorer.formats.floats import FloatFormat
from explorer.graph.roles import roles_of
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.executor import Executor
from explorer.targets.onnx.emitter import NodeEmitter, Value


class Saturation:
    """Finds the few tensors that are large enough to need a saturating cast."""

    def __init__(self, compiled: CompiledPlan) -> None:
        self._graph, self._compiled, self._roles = (
            compiled.graph,
            compiled,
            roles_of(compiled.graph),
        )
        self._stored: dict[str, float] = {}

    def reaches(self, name: str, fmt: FloatFormat) -> bool:
        """Whether a tensor saturates, and may hold a finite value at a format's limit or beyond."""
        if name not in self._roles.saturating:
            return False
        return self._bound(name, {} if name in self._graph.stored else self._computed) >= fmt.max

    def _bound(self, name: str, computed: Mapping[str, float]) -> float:
        if name not in self._graph.stored:
            return computed.get(name, np.inf)
        if name not in self._stored:
            self._stored[name] = _largest_finite(self._graph.stored[name])
        return self._stored[name]

    @functools.cached_property
    def _computed(self) -> dict[str, float]:
        """The bound of each computed float that saturates."""
        roles, bounds = self._roles, self._measured()
        for node in self._graph.nodes:
            if not (outputs := roles.saturating.intersection(node.outputs) & roles.floats):
                continue
            if node.op == "ConstantOfShape":
                value = np.asarray(node.attributes.get("value", 0))
                bounds |= dict.fromkeys(outputs, _largest_finite(value))
            elif node.operator.moves and node.op != "LoopResult":
                data = roles.floats.intersection(node.value_inputs())
                found = [self._bound(name, bounds) for name in data]
                bounds |= dict.fromkeys(
                    outputs, max([abs(node.attributes.get("value", 0)), *found])
                )
        return bounds

    def _measured(self) -> dict[str, float]:
        """Run, once, the arithmetic that depends on stored values alone."""
        graph, fixed, candidates = self._graph, set(self._graph.stored), []
        for index, node in enumerate(graph.nodes):
            is_plain = not (node.within or node.operator.opens or node.operator.draws)
            if is_plain and fixed >= {*node.inputs} - {""}:
                fixed.update(node.outputs)
                candidates.append((index, node))
        last_reader: dict[str, int] = {}
        schedule = []
        for index, node in reversed(candidates):
            computes = not node.operator.moves and node.op != "ConstantOfShape"
            measured = self._roles.floats.intersection(node.outputs) if computes else set()
            if measured or any(name in last_reader for name in node.outputs):
                schedule.append((index, node, measured))
                last_reader |= {name: index for name in node.inputs if name not in last_reader}
        executor = Executor(graph, CPU).sibling()
        values, bounds = dict[str, Any](), dict[str, float]()
        for index, node, measured in reversed(schedule):
            outputs = executor.run_node(self._compiled, index, values, verify=True)
            values.update(zip(node.outputs, outputs, strict=True))
            bounds |= {name: _largest_finite(values[name]) for name in measured}
            for name in (*node.inputs, *node.outputs):
                if last_reader.get(name, index) == index:
                    values.pop(name, None)
        return bounds


def saturated(g: NodeEmitter, x: Value, fmt: FloatFormat) -> Value:
    """Convert to ``fmt``, limiting finite values to its range and keeping infinities."""
    x = g.widened(x)
    limited = g.emit("Clip", x, g.scalar(-fmt.max, x.dtype), g.scalar(fmt.max, x.dtype))
    return g.cast(g.emit("Where", g.emit("IsInf", x), x, limited), fmt.dtype)


def _largest_finite(array: np.ndarray) -> float:
    magnitudes = abs(CPU.upload(array))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
