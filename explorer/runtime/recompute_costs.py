"""Which of a plan's activations are worth keeping for the next change.

Most are a few cheap steps away from one that is kept. Leaving those out makes a plan's share of
the cache several times smaller, and lets a run reuse their memory while it is still warm.
"""

import math
from collections.abc import Mapping

from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of

Shape = tuple[int, ...]

# Costs are counted in passes over one value.
_MULTIPLICATIONS_PER_PASS = 32
_MOST_PASSES = 8  # A tensor is kept if recomputing it costs more, for each of its values.
SMALL = 2**15  # Keeping so few values costs less than calling their operator.


class RecomputeCosts:
    """Follows one batch through a plan, in the order of its nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._roles = graph, roles_of(graph)
        self._costs: dict[str, float] = {}  # Of what is not kept, starting from what is.

    def is_cheap(self, node: Node, name: str, shape: Shape, inputs: Mapping[str, Shape]) -> bool:
        """Whether to leave an output out. ``inputs`` has the shapes of the computed ones."""
        if name in self._roles.static:
            return False
        size = max(math.prod(shape), 1)
        cost = size * self._passes(node, inputs) + sum(self._costs.get(n, 0) for n in inputs)
        if name in self._roles.layer_outputs and (size <= SMALL or cost > size * _MOST_PASSES):
            return False
        self._costs[name] = cost
        return True

    def _passes(self, node: Node, inputs: Mapping[str, Shape]) -> float:
        def shape(slot: int) -> Shape:
            name = node.inputs[slot]
            return inputs[name] if name in inputs else self._graph.stored[name].shape

        if node.op == "Conv":
            return 1 + math.prod(shape(1)[1:]) / _MULTIPLICATIONS_PER_PASS
        if node.op in ("MatMul", "Gemm"):
            summed = shape(0)[0 if node.attributes.get("transA") else -1]
            return 1 + summed / _MULTIPLICATIONS_PER_PASS
        if node.layer is None:
            return 0 if node.operator.views else 1
        # Nothing is known of the speed of the others.
        is_quick = node.op == "Where" or (node.operator.fused and not _multiplies(node))
        return 1 if is_quick else math.inf


def _multiplies(node: Node) -> bool:
    return node.operator.product or node.op == "Einsum"
