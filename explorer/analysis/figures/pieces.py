"""Telling apart the pieces that a final Concat joins into one output, such as boxes and scores."""

from collections.abc import Mapping

import numpy as np

from explorer.devices import CPU
from explorer.graph.calling import compute
from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of

# With one operand that varies, these leave each value in its place.
_ELEMENTWISE = frozenset(("Add", "Sub", "Mul", "Div", "Clip", "Cast", "Relu", "Sigmoid"))
_FILL = frozenset(("OneHot", "Pad", "Trilu"))  # They move values, but also make some.


class Pieces:
    """The tensors from which an output is put together, and the nodes that do it."""

    def __init__(self, graph: Graph, output: str) -> None:
        self._output, self._varying = output, roles_of(graph).varying
        steps: dict[int, Node] = {}
        pending, reached = [output], {output}
        while pending:
            index = graph.producers.get(pending.pop())
            if index is not None and (joined := self._joined(graph.nodes[index])):
                steps[index] = graph.nodes[index]
                pending += [name for name in joined if name not in reached]
                reached.update(joined)
        self._steps = [steps[index] for index in sorted(steps)]
        made = {name for node in self._steps for name in node.outputs}
        self.tensors = sorted(reached - made)  # The output itself, if nothing is joined.
        if len(self.tensors) == 1:
            self.tensors, self._steps = [output], []
        self.needs = {name for node in self._steps for name in node.inputs if name} - made

    def numbers(self, values: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return for each value of the output the position of its piece in ``tensors``.

        ``values`` has the reference's tensors that are named in ``needs``.
        """
        if not self._steps:
            return None
        dtype = np.uint8 if len(self.tensors) <= 256 else np.int32
        found = {n: np.full(values[n].shape, i, dtype) for i, n in enumerate(self.tensors)}
        for node in self._steps:
            joined = dict.fromkeys(self._joined(node))
            given = [found[n] if n in joined else values.get(n) for n in node.inputs]
            if node.operator.moves:
                count = len(node.outputs)
                outputs = compute(node.operator, given, node.attributes, count, CPU, verify=False)
            else:
                shape = np.broadcast_shapes(*(x.shape for x in given if x is not None))
                outputs = [np.broadcast_to(found[next(iter(joined))], shape)]
            found.update(zip(node.outputs, outputs, strict=True))
        return found[self._output]

    def _joined(self, node: Node) -> list[str]:
        """Return the inputs whose values a node passes on, or none if it is the end of a piece."""
        inputs, operator = node.value_inputs(), node.operator
        if node.within or "Sequence" in node.op or operator.joins or node.op in _FILL:
            return []
        if node.op == "Concat" or (operator.moves and len(inputs) == 1):
            return inputs
        varying = [name for name in inputs if name in self._varying]
        return varying if node.op in _ELEMENTWISE and len(varying) == 1 else []
