"""Telling apart the pieces that are joined into one output, such as boxes and scores."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU, Array, device_of
from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of
from explorer.ops.calling import compute

# These leave each value in its place.
_ELEMENTWISE = frozenset("Add Sub Mul Div Clip Cast Max Min Relu Sigmoid Where".split())
_SCATTERS = ("ScatterND", "ScatterElements")
_VERY_LOW, _GAP = -1e3, 10  # Values below the first, so many times the rest, look like bans.


class Pieces(NamedTuple):
    numbers: np.ndarray  # For each value of an output, a position in `names`.
    names: tuple[str, ...]  # The tensors that they come from.


class Joins:
    """The nodes that put some outputs together, from a Concat or an assignment to a slice on."""

    def __init__(self, graph: Graph, outputs: Iterable[str]) -> None:
        sources: dict[str, list[str]] = {}  # The inputs that give each joined tensor its values.
        for node in graph.nodes:
            if passed := _passed_on(graph, node, sources):
                sources |= dict.fromkeys(node.outputs, passed)
        self._outputs = [name for name in outputs if name in sources]
        reached, self._steps = set(self._outputs), list[tuple[Node, set[str]]]()
        for node in reversed(graph.nodes):
            if node.outputs[0] in sources and not reached.isdisjoint(node.outputs):
                self._steps.append((node, set(sources[node.outputs[0]])))
                reached.update(sources[node.outputs[0]])
        self._steps.reverse()
        self._names = sorted(reached - sources.keys())
        self.needs = {
            name
            for node, passed in self._steps
            for name in node.inputs
            if name and not (name in passed and name in sources)
        }

    def pieces(self, values: Mapping[str, np.ndarray]) -> dict[str, Pieces]:
        """Return those of each output that has several. ``values`` has the tensors in ``needs``."""
        found = {n: np.full(values[n].shape, i, np.int32) for i, n in enumerate(self._names)}
        for node, passed in self._steps:
            given = [found[n] if n in passed else values.get(n) for n in node.inputs]
            if node.op in _ELEMENTWISE:
                shape = np.broadcast_shapes(*(x.shape for x in given if x is not None))
                outputs = [np.broadcast_to(found[next(iter(passed))], shape)]
            else:
                attributes = node.attributes
                if node.op == "Pad":  # What is added goes with the first piece.
                    given[2:3], attributes = [None][: len(given) - 2], {**attributes}
                    attributes.pop("value", None)
                count = len(node.outputs)
                outputs = compute(node.operator, given, attributes, count, CPU, verify=False)
            found.update(zip(node.outputs, outputs, strict=True))
        pieces = {name: _renumbered(found[name], self._names) for name in self._outputs}
        return {name: each for name, each in pieces.items() if len(each.names) > 1}


def apart_from_lowest(
    pieces: Pieces | None, tensor: str, reference: Array, floor: float | None
) -> Pieces | None:
    """Give values that lie far below all others a piece of their own.

    They may be banned in a way that the graph does not show, and would then hide the rest.
    """
    if reference.dtype.kind != "f" or not reference.size or reference.min() > _VERY_LOW:
        return pieces
    counted = np.isfinite(reference) & (reference > (-np.inf if floor is None else floor))
    low = counted & (reference <= _VERY_LOW)
    rest = abs(reference[counted & ~low])
    if not (low.any() and rest.size and float(reference[low].max()) < -_GAP * float(rest.max())):
        return pieces
    (numbers, names), low = pieces or (0, (tensor,)), device_of(low).download(low)
    return _renumbered(np.where(low, np.int32(len(names)), numbers), [*names, f"{tensor} lowest"])


def _renumbered(numbers: np.ndarray, names: list[str]) -> Pieces:
    """Keep only the names that occur."""
    used, places = np.unique(numbers, return_inverse=True)
    small = places.reshape(numbers.shape).astype(np.uint8 if len(used) < 256 else np.int32)
    return Pieces(small, tuple(names[number] for number in used))


def _passed_on(graph: Graph, node: Node, joined: Mapping[str, object]) -> list[str]:
    """Return the inputs whose values a node joins, or passes on from a join."""
    inputs, operator = node.value_inputs(), node.operator
    if node.within or operator.joins or "Sequence" in node.op or node.op in ("OneHot", "Trilu"):
        return []
    if node.op == "Concat":
        return inputs
    if node.op in _SCATTERS:
        is_slice = node.inputs[1] in roles_of(graph).static
        replaces = node.attributes.get("reduction", "none") == "none"
        return inputs if is_slice and replaces else []
    if node.op in _ELEMENTWISE:
        floats = roles_of(graph).floats
        return [name for name in inputs if name in joined and name in floats][:1]
    moves_one = operator.moves and (len(inputs) == 1 or node.op == "Pad")
    return inputs[:1] if moves_one and inputs[0] in joined else []
