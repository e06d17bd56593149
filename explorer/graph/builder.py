"""Collecting a model's operators into a Graph. Every importer, and tracing, goes through here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from explorer.errors import ModelError, UnsupportedError, listing
from explorer.formats.floats import FLOAT32, FLOAT64, FloatFormat, format_of, widest
from explorer.graph.casts import absorb_casts
from explorer.graph.graph import Graph, MxnetCall, Node, Port, Shape
from explorer.graph.naming import Place, name_layers
from explorer.graph.roles import roles_of
from explorer.ops import OPSET, Operator, find_operator
from explorer.plan.plan import Plan


class Emitter(Protocol):
    """Something to give operators to: a GraphBuilder records them, and a Block runs them."""

    def emit(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """Return the first output."""

    def emit_all(self, op: str, count: int, *inputs: Any, **attributes: Any) -> Sequence[Any]:
        """Return the first ``count`` outputs."""

    def constant(self, value: np.ndarray) -> Any: ...

    def dtype(self, value: Any) -> np.dtype[Any]: ...


class GraphBuilder:
    """Tensors are known by name, and each has the dtype that the source model gives it."""

    def __init__(self) -> None:
        self.place = Place()  # Of the operators that are added next.
        self.within: tuple[str, str] | None = None  # Their part of an If or a Loop.
        self.calls: list[MxnetCall] = []
        self._nodes: list[Node] = []
        self._places: dict[str, Place] = {}  # By a node's first output.
        self._modules: set[str] = set()
        self._inputs: list[Port] = []
        self._weights: dict[str, np.ndarray] = {}
        self._constants: dict[str, np.ndarray] = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}

    def input(self, name: str, dtype: np.dtype[Any], shape: Shape | None = None) -> str:
        self._inputs.append(Port(name, self._define(name, dtype), dtype, shape))
        return name

    def weight(self, name: str, value: np.ndarray) -> str:
        self._weights[self._define(name, value.dtype)] = value
        return name

    def constant(self, value: np.ndarray, name: str = "") -> str:
        name = self._define(name or self._new_name(), value.dtype)
        self._constants[name] = value
        return name

    def dtype(self, value: str) -> np.dtype[Any]:
        if value not in self._dtypes:
            raise ModelError(f"The graph reads {value!r}, which nothing before it produces.")
        return self._dtypes[value]

    def value(self, name: str) -> np.ndarray | None:
        """Return a tensor's values, if they are stored."""
        return self._weights.get(name, self._constants.get(name))

    def enter(self, place: Place) -> None:
        """Move to a place. Its module counts as a child of those above, even if it stays empty."""
        self.place = place
        self._modules.add(place.module)

    def emit(self, op: str, *inputs: str | None, **attributes: Any) -> str:
        return self.emit_all(op, 1, *inputs, **attributes)[0]

    def emit_all(self, op: str, count: int, *inputs: str | None, **attributes: Any) -> list[str]:
        outputs = [f"{self._new_name()}.{index}" for index in range(count)]
        self.add(op, [name or "" for name in inputs], outputs, attributes)
        return outputs

    def add(
        self,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
        opset: int = OPSET,
    ) -> None:
        operator = checked_operator(op, opset, len(inputs), len(outputs), attributes)
        given = [self.dtype(name) if name else None for name in inputs]
        parameters = [name in self._weights and self._weights[name].ndim > 0 for name in inputs]
        fmt = native_format(operator, given, parameters, [n in self._constants for n in inputs])
        for index, name in enumerate(outputs):
            self._define(name, native_dtype(operator, index, given, attributes, fmt))
        node = Node(
            op=op,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            attributes=dict(attributes),
            opset=opset,
            dtype=format_of(self._dtypes[outputs[0]]) if operator.converts else fmt,
            within=self.within,
        )
        self._nodes.append(node)
        self._places[outputs[0]] = self.place

    def build(self, outputs: Mapping[str, str], shapes: Mapping[str, Shape | None] = {}) -> Graph:
        """Return the graph that computes ``outputs``, which maps their names to tensors."""
        if not outputs:
            raise ModelError("The model has no outputs.")
        ports = [Port(name, t, self.dtype(t), shapes.get(name)) for name, t in outputs.items()]
        nodes = _needed(self._nodes, outputs.values())
        used = {name for node in nodes for name in node.inputs} | set(outputs.values())
        graph = Graph(
            nodes=tuple(nodes),
            inputs=tuple(self._inputs),
            outputs=tuple(ports),
            weights=self._weights,
            constants={name: array for name, array in self._constants.items() if name in used},
            plan=Plan({}),
            calls=tuple(call for call in self.calls if used.intersection(call.outputs)),
        )
        graph, narrowing_casts = absorb_casts(graph, self._dtypes)
        return self._with_layers(graph, narrowing_casts)

    def _with_layers(self, graph: Graph, narrowing_casts: set[str]) -> Graph:
        roles = roles_of(graph)
        members = [
            node
            for node in graph.nodes
            if roles.makes_a_layer(node) or node.outputs[0] in narrowing_casts
        ]
        operators = [(node.op, self._places[node.outputs[0]]) for node in members]
        layers = dict(zip(members, name_layers(operators, self._modules), strict=True))
        formats: dict[str, set[FloatFormat]] = {}
        for node, path in layers.items():
            assert node.dtype is not None
            formats.setdefault(path, set()).add(node.dtype)
        plan = Plan(
            {path: min(used, key=lambda f: (f.bits, f.name)) for path, used in formats.items()},
            upcasts=[path for path, used in formats.items() if len(used) > 1],
        )
        nodes = tuple(replace(node, layer=layers.get(node)) for node in graph.nodes)
        return replace(graph, nodes=nodes, plan=plan)

    def _define(self, name: str, dtype: np.dtype[Any]) -> str:
        if name in self._dtypes:
            raise ModelError(f"The graph has two tensors named {name!r}.")
        self._dtypes[name] = dtype
        return name

    def _new_name(self) -> str:
        return f"%{len(self._dtypes)}"


def checked_operator(
    op: str, opset: int, inputs: int, outputs: int, attributes: Mapping[str, Any]
) -> Operator:
    operator = find_operator(op, opset)
    if operator is None:
        raise unsupported([op])
    if objection := operator.objection(inputs, outputs, attributes):
        raise unsupported([f"{op} {objection}"])
    return operator


def unsupported(operators: Iterable[str]) -> UnsupportedError:
    names = sorted(set(operators))
    return UnsupportedError(
        f"The model uses operators that the engine does not have: {listing(names, len(names))}. "
        "docs/onnx.md lists those that it has."
    )


def native_format(
    operator: Operator,
    dtypes: Sequence[np.dtype[Any] | None],
    is_parameter: Sequence[bool],
    is_literal: Sequence[bool],
) -> FloatFormat | None:
    """Return the format in which an operator computes, given its inputs, if it reads floats.

    Its parameters decide, and else its data. A literal takes the format of what it meets.
    """
    formats = {
        slot: fmt
        for slot, dtype in enumerate(dtypes)
        if dtype is not None and operator.reads_values(slot) and (fmt := format_of(dtype))
    }
    ranks = {
        slot: 0 if is_literal[slot] or slot in operator.fills else 2 if is_parameter[slot] else 1
        for slot in formats
        if slot not in operator.wide
    }
    if not ranks:
        return None
    highest = max(ranks.values())
    deciding = widest(formats[slot] for slot, rank in ranks.items() if rank == highest)
    if statistics := [fmt for slot, fmt in formats.items() if slot in operator.wide]:
        # BatchNorm's float32 parameters go with any data but float64.
        return FLOAT64 if FLOAT64 in statistics else FLOAT32 if deciding is FLOAT64 else deciding
    return deciding


def native_dtype(
    operator: Operator,
    index: int,
    dtypes: Sequence[np.dtype[Any] | None],
    attributes: Mapping[str, Any],
    fmt: FloatFormat | None,
) -> np.dtype[Any]:
    """Return the dtype of an output of an operator that computes in ``fmt``."""
    dtype = operator.output_dtype(index, dtypes, attributes)
    if fmt is None or operator.converts or format_of(dtype) is None:
        return dtype
    return fmt.arithmetic if index in operator.wide_outputs else fmt.dtype


def _needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    makers = {name: [node] for node in nodes for name in node.outputs}
    for node in nodes:
        # A state needs its next value, and a loop its condition, though both come later.
        if node.op == "LoopResult":
            makers[node.inputs[0 if node.attributes.get("condition") else 1]].append(node)
    wanted, kept = list(outputs), set()
    while wanted:
        for node in makers.pop(wanted.pop(), ()):
            kept.add(node)
            wanted += node.inputs
    return [node for node in nodes if node in kept]
