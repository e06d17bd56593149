"""The products and lookups that use each weight, seen as a matrix that meets rows of data."""

import functools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from explorer.graph.graph import Graph, Node
from explorer.graph.operands import Place, operands_of
from explorer.graph.roles import roles_of

_KEEP_VALUES = ("Transpose", "SwapAxes", "Identity", "Cast")
_TAKE_PARTS = ("Slice", "Split", "SplitToSequence", "SequenceAt", "Concat")


class Bias(NamedTuple):
    """A stored vector, of which ``gain`` times each value reaches one output channel."""

    name: str
    gain: float
    rank: int | None = None  # It is along the output's channels only if the output has this rank.


@dataclass(frozen=True, slots=True)
class Use:
    """One node's use of a weight."""

    weight: str
    read_at: Place  # Where the stored tensor is read, which may be before a Transpose.
    node: int
    slot: int | None  # Of the activation that meets it. None for a lookup.
    axis: int  # Of that activation's summed channels, and of the output's channels.
    output_axis: int
    axes: tuple[int, ...]  # Those of the stored tensor that share a channel's scale.
    summed_first: bool  # Whether the stored tensor has its input channels before its outputs.
    groups: int = 1
    is_whole: bool = True  # False if the operand is just a part of the weight, or more than it.
    bias: Bias | None = None


@dataclass
class Uses:
    of: dict[str, list[Use]] = field(default_factory=dict)  # Only where all are understood.
    # The products that alone use a weight, by the activation that they read and its summed axis.
    readers: dict[tuple[str, int], list[Use]] = field(default_factory=dict)

    @functools.cached_property
    def products(self) -> dict[int, Use]:
        """By their nodes, the products whose second operand is a weight."""
        return {use.node: use for each in self.of.values() for use in each if use.slot == 0}

    def siblings(self, graph: Graph, use: Use) -> list[Use]:
        """Return the products that share this one's activation, as queries and keys do."""
        found = self.readers.get((graph.nodes[use.node].inputs[use.slot or 0], use.axis), [])
        return found if use in found else [use]


_USES: weakref.WeakKeyDictionary[Graph, Uses] = weakref.WeakKeyDictionary()


def uses_of(graph: Graph) -> Uses:
    if graph not in _USES:
        _USES[graph] = _find(graph)
    return _USES[graph]


def readers_of(graph: Graph) -> dict[str, list[Place | None]]:
    """Return where each tensor's values are read. None stands for an output of the model."""
    readers: dict[str, list[Place | None]] = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        for slot, name in enumerate(node.inputs):
            if slot not in node.operator.shapes:
                readers[name].append((index, slot))
    for port in graph.outputs:
        readers[port.tensor].append(None)
    return readers


def _find(graph: Graph) -> Uses:
    readers, found = readers_of(graph), dict[str, list[Use | None]]()
    for index, slots in operands_of(graph).weights.items():
        for slot in slots:
            name = graph.nodes[index].inputs[slot]
            found.setdefault(name, []).extend(_followed(graph, readers, (index, slot)) or [None])
    uses = Uses()
    for name, each in found.items():
        known = [use for use in each if use]
        if len(known) == len(each) and graph.weights[name].size:
            uses.of[name], first = known, known[0]
            if len(known) == 1 and first.slot is not None and first.is_whole:
                read = graph.nodes[first.node].inputs[first.slot], first.axis
                uses.readers.setdefault(read, []).append(first)
    return uses


def _followed(
    graph: Graph, readers: dict[str, list[Place | None]], start: Place
) -> list[Use | None]:
    """Follow a weight from where it is read to the nodes that use it. None is for any other."""
    pending: list[tuple[Place | None, bool]] = [(start, True)]
    uses: list[Use | None] = []
    seen = set(pending)
    while pending:
        place, is_whole = pending.pop()
        if place is None or (node := graph.nodes[place[0]]).within:
            uses.append(None)
        elif node.op in _KEEP_VALUES + _TAKE_PARTS:
            is_whole &= node.op in _KEEP_VALUES
            later = [(each, is_whole) for name in node.outputs for each in readers[name]]
            pending += [each for each in later if each not in seen]
            seen.update(later)
        else:
            uses.append(_use(graph, readers, start, place, is_whole))
    return uses


def _use(
    graph: Graph, readers: dict[str, list[Place | None]], start: Place, place: Place, is_whole: bool
) -> Use | None:
    (index, slot), operands = place, operands_of(graph)
    node, name = graph.nodes[index], graph.nodes[start[0]].inputs[start[1]]
    shape, axes = graph.weights[name].shape, operands.weights[start[0]][start[1]].axes
    if node.op == "Gather":
        is_table = place == start and axes == (1,) and len(shape) == 2
        return (
            Use(name, start, index, None, -1, -1, axes, False, is_whole=False) if is_table else None
        )
    data = operands.activations.get(index, {}).get(1 - slot)
    if data is None or slot > 1:
        return None
    if node.op in ("MatMul", "Gemm") and len(shape) == 2 and len(axes) == 1:
        output_axis, first, groups = -1 if slot else -2, axes == (0,), 1
    elif node.op in ("Conv", "ConvTranspose") and place == start and slot == 1:
        output_axis, first, groups = 1, node.op != "Conv", node.attributes.get("group", 1)
    else:
        return None
    has_bias = is_whole and slot == 1 and node.op != "ConvTranspose"
    channels = shape[1 if first else 0]
    bias = _bias(graph, readers, node, channels, len(shape) - 2) if has_bias else None
    return Use(
        name, start, index, 1 - slot, data.axes[0], output_axis, axes, first, groups, is_whole, bias
    )


def _bias(
    graph: Graph, readers: dict[str, list[Place | None]], node: Node, channels: int, spatial: int
) -> Bias | None:
    """Find what shifts a product's outputs: its own bias, an added one, or a BatchNorm's mean."""
    gain = 1 / (node.attributes.get("alpha", 1.0) or 1.0)
    options = [Bias(name, gain * node.attributes.get("beta", 1.0)) for name in node.inputs[2:]]
    shapes: list[tuple[int, ...]] = [(channels,)] * len(options)
    if len(later := readers[node.outputs[0]]) == 1 and later[0]:
        after, slot = graph.nodes[later[0][0]], later[0][1]
        if after.op == "Add":
            options.append(Bias(after.inputs[1 - slot], gain))
            shapes.append((channels, *[1] * spatial))
        elif after.op == "BatchNormalization" and slot == 0:
            options.append(Bias(after.inputs[3], -gain, 2 + spatial))
            shapes.append((channels,))
    for bias, shape in zip(options, shapes, strict=True):
        if bias.gain and bias.name in roles_of(graph).parameters and len(readers[bias.name]) == 1:
            array = graph.weights[bias.name]
            if array.size == channels and array.shape[-len(shape) :] == shape:
                return bias
    return None
