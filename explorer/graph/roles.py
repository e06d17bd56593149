"""What each tensor is for. The rules of precision treat data, indices and masks differently."""

import functools
import weakref
from typing import Any

import numpy as np

from explorer.graph.graph import Graph, Node
from explorer.precision.formats import format_of

_MASK_CONSTANT = -9984  # -1e4, as bfloat16 stores it.
MASK_FLOOR = -5e3  # A mask with a score added to it still lies below this.
_CARRY_MASKS = frozenset(
    ("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "Clip", "Where", "Cast", "ScatterND")
)
_LARGEST_SIZES = 8  # A float vector longer than this is no shape or list of Resize scales.


class Roles:
    """Sets of tensor names. None depends on the plan."""

    def __init__(self, graph: Graph) -> None:
        # A proxy, so that the table in `roles_of` does not keep the graph alive.
        self._graph: Graph = weakref.proxy(graph)

    @functools.cached_property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        """Exact for integers. For a float, only a plan says which format it has."""
        dtypes = {name: array.dtype for name, array in self._graph.stored.items()}
        dtypes |= {port.tensor: port.dtype for port in self._graph.inputs}
        for node in self._graph.nodes:
            given = [dtypes.get(name) for name in node.inputs]
            for index, name in enumerate(node.outputs):
                dtypes[name] = node.operator.output_dtype(index, given, node.attributes)
        return dtypes

    @functools.cached_property
    def floats(self) -> set[str]:
        return {name for name, dtype in self.dtypes.items() if format_of(dtype)}

    @functools.cached_property
    def learned(self) -> set[str]:
        """Floats whose values depend on a learned weight, other than through a choice."""
        learned = {
            name
            for name, array in self._graph.weights.items()
            if name in self.floats and (array.ndim > 1 or array.size > _LARGEST_SIZES)
        }
        while True:
            for node in self._graph.nodes:
                dequantizes = node.op == "DequantizeLinear" and node.inputs[0] in self.codes
                if dequantizes or learned.intersection(node.value_inputs()):
                    learned |= self.floats.intersection(node.outputs)
            fed_back = {state for state, name in self._graph.feedback.items() if name in learned}
            if fed_back <= learned:
                return learned
            learned |= fed_back

    @functools.cached_property
    def codes(self) -> set[str]:
        """Weights that another tool has quantised, packed or unpacked."""
        weights, codes = self._graph.weights, set()
        for node in self._graph.nodes:
            if node.op in ("DequantizeLinear", "UnpackCodes") and node.inputs[0] in weights:
                codes.add(node.inputs[0])
                codes.update(node.outputs if node.op == "UnpackCodes" else ())
        return codes

    @functools.cached_property
    def protected(self) -> set[str]:
        """Tensors that serve as indices, shapes or sizes, and so are never rounded."""
        protected: set[str] = set()
        while True:
            self._protect_inputs(protected)
            fed_back = {name for state, name in self._graph.feedback.items() if state in protected}
            if fed_back <= protected:
                return protected
            protected |= fed_back

    def _protect_inputs(self, protected: set[str]) -> None:
        for node in reversed(self._graph.nodes):
            operator = node.operator
            reaches_back = not operator.decides and not protected.isdisjoint(node.outputs)
            for slot, name in enumerate(node.inputs):
                needed = reaches_back if operator.reads_values(slot) else True
                if name and needed and slot not in operator.shapes and name not in self.learned:
                    protected.add(name)

    @functools.cached_property
    def parameters(self) -> set[str]:
        """Float weights that make a layer of whatever reads them. A bare number does not."""
        return {
            name
            for name, array in self._graph.weights.items()
            if name in self.floats and array.ndim and name not in self.protected
        }

    @functools.cached_property
    def static(self) -> set[str]:
        """What follows from shapes and literals alone. It is computed on the host."""
        static = self._graph.stored.keys() - self.parameters - self.codes
        for node in self._graph.nodes:
            shapes = node.operator.shapes
            if not node.operator.opens and all(
                not name or name in static or slot in shapes
                for slot, name in enumerate(node.inputs)
            ):
                static.update(node.outputs)
        return static

    @functools.cached_property
    def saturating(self) -> set[str]:
        """Stored values and what derives from them alone: they saturate and do not overflow."""
        stored = set(self._graph.stored)
        for node in self._graph.nodes:
            operator = node.operator
            # Repeating or cutting stored values to a size known only at run time adds none.
            any_size = operator.moves or node.op == "ConstantOfShape"
            if node.op != "LoopState" and all(
                not name or name in stored or (any_size and slot in operator.sizes)
                for slot, name in enumerate(node.inputs)
            ):
                stored.update(node.outputs)
        return stored

    @functools.cached_property
    def masks(self) -> set[str]:
        """Floats on the way from an attention mask's constant to a Softmax."""
        nodes = self._graph.nodes
        before_softmax: set[str] = set()
        for node in reversed(nodes):
            if node.op == "Softmax" or (_carries(node) and before_softmax & set(node.outputs)):
                before_softmax.update(self.floats.intersection(node.value_inputs()))
            elif node.op == "Attention":
                before_softmax.update(self.floats.intersection(node.inputs[3:4]))
        stored = self._graph.stored
        masks = {name for name in before_softmax & stored.keys() if _is_mask(stored[name])}
        for node in nodes:
            fills = node.op == "ConstantOfShape" and _is_mask(node.attributes.get("value", 0))
            if fills or (_carries(node) and masks.intersection(node.value_inputs())):
                masks.update(before_softmax.intersection(node.outputs))
        return masks

    @functools.cached_property
    def exits(self) -> set[str]:
        """The layers' outputs: what reaches another layer or leaves the model."""
        readers: dict[str, set[str | None]] = {port.tensor: {None} for port in self._graph.outputs}
        exits = set()
        for node in reversed(self._graph.nodes):
            onward = set().union(*(readers.get(name, ()) for name in node.outputs))
            if node.layer is not None:
                exits |= {name for name in node.outputs if readers.get(name, set()) - {node.layer}}
                onward = {node.layer}
            elif node.op == "LoopResult":
                onward = {None}
            for slot, name in enumerate(node.inputs):
                if slot not in node.operator.shapes:
                    readers.setdefault(name, set()).update(onward)
        return exits

    @functools.cached_property
    def reselected(self) -> set[str]:
        """Floats made outside the layers whose range can differ from their input's."""
        return {
            name
            for node in self._graph.nodes
            if node.layer is None and not node.operator.views and node.op != "Transpose"
            for name in node.outputs
            if name in self.floats and name not in self.protected
        }

    def makes_a_layer(self, node: Node) -> bool:
        """Whether a node computes on data, or reads a parameter."""
        operator, data = node.operator, self.floats.intersection(node.value_inputs())
        if operator.converts or operator.joins or not data or node.outputs[0] in self.static:
            return False
        if not operator.decides and self.protected.intersection(node.outputs):
            return False
        return not operator.moves or not self.parameters.isdisjoint(data)


_ROLES: weakref.WeakKeyDictionary[Graph, Roles] = weakref.WeakKeyDictionary()


def roles_of(graph: Graph) -> Roles:
    if graph not in _ROLES:
        _ROLES[graph] = Roles(graph)
    return _ROLES[graph]


def _carries(node: Node) -> bool:
    return node.operator.moves or node.op in _CARRY_MASKS


def _is_mask(values: Any) -> bool:
    """Where it does not hide, it may hold a bias of positions."""
    values = np.asarray(values, np.float64)
    hidden = values <= _MASK_CONSTANT
    return bool(hidden.any() and (hidden | (abs(values) < -MASK_FLOOR)).all())
