"""Deciding the form in which each weight is stored, so that its readers can take it as it is."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Node, Storage
from explorer.runtime.compiled_plan import CompiledPlan

Copy = tuple[str, Storage | None]

_ROWS, _VALUES = "rows", "values"  # For a lookup, and for a node that reads all of it as floats.


class WeightForms:
    def __init__(self, compiled: CompiledPlan, rank: Callable[[str], int | None]) -> None:
        self._compiled, self._rank, graph = compiled, rank, compiled.graph
        units = _needed_units(compiled)
        self.needed = [nodes[0] for nodes in units]  # The nodes to write, outside any region.
        self._forms: dict[Copy, set[Hashable]] = defaultdict(set)
        self._straight: set[Copy] = {
            (port.tensor, compiled.formats.get(port.tensor)) for port in graph.outputs
        }
        self._turned: set[Copy] = set()
        lookups: dict[int, Copy] = {}
        for index in (index for nodes in units for index in nodes):
            node, kernel = graph.nodes[index], compiled.kernels.get(index)
            if kernel and (use := kernel.use):
                self._forms[self._copy(*use.read_at)].add((kernel.op, use.summed_first))
            for slot, name in enumerate(node.inputs):
                is_read = slot not in node.operator.shapes and not (kernel and slot == 1)
                if is_read and name in graph.weights:
                    copy = self._copy(index, slot)
                    if is_lookup := slot == 0 and self._is_lookup(node, copy):
                        lookups[index] = copy
                    self._forms[copy].add(_ROWS if is_lookup else _VALUES)
                    self._note_direction(node, slot, copy)
        # Only integers can be made from a table's bytes for another reader.
        self.lookups = {i for i, copy in lookups.items() if self.has_one(copy) or _is_integer(copy)}
        for copy in (copy for index, copy in lookups.items() if index not in self.lookups):
            self._forms[copy].discard(_ROWS)

    def has_one(self, copy: Copy) -> bool:
        """Whether all readers want a weight in the same form."""
        return len(self._forms[copy]) == 1

    def is_transposed(self, index: int, slot: int) -> bool:
        """Whether a weight is stored transposed, since every reader would transpose it.

        Runtimes and quantisers see a product's weight only if nothing comes between the two.
        """
        copy = self._copy(index, slot)
        return copy in self._turned and copy not in self._straight

    def _copy(self, index: int, slot: int) -> Copy:
        node, step = self._compiled.graph.nodes[index], self._compiled.steps[index]
        return node.inputs[slot], step.storage(slot)

    def _note_direction(self, node: Node, slot: int, copy: Copy) -> None:
        is_matrix = self._compiled.graph.weights[copy[0]].ndim == 2 and copy[1] is not None
        if is_matrix and (node.op, slot) == ("Gemm", 1) and node.attributes.get("transB"):
            # A Gemm of two matrices transposes floats by itself.
            if isinstance(copy[1], QuantLayout) or self._rank(node.inputs[0]) != 2:
                self._turned.add(copy)
        elif is_matrix and node.op == "Transpose" and node.attributes.get("perm", [1])[0] == 1:
            self._turned.add(copy)
        else:
            self._straight.add(copy)

    def _is_lookup(self, node: Node, copy: Copy) -> bool:
        """Whether a node takes whole rows of a narrow table, each with its own scales."""
        (name, layout), is_gather = copy, node.op == "Gather"
        if not (is_gather and isinstance(layout, QuantLayout)) or node.attributes.get("axis", 0):
            return False
        shape, element = self._compiled.graph.weights[name].shape, layout.format.element
        return (
            len(shape) == 2
            and layout.axes in ((), (1,))
            and not layout.balance
            and self._rank(node.inputs[1]) is not None
            and (element.is_integer or shape[1] * element.bits % 8 == 0)
        )


def _is_integer(copy: Copy) -> bool:
    return isinstance(copy[1], QuantLayout) and copy[1].format.element.is_integer


def _needed_units(compiled: CompiledPlan) -> list[range]:
    """Leave out the nodes that only bring a weight to a kernel, which reads the stored one."""
    graph, units = compiled.graph, []
    wanted = {port.tensor for port in graph.outputs}
    for unit in reversed(graph.units):
        if not wanted.isdisjoint(unit.outputs):
            units.append(unit.nodes)
            kernel, inputs = compiled.kernels.get(unit.nodes[0]), graph.nodes[unit.nodes[0]].inputs
            wanted.update((inputs[0], *inputs[2:]) if kernel and kernel.use else unit.inputs)
    return units[::-1]
