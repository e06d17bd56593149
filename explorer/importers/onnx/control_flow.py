"""If, Loop and Scan, written as regions of the one graph. See ``explorer.ops.control``."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from explorer.errors import ModelError
from explorer.formats.floats import format_of
from explorer.graph.builder import GraphBuilder
from explorer.importers.onnx.structure import Body, Operation
from explorer.importers.onnx.tensors import shape_of
from explorer.ops.narrow import upcast_dtype

AddBody = Callable[[Body], None]


def add_if(builder: GraphBuilder, node: Operation, add_body: AddBody) -> None:
    outer, token = builder.within, builder.emit("If", node.inputs[0])
    branches = []
    for part in ("then", "else"):
        body = node.bodies[f"{part}_branch"]
        _check_counts(node, body, 0, len(node.outputs))
        builder.within = token, part
        add_body(body)
        branches.append([name for name, _ in body.outputs])
    builder.within = token, "results"
    for output, first, second in zip(node.outputs, *branches, strict=True):
        _check_types(builder, node, first, second)
        builder.add("IfResult", [token, first, second], [output], {})
    builder.within = outer


def add_loop(builder: GraphBuilder, node: Operation, add_body: AddBody) -> None:
    body, outer = node.bodies["body"], builder.within
    limit, condition = (*node.inputs, "", "")[:2]
    initial = [condition or builder.constant(np.array(True)), *node.inputs[2:]]
    _check_counts(node, body, 1 + len(initial), 1 + max(len(node.outputs), len(initial) - 1))
    token, *states = body.inputs
    builder.add("Loop", [limit, condition], [token], {})
    _add_states(builder, token, initial, states)
    add_body(body)
    builder.within = token, "results"
    _check_types(builder, node, states[0], body.outputs[0][0])
    builder.emit("LoopResult", token, states[0], body.outputs[0][0], condition=1)
    _add_results(builder, node, token, states[1:], body.outputs[1:], {})
    builder.within = outer


def add_scan(
    builder: GraphBuilder, node: Operation, attributes: Mapping[str, Any], add_body: AddBody
) -> None:
    """Add a Scan, as a Loop whose body starts by taking a slice of each sequence."""
    body, outer = node.bodies["body"], builder.within
    count = attributes["num_scan_inputs"]
    carried = len(node.inputs) - count
    _check_counts(node, body, len(node.inputs), max(len(node.outputs), carried))
    axes = attributes.get("scan_input_axes") or [0] * count
    backwards = attributes.get("scan_input_directions") or [0] * count
    sequences, names = node.inputs[carried:], list(body.inputs)

    def number(value: int) -> str:
        return builder.constant(np.array(value, np.int64))

    lengths = [
        builder.emit("Gather", builder.emit("Shape", x), number(axis))
        for x, axis in zip(sequences, axes, strict=True)
    ]
    # With the longest, a sequence of another length fails instead of being cut short.
    token = builder.emit("Loop", builder.emit("Max", *lengths))
    _add_states(builder, token, node.inputs[:carried], names[:carried])
    for x, name, axis, reverse in zip(sequences, names[carried:], axes, backwards, strict=True):
        position = builder.emit("Sub", number(-1), token) if reverse else token
        builder.add("Gather", [x, position], [name], {"axis": axis})
    add_body(body)
    builder.within = token, "results"
    _add_results(builder, node, token, names[:carried], body.outputs, attributes)
    builder.within = outer


def _add_states(
    builder: GraphBuilder, token: str, initial: Sequence[str], states: Sequence[str]
) -> None:
    builder.within = token, "states"
    for first, state in zip(initial, states, strict=True):
        builder.add("LoopState", [token, first], [state], {})
    builder.within = token, "body"


def _add_results(
    builder: GraphBuilder,
    node: Operation,
    token: str,
    states: Sequence[str],
    results: Sequence[tuple[str, onnx.ValueInfoProto]],
    attributes: Mapping[str, Any],
) -> None:
    for index, (state, (name, _)) in enumerate(zip(states, results, strict=False)):
        _check_types(builder, node, state, name)
        output = node.outputs[index] if index < len(node.outputs) else f"{state}%last"
        builder.add("LoopResult", [token, state, name], [output], {})
    stacked = list(zip(node.outputs, results, strict=False))[len(states) :]
    axes = attributes.get("scan_output_axes") or [0] * len(stacked)
    backwards = attributes.get("scan_output_directions") or [0] * len(stacked)
    for (output, (name, declared)), axis, reverse in zip(stacked, axes, backwards, strict=True):
        shape = [size if isinstance(size, int) else 0 for size in shape_of(declared) or ()]
        dtype = upcast_dtype(builder.dtype(name)).name
        given = {"axis": axis, "reverse": reverse, "shape": shape, "dtype": dtype}
        builder.add("LoopStack", [token, name], [output], given)


def _check_counts(node: Operation, body: Body, inputs: int, outputs: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) != outputs:
        raise ModelError(
            f"The body of the {node.op} that makes {node.outputs[0]!r} has {len(body.inputs)} "
            f"inputs and {len(body.outputs)} outputs, but needs {inputs} and {outputs}."
        )


def _check_types(builder: GraphBuilder, node: Operation, first: str, second: str) -> None:
    a, b = builder.dtype(first), builder.dtype(second)
    if a != b and not (format_of(a) and format_of(b)):
        raise ModelError(
            f"The {node.op} that makes {node.outputs[0]!r} has one value that is both {a} "
            f"({first!r}) and {b} ({second!r})."
        )
