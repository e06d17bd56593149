"""Values that derive from stored ones saturate in a run, where ONNX's Cast would overflow."""

import numpy as np

from explorer.devices import CPU
from explorer.graph.assignment import Assignment
from explorer.graph.executor import Executor
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.io.onnx.export.emitter import NodeEmitter, Value
from explorer.precision.formats import FloatFormat


class Saturation:
    """Finds the few tensors for which that makes a difference."""

    def __init__(self, graph: Graph, assignment: Assignment) -> None:
        self._graph, self._assignment, self._roles = graph, assignment, roles_of(graph)
        self._makers = {name: node for node in graph.nodes for name in node.outputs}
        self._largest: dict[str, float] = {}
        self._fixed = set(graph.stored)
        for node in graph.nodes:
            if not node.within and not node.operator.opens and self._fixed >= {*node.inputs} - {""}:
                self._fixed.update(node.outputs)

    def reaches(self, name: str, fmt: FloatFormat) -> bool:
        """Whether a tensor saturates, and may hold a finite value at a format's limit or beyond."""
        return name in self._roles.saturating and self._bound(name) >= fmt.max

    def _bound(self, name: str) -> float:
        if name not in self._largest:
            self._largest[name] = self._find_bound(name)
        return self._largest[name]

    def _find_bound(self, name: str) -> float:
        if name in self._graph.stored:
            return _largest_finite(self._graph.stored[name])
        node = self._makers[name]
        if node.op == "ConstantOfShape":
            return _largest_finite(np.asarray(node.attributes.get("value", 0)))
        if node.operator.moves and node.op != "LoopResult":
            data = self._roles.floats.intersection(node.value_inputs())
            return max([abs(node.attributes.get("value", 0)), *map(self._bound, data)])
        if name in self._fixed:
            return _largest_finite(Executor(self._graph, CPU).run(self._assignment, {}, [name])[0])
        return np.inf


def saturated(g: NodeEmitter, x: Value, fmt: FloatFormat) -> Value:
    """Convert to ``fmt``, limiting finite values to its range and keeping infinities."""
    x = g.widened(x)
    limited = g.emit("Clip", x, g.scalar(-fmt.max, x.dtype), g.scalar(fmt.max, x.dtype))
    return g.cast(g.emit("Where", g.emit("IsInf", x), x, limited), fmt.dtype)


def _largest_finite(array: np.ndarray) -> float:
    magnitudes = abs(CPU.upload(array))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
