"""The weights and the activations that enter matrix products, convolutions and embeddings."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from explorer.graph.graph import Graph, Node
from explorer.graph.origins import Axes, Origin, moved, picks_one_row
from explorer.graph.origins import Place as Place
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision, narrow_fields

PROBABILITIES = -2  # Stands for the slot of the operand that arises inside a fused Attention.

_RECURRENT = ("RNN", "GRU", "LSTM")
_LOOKUPS = ("Gather", "GatherElements", "GatherND")


@dataclass(frozen=True, slots=True)
class Weight:
    axes: Axes  # Those of the stored tensor that the product sums over.
    products: tuple[str, ...]  # The layers that multiply by it, which need not be the reader's.


@dataclass(frozen=True, slots=True)
class Activation:
    axes: Axes
    ordinal: int  # Among those of its layer.


@dataclass
class Operands:
    """The operands of a graph's products, by the position of a node and then of its input."""

    # Where the stored tensor is read, which may be before a Transpose or a Slice.
    weights: dict[int, dict[int, Weight]] = field(default_factory=dict)
    activations: dict[int, dict[int, Activation]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # Of each layer's activations.
    weighted: set[str] = field(default_factory=set)  # The layers on which `weights` has an effect.
    computed: set[str] = field(default_factory=set)  # Those with weights that are not stored so.
    # Grouped ConvTransposes, in whose kernel one column serves an output channel of every group.
    grouped: set[str] = field(default_factory=set)

    def disputed(self, graph: Graph, plan: Plan) -> list[str]:
        """Return the layers that pass one weight to products which want it in several formats."""
        found = (
            layer
            for index, slots in self.weights.items()
            if (layer := graph.nodes[index].layer) and not plan[layer].weights
            for weight in slots.values()
            if len({plan[path].weights for path in weight.products}) > 1
        )
        return list(dict.fromkeys(found))

    def effective(self, path: str, precision: Precision) -> Precision:
        """Leave out the narrow formats that a layer has no use for."""
        if not narrow_fields(precision):
            return precision
        weights = precision.weights if path in self.weighted else None
        return Precision(
            precision.dtype, weights, precision.inputs if path in self.counts else None
        )


_OPERANDS: weakref.WeakKeyDictionary[Graph, Operands] = weakref.WeakKeyDictionary()


def operands_of(graph: Graph) -> Operands:
    if graph not in _OPERANDS:
        _OPERANDS[graph] = _find(graph)
    return _OPERANDS[graph]


def _find(graph: Graph) -> Operands:
    roles, found = roles_of(graph), Operands()
    origins = {name: [Origin.of(graph.weights[name].shape)] for name in roles.parameters}
    lookups: list[tuple[Node, list[Origin]]] = []
    mixed: set[str] = set()  # Weights that have been joined to data, or that the data picks.
    for index, node in enumerate(graph.nodes):
        read = {
            slot: [replace(o, place=o.place or (index, slot)) for o in origins[name]]
            for slot, name in enumerate(node.inputs)
            if name in origins and node.operator.reads_values(slot)
        }
        if read and len(read) == len(node.value_inputs()):
            after = [moved(graph, node, origin) for each in read.values() for origin in each]
            if all(after):
                origins.update(
                    {key: list(dict.fromkeys(filter(None, after))) for key in node.outputs}
                )
        passes_on = node.operator.moves or node.op == "Where"
        has_weights = (read and node.op not in _LOOKUPS) or mixed.intersection(node.value_inputs())
        if passes_on and has_weights:
            mixed.update(name for name in node.outputs if name not in origins)
        if node.op in _LOOKUPS and not picks_one_row(graph, node):
            lookups.append((node, read.get(0, [])))
        if node.layer is None:
            continue
        for slot, axes in _summed_axes(node):
            name = node.inputs[max(slot, 0)] if slot < len(node.inputs) else ""
            if name not in roles.floats:
                continue
            if slot in read:
                # Learned queries, repeated for the batch, are the data that meets the weight.
                if slot == 0 and 1 in read and all(origin.is_repeated for origin in read[0]):
                    continue
                added = [_add_weight(found, graph, node, origin, axes) for origin in read[slot]]
                if not any(added) and name in roles.learned:
                    found.computed.add(node.layer)
            elif slot == PROBABILITIES or name not in roles.saturating:
                ordinal = found.counts.get(node.layer, 0)
                # A kernel that is computed from the data has blocks along its input channels.
                axes = axes or (0 if node.op == "ConvTranspose" else 1,)
                found.activations.setdefault(index, {})[slot] = Activation(axes, ordinal)
                found.counts[node.layer] = ordinal + 1
                # Beside a stored weight, a class token among the data is just more data.
                if name in mixed and read.keys().isdisjoint(dict(_summed_axes(node))):
                    found.computed.add(node.layer)
            elif name in roles.learned:
                found.computed.add(node.layer)
    # Last, since a matrix that is picked from a stack is its product's weight, and no table.
    _add_tables(found, graph, lookups)
    return found


def _add_tables(found: Operands, graph: Graph, lookups: list[tuple[Node, list[Origin]]]) -> None:
    roles = roles_of(graph)
    makers = {name: node for node in graph.nodes for name in node.outputs}
    for node, origins in lookups:
        table, is_fixed = node.inputs[0], node.inputs[1] in graph.stored
        is_stored = table in roles.learned and table in roles.saturating
        if table in roles.masks or not (origins or is_stored) or (is_fixed and not node.layer):
            continue
        # A lookup is no layer if another has read its table first. It then belongs to that one.
        owner = node
        while owner.layer is None and owner.inputs and owner.inputs[0] in makers:
            owner = makers[owner.inputs[0]]
        if owner.layer is None:
            continue
        added = [
            (_is_added(found, origin) and moved(graph, node, origin))
            or _add_weight(found, graph, replace(node, layer=owner.layer), origin, None)
            for origin in origins
        ]
        if not is_fixed and not (added and all(added)):
            found.computed.add(owner.layer)


def _is_added(found: Operands, origin: Origin) -> bool:
    assert origin.place
    index, slot = origin.place
    return slot in found.weights.get(index, ())


def _add_weight(
    found: Operands, graph: Graph, node: Node, origin: Origin, axes: Axes | None
) -> bool:
    """Return False if there is no telling which of the stored tensor's axes are summed over."""
    assert origin.place
    assert node.layer is not None
    if axes is None:
        # All but the axis of the output channels, or of an embedding's rows.
        rank = len(origin.axes or ())
        kept = 1 if node.op == "ConvTranspose" else node.attributes.get("axis", 0)
        axes = tuple(axis for axis in range(rank) if axis != kept % rank)
        if node.op == "ConvTranspose" and (groups := node.attributes.get("group", 1)) > 1:
            if origin.shape and origin.shape[0] == groups:
                axes = axes[1:]  # Depthwise: no input channels are summed over.
            else:
                found.grouped.add(node.layer)
    stored = origin.stored_axes(axes)
    if stored is None and node.op in _RECURRENT and origin.innermost is not None:
        # MXNet strings the matrices together, and the operator cuts them apart in whole rows.
        stored = (origin.innermost,)
    if stored:
        index, slot = origin.place
        slots = found.weights.setdefault(index, {})
        earlier = slots.get(slot, Weight(stored, ()))
        slots[slot] = Weight(earlier.axes, tuple(dict.fromkeys((*earlier.products, node.layer))))
        found.weighted.update({node.layer, graph.nodes[index].layer or node.layer})
    return stored is not None


def _summed_axes(node: Node) -> Iterator[tuple[int, Axes | None]]:
    """Yield each operand's slot and the axes summed over, or None if they depend on its rank."""
    given = node.attributes
    match node.op:
        case "MatMul":
            yield from ((0, (-1,)), (1, (-2,)))
        case "Gemm":
            yield 0, (-2 if given.get("transA") else -1,)
            yield 1, (-1 if given.get("transB") else -2,)
        case "Conv" | "ConvTranspose" | "DeformConv" | "CausalConvWithState":
            yield from ((0, (1,)), (1, None))
        case "RNN" | "GRU" | "LSTM":
            yield from ((slot, (-1,)) for slot in range(3))
        case "Attention":
            yield from ((slot, (-1,)) for slot in (0, 1, 4, PROBABILITIES))
            yield from ((slot, (-2,)) for slot in (2, 5))
        case "Einsum" if len(node.inputs) > 1:
            yield from _contracted(given["equation"])


def _contracted(equation: str) -> Iterator[tuple[int, Axes]]:
    left, arrow, result = equation.replace(" ", "").partition("->")
    summed = {c for c in left if c.isalpha() and left.count(c) > 1 and not (arrow and c in result)}
    for slot, term in enumerate(left.split(",")):
        before, _, after = term.rpartition("...")
        axes = [axis for axis, letter in enumerate(before) if letter in summed]
        axes += [axis - len(after) for axis, letter in enumerate(after) if letter in summed]
        if axes:
            yield slot, tuple(axes)
