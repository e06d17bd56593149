"""Putting If and Loop together again from the nodes of their regions."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import onnx
from onnx import helper

from explorer.graph.graph import Graph
from explorer.importers.onnx.tensors import CODES
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.schemas import Inexpressible

_BOOL = np.dtype(bool)


class GraphWriter(Protocol):
    """The part of the graph's writer that a region needs."""

    graph: Graph
    g: NodeEmitter
    values: dict[str, Value]

    def write_nodes(self, indices: Iterable[int]) -> None: ...
    def read(self, index: int, slot: int) -> Value | None: ...
    def rank(self, name: str) -> int | None: ...


def write_if(writer: GraphWriter, index: int) -> None:
    graph, g = writer.graph, writer.g
    (token,), condition = graph.nodes[index].outputs, _read(writer, index, 0)
    results, branches = graph.parts[token, "results"], {}
    for slot, part in enumerate(("then", "else"), start=1):
        with g.subgraph() as nodes:
            writer.write_nodes(graph.parts.get((token, part), ()))
            ends = [_own(writer, _read(writer, each, slot)) for each in results]
        branches[f"{part}_branch"] = helper.make_graph(nodes, part, [], list(map(declared, ends)))
    outputs = _add(writer, "If", [condition], ends, branches)
    writer.values.update(
        {graph.nodes[each].outputs[0]: y for each, y in zip(results, outputs, strict=True)}
    )


def write_loop(writer: GraphWriter, index: int) -> None:
    """Write a Loop with its body. A Scan was imported as a Loop, and is written as one."""
    graph, g = writer.graph, writer.g
    (token,), limit = graph.nodes[index].outputs, writer.read(index, 0)
    states = {graph.nodes[each].outputs[0]: each for each in graph.parts.get((token, "states"), ())}
    results = {each: graph.nodes[each] for each in graph.parts[token, "results"]}
    stacked = [each for each, node in results.items() if node.op == "LoopStack"]
    carried = [each for each in results if results[each].op != "LoopStack"]
    carried.sort(key=lambda each: not results[each].attributes.get("condition"))
    names = [results[each].inputs[1] for each in carried]
    initial = [_read(writer, states[name], 1) for name in names]
    has_condition = bool(carried and results[carried[0]].attributes.get("condition"))
    rank = (writer.rank(graph.nodes[states[names[0]]].inputs[1]) or 0) if has_condition else 0
    if not has_condition:
        names, initial = [f"{token}.condition", *names], [g.scalar(True, _BOOL), *initial]

    with g.subgraph() as nodes:
        counter = Value(g.name(token), np.dtype(np.int64))
        inner = [
            Value(g.name(name), x.dtype, None, x.is_sequence)
            for name, x in zip(names, initial, strict=True)
        ]
        writer.values.update({token: counter, **dict(zip(names, inner, strict=True))})
        writer.write_nodes(graph.parts.get((token, "body"), ()))
        ends = [*inner[: not has_condition], *(_read(writer, each, 2) for each in carried)]
        ends = [_own(writer, y) for y in (*ends, *(_read(writer, each, 1) for each in stacked))]
    # What a loop without iterations gives depends on the declared shapes.
    shapes = [None] * len(names) + [results[each].attributes.get("shape") for each in stacked]
    body = helper.make_graph(
        nodes,
        "body",
        [declared(counter, []), declared(inner[0], [1] * rank), *map(declared, inner[1:])],
        [
            declared(y, [size or None for size in shape] if shape else None)
            for y, shape in zip(ends, shapes, strict=True)
        ],
    )
    outputs = _add(
        writer, "Loop", [limit and g.cast(limit, np.int64), *initial], ends[1:], {"body": body}
    )
    for each, y in zip([*carried[has_condition:], *stacked], outputs, strict=True):
        node = results[each]
        if node.op == "LoopStack":
            y = _arranged(writer, y, node.outputs[0], **node.attributes)
        writer.values[node.outputs[0]] = y


def declared(x: Value, shape: Sequence[int | str | None] | None = None) -> onnx.ValueInfoProto:
    if x.is_sequence:
        return helper.make_tensor_sequence_value_info(x.name, CODES[x.dtype], None)
    return helper.make_tensor_value_info(x.name, CODES[x.dtype], shape)


def _read(writer: GraphWriter, index: int, slot: int) -> Value:
    x = writer.read(index, slot)
    assert x is not None
    return x


def _own(writer: GraphWriter, x: Value) -> Value:
    """Copy a tensor, since each result of a subgraph must be one of its own."""
    return _add(writer, "Identity", [x], [x], {})[0]


def _add(
    writer: GraphWriter,
    op: str,
    inputs: Sequence[Value | None],
    like: Sequence[Value],
    attributes: dict[str, Any],
) -> list[Value]:
    if any(y.is_sequence for y in like):
        writer.g.require(14)
    outputs = writer.g.add(op, inputs, [y.dtype for y in like], attributes)
    pairs = zip(outputs, like, strict=True)
    return [Value(y.name, y.dtype, None, model.is_sequence) for y, model in pairs]


def _arranged(
    writer: GraphWriter, stack: Value, name: str, *, axis: int = 0, reverse: int = 0, **given: Any
) -> Value:
    g = writer.g
    if reverse:
        bounds = (g.integers(value) for value in (-1, -(2**62), 0, -1))
        stack = g.emit("Slice", stack, *bounds)
    if not axis:
        return stack
    rank = writer.rank(name) or (given.get("shape") and len(given["shape"]) + 1)
    if not rank:
        raise Inexpressible("a Scan along a later axis that no batch has reached")
    order = list(range(1, rank))
    order.insert(axis % rank, 0)
    return g.emit("Transpose", stack, perm=order)
