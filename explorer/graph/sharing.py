"""The layers that share a weight matrix, as a language model's embedding and head often do."""

from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.graph.roles import roles_of
from explorer.plan.ties import Tie


def readers_by_matrix(graph: Graph) -> dict[str, list[str]]:
    """Return the layers that read each weight matrix, where there are several."""
    parameters, readers = roles_of(graph).parameters, dict[str, dict[str, None]]()
    for node in graph.nodes:
        for name in node.value_inputs():
            if node.layer and name in parameters and graph.weights[name].ndim > 1:
                readers.setdefault(name, {})[node.layer] = None
    return {name: list(layers) for name, layers in readers.items() if len(layers) > 1}


def ties_of(graph: Graph) -> list[Tie]:
    """Return groups that have no layer in common."""
    shared = readers_by_matrix(graph)
    narrowers: dict[str, set[str]] = {name: set() for name in shared}
    for index, slots in operands_of(graph).weights.items() if shared else ():
        node = graph.nodes[index]
        for slot, weight in slots.items():
            if node.inputs[slot] in shared:
                narrowers[node.inputs[slot]].update(filter(None, (node.layer, *weight.products)))
    by_layer: dict[str, Tie] = {}
    for name, readers in shared.items():
        joined = {by_layer[path] for path in (*readers, *narrowers[name]) if path in by_layer}
        tie = Tie(
            frozenset(readers).union(*(each.readers for each in joined)),
            frozenset(narrowers[name]).union(*(each.narrowers for each in joined)),
        )
        by_layer |= dict.fromkeys(tie.readers | tie.narrowers, tie)
    return list(dict.fromkeys(by_layer.values()))
