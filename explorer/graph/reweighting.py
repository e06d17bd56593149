"""Giving a graph other weights, whose dtypes become its loaded plan."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from explorer.formats.floats import FloatFormat, format_of, widest
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan


def with_weights(graph: Graph, arrays: Mapping[str, np.ndarray]) -> Graph:
    """Replace weights by arrays of the same names and shapes.

    If dtypes change, a layer takes that of its parameters. One without any takes the narrowest
    that reaches it, or else the commonest, as it would after the whole model had been cast.
    """
    weights = {name: arrays.get(name, array) for name, array in graph.weights.items()}
    if all(weights[name].dtype == array.dtype for name, array in graph.weights.items()):
        return replace(graph, weights=weights)
    formats = {n: fmt for n in roles_of(graph).parameters if (fmt := format_of(weights[n].dtype))}
    own: dict[str, list[FloatFormat]] = {}
    for node in graph.nodes:
        for slot, name in enumerate(node.inputs):
            if node.layer is not None and name in formats and slot not in node.operator.wide:
                own.setdefault(node.layer, []).append(formats[name])
    layers = {path: widest(found) for path, found in own.items()}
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
    return replace(graph, weights=weights, plan=Plan({path: layers[path] for path in graph.layers}))
