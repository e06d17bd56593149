"""What each tensor is for. The rules of precision treat data, indices and masks differently."""

import functools
import weakref
from typing import Any

import numpy as np

from explorer.formats.floats import format_of
from explorer.graph.graph import Graph, Node

_MASK_CONSTANT = -9984  # -1e4, as bfloat16 stores it.
MASK_FLOOR = -5e3  # A mask with a score added to it still lies below this.
_CARRY_MASKS = frozenset(
    ("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "Clip", "Where", "Cast", "ScatterND")
)
_RANKINGS = frozenset(("TopK", "NonMaxSuppression", "BoxNms", "MultiBoxDetection", "Unique"))
_SELECTS = frozenset(("Where", "ScatterND", "ScatterElements", "Pad"))
# The slot at which each of these takes a quantised weight.
_READ_CODES = {"DequantizeLinear": 0, "UnpackCodes": 0, "MatMulInteger": 1, "ConvInteger": 1}
_LARGEST_SIZES = 8  # A float vector longer than this is no shape or list of Resize scales.


class Roles:
    """A graph's tensors by what they are for, as sets of names. None depends on the plan."""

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
    def varying(self) -> set[str]:
        """What depends on the inputs' values, and not just on their shapes."""
        varying = {port.tensor for port in self._graph.inputs}
        for node in self._graph.nodes:
            if varying.intersection(node.value_inputs()) or (
                node.operator.indices and varying.intersection(node.inputs) and node.layer
            ):
                varying.update(node.outputs)
        return varying

    @functools.cached_property
    def before_products(self) -> set[str]:
        """Tensors whose values reach a matrix product or a convolution."""
        found: set[str] = set()
        for node in reversed(self._graph.nodes):
            if node.operator.product or not found.isdisjoint(node.outputs):
                found.update(node.value_inputs())
        return found

    @functools.cached_property
    def ranked(self) -> dict[str, bool]:
        """Tensors whose order can follow a ranking, each with whether no product lies between."""
        ranked: dict[str, bool] = {}
        for node in self._graph.nodes:
            arriving = [ranked[name] for name in node.inputs if name in ranked]
            if arriving or node.op in _RANKINGS:
                is_direct = node.op in _RANKINGS or (any(arriving) and not node.operator.product)
                ranked |= dict.fromkeys(node.outputs, is_direct)
        return ranked

    @functools.cached_property
    def codes(self) -> set[str]:
        """Weights that another tool has quantised, packed or unpacked."""
        graph, wanted = self._graph, set[str]()
        for node in reversed(graph.nodes):
            if node.op in _READ_CODES:
                wanted.add(node.inputs[_READ_CODES[node.op]])
            elif not (wanted.isdisjoint(node.outputs) or self.floats.intersection(node.inputs)):
                wanted.update(integers_passed(node, graph))
        codes = wanted & graph.weights.keys()
        for node in graph.nodes:
            if codes.intersection(integers_passed(node, graph)):
                codes.update(wanted.intersection(node.outputs))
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
            if not (node.operator.opens or node.operator.draws) and all(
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
            if (
                node.op != "LoopState"
                and not operator.draws
                and all(
                    not name or name in stored or (any_size and slot in operator.sizes)
                    for slot, name in enumerate(node.inputs)
                )
            ):
                stored.update(node.outputs)
        return stored

    @functools.cached_property
    def masks(self) -> set[str]:
        """Floats in which a constant hides scores, on their way to a Softmax or to an output."""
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
        return masks | self.bans

    @functools.cached_property
    def bans(self) -> set[str]:
        """Floats on the way from a constant that bans some scores to an output.

        A constant that is added to all values, or that scales them, bans none.
        """
        graph, stored = self._graph, self._graph.stored
        before_output = self.floats.intersection(port.tensor for port in graph.outputs)
        for node in reversed(graph.nodes):
            if not before_output.isdisjoint(node.outputs):
                before_output.update(self.floats.intersection(_passed_on(node)))
        # Huge constants and what is made of them, each with whether it hits only some places.
        penalties = {
            name: stored[name].min() != stored[name].max()
            for name in before_output & stored.keys()
            if _is_mask(stored[name]) or _is_mask(-stored[name].astype(np.float64))
        }
        bans: set[str] = set()
        for node in graph.nodes:
            passed = _passed_on(node)
            if node.op == "ConstantOfShape" and _is_mask(node.attributes.get("value", 0)):
                penalties[node.outputs[0]] = False
            elif bans.intersection(passed) or self._applies_ban(node, penalties):
                bans.update(before_output.intersection(node.outputs))
            elif given := [penalties[name] for name in passed if name in penalties]:
                others = [name for name in node.value_inputs() if name not in penalties]
                if not any(map(self._is_data, others)) and node.op not in ("Add", "Sub", "Sum"):
                    is_uneven = any(n not in stored or stored[n].size > 1 for n in others)
                    penalties |= dict.fromkeys(node.outputs, any(given) or is_uneven)
        for node in reversed(graph.nodes):
            if not bans.isdisjoint(node.outputs):
                bans.update(name for name in _passed_on(node) if name in penalties)
        return bans

    def _applies_ban(self, node: Node, penalties: dict[str, bool]) -> bool:
        """Whether a node lowers some of the scores that it reads by a penalty."""
        stored, read = self._graph.stored, node.value_inputs()
        scores = [name for name in read if name in self.varying and name not in penalties]
        if self.floats.isdisjoint(scores) or node.op in ("Mul", "Div", "Max", "Clip"):
            return False
        for name in penalties.keys() & _passed_on(node):
            is_taken_away = node.op == "Sub" and name == read[1]
            # The sign of a computed one is not known, so it needs real scores beside it.
            lowers = _is_mask(stored[name]) != is_taken_away if name in stored else None
            if name in self.varying and not any(map(self._is_data, scores)):
                lowers = False
            if lowers is not False and (penalties[name] or node.op in _SELECTS):
                return True
        return False

    def _is_data(self, name: str) -> bool:
        """Whether a tensor enters or leaves the weights, as a mask does not."""
        is_float = name in self.varying and name in self.floats
        return is_float and (name in self.learned or name in self.before_products)

    @functools.cached_property
    def layer_outputs(self) -> set[str]:
        """The layers' outputs: what reaches another layer or leaves the model."""
        readers: dict[str, set[str | None]] = {port.tensor: {None} for port in self._graph.outputs}
        layer_outputs = set()
        for node in reversed(self._graph.nodes):
            onward = set().union(*(readers.get(name, ()) for name in node.outputs))
            if node.layer is not None:
                layer_outputs |= {
                    name for name in node.outputs if readers.get(name, set()) - {node.layer}
                }
                onward = {node.layer}
            elif node.op == "LoopResult":
                onward = {None}
            for slot, name in enumerate(node.inputs):
                if slot not in node.operator.shapes:
                    readers.setdefault(name, set()).update(onward)
        return layer_outputs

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


def integers_passed(node: Node, graph: Graph) -> list[str]:
    """Return the inputs that give a node its values. Bytes may be unpacked through a table."""
    is_lookup = node.op == "Gather" and node.inputs[0] in graph.constants
    return [node.inputs[1]] if is_lookup else node.value_inputs()


def _carries(node: Node) -> bool:
    return node.operator.moves or node.op in _CARRY_MASKS


def _passed_on(node: Node) -> list[str]:
    """Return the inputs whose huge values stay huge in a node's output."""
    if node.op in ("Gemm", "Conv"):
        return list(node.inputs[2:])
    if node.op in ("Div", "Clip"):
        return list(node.inputs[:1])
    passes = _carries(node) or node.op in ("LogSoftmax", "ScatterElements")
    return node.value_inputs() if passes else []


def _is_mask(values: Any) -> bool:
    """Whether some values hide scores, and the others are small, as a bias of positions is."""
    values = np.asarray(values, np.float64)
    hidden = values <= _MASK_CONSTANT
    return bool(hidden.any() and (hidden | (abs(values) < -MASK_FLOOR)).all())
