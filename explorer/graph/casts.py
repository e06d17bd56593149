"""Turning a file's float-to-float Casts into its loaded plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from explorer.formats.floats import FloatFormat, format_of
from explorer.graph.graph import Graph, MxnetCall
from explorer.graph.roles import roles_of


def absorb_casts(graph: Graph, dtypes: Mapping[str, np.dtype[Any]]) -> tuple[Graph, set[str]]:
    """Remove each Identity, and each Cast that the formats of its readers imply.

    A Cast that narrows for a wider reader, or for an output, loses bits that no other layer
    would. It stays, to become a layer, and its output is in the set that is returned.
    """
    roles = roles_of(graph)
    # The formats to which the readers of each tensor round it. None stands for no rounding.
    rounded_to: dict[str, set[FloatFormat | None]] = {p.tensor: {None} for p in graph.outputs}
    removed: dict[str, str] = {}
    narrowing = set()
    for node in reversed(graph.nodes):
        operator, output = node.operator, node.outputs[0]
        onward = set().union(*(rounded_to.get(name, ()) for name in node.outputs))
        source = format_of(dtypes[node.inputs[0]]) if operator.converts else None
        if node.op == "Identity":
            removed[output] = node.inputs[0]
        elif source and node.dtype and output not in roles.protected:
            harmless = node.dtype.holds(source) or (
                output in roles.static and output in roles.saturating
            )
            if harmless or all(fmt and node.dtype.holds(fmt) for fmt in onward):
                removed[output] = node.inputs[0]
            else:
                narrowing.add(output)
                onward = {node.dtype}
        elif roles.makes_a_layer(node):
            onward = {node.dtype}
        elif operator.joins or not operator.moves:
            onward = {None}
        for slot, name in enumerate(node.inputs):
            if slot not in operator.shapes:
                rounds = operator.reads_values(slot) and slot not in operator.wide
                rounded_to.setdefault(name, set()).update(onward if rounds else {None})

    for name, read in reversed(removed.items()):  # In order of execution.
        removed[name] = removed.get(read, read)

    def origin(name: str) -> str:
        return removed.get(name, name)

    nodes = tuple(
        replace(node, inputs=tuple(map(origin, node.inputs)))
        for node in graph.nodes
        if node.outputs[0] not in removed
    )
    outputs = tuple(replace(port, tensor=origin(port.tensor)) for port in graph.outputs)
    calls = tuple(
        MxnetCall(call.op, call.attributes, tuple(map(origin, call.inputs)), call.outputs)
        for call in graph.calls
        if call.outputs[0] not in removed
    )
    return replace(graph, nodes=nodes, outputs=outputs, calls=calls), narrowing
