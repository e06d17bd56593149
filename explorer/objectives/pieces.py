"""Telling apart the pieces that a final Concat joins into one output, such as boxes and scores."""

from collections.abc import Container, Iterable, Mapping

import numpy as np

from explorer.devices import CPU
from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of
from explorer.ops.calling import compute

# With one operand that varies, these leave each value in its place.
_ELEMENTWISE = frozenset(("Add", "Sub", "Mul", "Div", "Clip", "Cast", "Relu", "Sigmoid"))
_FILL = frozenset(("OneHot", "Pad", "Trilu"))  # They move values, but also make some.


def pieces_of(graph: Graph, outputs: Iterable[str]) -> dict[str, "Pieces"]:
    """Return the pieces of each of these tensors."""
    varying, sources = roles_of(graph).varying, dict[str, list[str]]()
    for node in graph.nodes:
        passed = _passed_on(node, varying)
        if passed and (node.op == "Concat" or passed[0] in sources):
            sources |= dict.fromkeys(node.outputs, passed)
    return {output: Pieces(graph, output, sources) for output in outputs}


class Pieces:
    """The tensors from which an output is put together, and the nodes that do it."""

    def __init__(self, graph: Graph, output: str, sources: Mapping[str, list[str]]) -> None:
        """``sources`` has the inputs that give each joined tensor its values."""
        steps: dict[int, tuple[Node, set[str]]] = {}
        pending, reached = [output], {output}
        while pending:
            if (name := pending.pop()) in sources:
                index = graph.producers[name]
                steps[index] = graph.nodes[index], set(sources[name])
                pending += steps[index][1] - reached
                reached.update(sources[name])
        self._output, self._steps = output, [steps[index] for index in sorted(steps)]
        self.tensors = sorted(reached - sources.keys())  # The output itself, if nothing is joined.
        if len(self.tensors) == 1:
            self.tensors, self._steps = [output], []
        self.needs = {
            name
            for node, passed in self._steps
            for name in node.inputs
            if name and not (name in passed and name in sources)
        }

    def numbers(self, values: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return for each value of the output the position of its piece in ``tensors``.

        ``values`` has the reference's tensors that are named in ``needs``.
        """
        if not self._steps:
            return None
        dtype = np.uint8 if len(self.tensors) <= 256 else np.int32
        found = {n: np.full(values[n].shape, i, dtype) for i, n in enumerate(self.tensors)}
        for node, joined in self._steps:
            given = [found[n] if n in joined else values.get(n) for n in node.inputs]
            if node.operator.moves:
                count = len(node.outputs)
                outputs = compute(node.operator, given, node.attributes, count, CPU, verify=False)
            else:
                shape = np.broadcast_shapes(*(x.shape for x in given if x is not None))
                outputs = [np.broadcast_to(found[next(iter(joined))], shape)]
            found.update(zip(node.outputs, outputs, strict=True))
        return found[self._output]


def _passed_on(node: Node, varying: Container[str]) -> list[str]:
    """Return the inputs whose values a node passes on, or none if it makes new ones."""
    inputs, operator = node.value_inputs(), node.operator
    if node.within or "Sequence" in node.op or operator.joins or node.op in _FILL:
        return []
    if node.op == "Concat" or (operator.moves and len(inputs) == 1):
        return inputs
    computed = [name for name in inputs if name in varying]
    return computed if node.op in _ELEMENTWISE and len(computed) == 1 else []
