"""The runs of nodes that a runtime computes as one: a Conv or an Add, a BatchNorm and a ReLU."""

import math
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.graph.graph import Graph, Node
from explorer.graph.operands import Place, operands_of
from explorer.graph.roles import roles_of
from explorer.graph.weight_uses import readers_of

_UNBOUNDED = -math.inf, math.inf


@dataclass(frozen=True)
class Chain:
    nodes: tuple[int, ...]  # From the Conv or the Add. Only the next one reads each.
    shift: Place | None  # Of a Conv's bias, if an Add among them reads that.
    norm: int | None  # The BatchNorm among them.
    bounds: tuple[float, float]  # Of its ReLU or Clip.
    pool: int | None  # A MaxPool that alone reads the result, and commutes with rounding it.
    convolutions: tuple[Place, ...]  # Those that read the result, after any pool.
    has_other_readers: bool
    is_output: bool  # Of the model.

    @property
    def takes_factors(self) -> bool:
        """Whether its readers' channels can be rescaled, if it starts with a Conv."""
        return not self.has_other_readers and self.bounds in (_UNBOUNDED, (0, math.inf))


class Affine(NamedTuple):
    """What a BatchNorm does to each channel, in float64."""

    gain: np.ndarray
    shift: np.ndarray


_CHAINS: weakref.WeakKeyDictionary[Graph, dict[int, Chain]] = weakref.WeakKeyDictionary()


def chains_of(graph: Graph) -> dict[int, Chain]:
    """Return the chain that starts at each Conv and Add, by its position."""
    if graph not in _CHAINS:
        readers, floats = readers_of(graph), roles_of(graph).floats
        chains = {
            index: _chain(graph, readers, index)
            for index, node in enumerate(graph.nodes)
            if node.op in ("Conv", "Add") and node.layer and not node.within
            if node.outputs[0] in floats
        }
        shifts = {chain.shift[0] for chain in chains.values() if chain.shift}
        _CHAINS[graph] = {index: chain for index, chain in chains.items() if index not in shifts}
    return _CHAINS[graph]


def bias_of(graph: Graph, node: Node) -> str:
    """Name a product's bias. PyTorch's exporter gives a Conv without one a bias of zeros."""
    name = source = (*node.inputs, "")[2]
    while source in graph.producers:
        maker = graph.nodes[graph.producers[source]]
        if maker.op not in ("Expand", "Cast"):
            return name
        source = maker.inputs[0]
    return "" if source in graph.constants and not graph.constants[source].any() else name


def affine_of(norm: Node, parameters: list[np.ndarray]) -> Affine:
    scale, bias, mean, variance = (x.astype(np.float64) for x in parameters)
    spread = np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    gain = (1 if norm.attributes.get("unit_scale") else scale) / spread
    return Affine(gain, bias - gain * mean)


def _chain(graph: Graph, readers: dict[str, list[Place | None]], start: int) -> Chain:
    nodes = [start]

    def after(*ops: str) -> int | None:
        """Return the only reader of the last node, if it is such an operator on stored values."""
        places = readers[graph.nodes[nodes[-1]].outputs[0]]
        if len(places) != 1 or not places[0] or places[0][1]:
            return None
        node = graph.nodes[places[0][0]]
        is_plain = len(node.outputs) == 1 and not node.within and node.op in ops
        is_fixed = all(name in graph.stored for name in node.inputs[1:] if name)
        return places[0][0] if is_plain and is_fixed else None

    if shift := _added_bias(graph, readers, graph.nodes[start]):
        nodes.append(shift[0])
    norm = after("BatchNormalization") if graph.nodes[start].op == "Conv" else None
    if norm is not None and _is_foldable(graph, graph.nodes[norm]):
        nodes.append(norm)
    bounds = _UNBOUNDED
    if (limiter := after("Relu", "Clip")) is not None:
        nodes.append(limiter)
        bounds = _bounds(graph, graph.nodes[limiter])
    pool, activations = after("MaxPool"), operands_of(graph).activations
    places = readers[graph.nodes[nodes[-1] if pool is None else pool].outputs[0]]
    convolutions = tuple(
        place
        for place in filter(None, places)
        if (node := graph.nodes[place[0]]).op == "Conv" and not node.within
        if place[1] == 0 and 0 in activations.get(place[0], ())
    )
    return Chain(
        tuple(nodes),
        shift,
        norm if norm in nodes else None,
        bounds,
        pool,
        convolutions,
        len(convolutions) < len(places),
        None in places,
    )


def _added_bias(graph: Graph, readers: dict[str, list[Place | None]], conv: Node) -> Place | None:
    """Return where an Add, as a Conv's only reader, takes one stored value for each filter."""
    places, filters = readers[conv.outputs[0]], graph.stored.get(conv.inputs[1])
    if conv.op != "Conv" or filters is None or len(places) != 1 or not places[0]:
        return None
    add, slot = graph.nodes[places[0][0]], 1 - places[0][1]
    if add.op != "Add" or add.within or (bias := graph.stored.get(add.inputs[slot])) is None:
        return None
    shape = len(filters), *[1] * (filters.ndim - 2)
    return (places[0][0], slot) if bias.shape in (shape, (1, *shape)) else None


def _is_foldable(graph: Graph, norm: Node) -> bool:
    parameters = [graph.stored[name] for name in norm.inputs[1:]]
    if norm.attributes.get("training_mode") or any(x.ndim != 1 for x in parameters):
        return False
    with np.errstate(all="ignore"):
        return bool(np.isfinite(affine_of(norm, parameters)).all())


def _bounds(graph: Graph, node: Node) -> tuple[float, float]:
    if node.op == "Relu":
        return 0, math.inf
    low, high = (
        float(graph.stored[name].item()) if name else node.attributes.get(key, default)
        for key, name, default in zip(
            ("min", "max"), (*node.inputs[1:], "", ""), _UNBOUNDED, strict=False
        )
    )
    return low, high
