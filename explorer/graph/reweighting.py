"""Giving a graph other weights, whose dtypes become its loaded plan."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from explorer.formats.floats import FloatFormat, format_of, widest
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan


def with_weights(graph: Graph, arrays: Mapping[str, np.ndarray]) -> Graph:
    """Replace weights by arrays of the same names and shapes.

    If dtypes change, a layer takes that of its parameters, and upcasts where one is wider than the
    rest. One without any takes the narrowest that reaches it, or else the commonest, as it would
    after the whole model had been cast.
    """
    weights = {name: arrays.get(name, array) for name, array in graph.weights.items()}
    if all(weights[name].dtype == array.dtype for name, array in graph.weights.items()):
        return replace(graph, weights=weights)
    formats = {n: fmt for n in roles_of(graph).parameters if (fmt := format_of(weights[n].dtype))}
    own: dict[str, dict[int, FloatFormat]] = {}  # Of each layer's nodes that read parameters.
    for position, node in enumerate(graph.nodes):
        slots = (name for slot, name in enumerate(node.inputs) if slot not in node.operator.wide)
        if node.layer is not None and (read := [formats[n] for n in slots if n in formats]):
            own.setdefault(node.layer, {})[position] = widest(read)
    nodes, layers, upcasts = list(graph.nodes), {}, []
    for path, found in own.items():
        dtypes = _node_dtypes(graph, path, found)
        layers[path] = _narrowest(dtypes.values())
        if len(set(dtypes.values())) > 1:
            upcasts.append(path)
            for position, dtype in dtypes.items():
                nodes[position] = replace(nodes[position], dtype=dtype)
    commonest = Counter(layers.values()).most_common(1)

    reaching: dict[str, FloatFormat] = {}
    for node in graph.nodes:
        arriving = [reaching[name] for name in node.value_inputs() if name in reaching]
        fmt = min(arriving, key=lambda each: each.bits, default=None)
        if node.layer is not None:
            usual = commonest[0][0] if commonest else graph.plan[node.layer].dtype
            fmt = layers.setdefault(node.layer, fmt or usual)
        if fmt:
            reaching.update(dict.fromkeys(node.outputs, fmt))
    plan = Plan({path: layers[path] for path in graph.layers}, upcasts=upcasts)
    return replace(graph, nodes=tuple(nodes), weights=weights, plan=plan)


def _node_dtypes(graph: Graph, path: str, own: Mapping[int, FloatFormat]) -> dict[int, FloatFormat]:
    """Give each node of a layer the widest dtype among its parameters and the nodes before it."""
    dtypes: dict[int, FloatFormat] = {}
    for position in graph.layers[path]:
        before = (graph.producers.get(name, -1) for name in graph.nodes[position].value_inputs())
        if found := list(filter(None, [own.get(position), *map(dtypes.get, before)])):
            dtypes[position] = widest(found)
    usual = _narrowest(dtypes.values())
    return {position: dtypes.get(position, usual) for position in graph.layers[path]}


def _narrowest(formats: Iterable[FloatFormat]) -> FloatFormat:
    return min(formats, key=lambda fmt: (fmt.bits, fmt.name))
