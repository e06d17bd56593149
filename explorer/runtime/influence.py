"""Finding the layers whose results the data never lets through, such as an unselected expert."""

from collections.abc import Collection, Sequence

import numpy as np

from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.runtime.backward import Backward
from explorer.runtime.batch_pass import Batch
from explorer.runtime.program import Program

_SELECTING = ("Where", "Gather", "GatherElements", "GatherND", "Compress", "OneHot", "TopK")


def ignored_layers(
    reference: Program, batches: Sequence[Batch], outputs: Sequence[str], layers: Collection[str]
) -> set[str]:
    """Return those of ``layers`` on which the outputs' gradient is zero for every batch.

    It takes a backward pass, so only a graph that selects among results is looked at.
    """
    graph, executor, roles = reference.graph, reference.executor, roles_of(reference.graph)
    ignored, rng = set(layers) if _selects(graph) else set(), np.random.default_rng(0)
    for batch in batches:
        if not ignored:
            break
        names = [*graph.feeds(batch), *(name for unit in graph.units for name in unit.outputs)]
        found = executor.run(reference.compiled, graph.feeds(batch), names, verify=False)
        values = dict(zip(names, found, strict=True))
        del found
        seeds = {
            name: [executor.device.upload(rng.normal(size=y.shape).astype(y.dtype))]
            for name in outputs
            if name in roles.floats and (y := values.get(name)) is not None
        }
        backward = Backward(executor, values, seeds, roles.layer_outputs, outputs)
        for position in backward.sweep():
            unit = graph.units[position]
            for name in roles.layer_outputs.intersection(unit.outputs) & backward.used:
                gradients = backward.gradients.get(name)
                if name in backward.blocked or not gradients or bool(gradients[0].any()):
                    ignored.discard(str(graph.nodes[unit.nodes[0]].layer))
    # Inside an If or a Loop there are no gradients.
    return ignored - {node.layer for node in graph.nodes if node.within}


def _selects(graph: Graph) -> bool:
    """Whether the inputs' values choose among results of the weights."""
    roles, chosen = roles_of(graph), {port.tensor for port in graph.inputs}
    for node in graph.nodes:
        read = [name for slot, name in enumerate(node.inputs) if slot not in node.operator.shapes]
        if node.op != "IsNaN" and not chosen.isdisjoint(read):  # Attention tests for NaN rows.
            chosen.update(node.outputs)
        results = [n for n in node.value_inputs() if n in roles.learned and n in roles.varying]
        is_told = node.op == "TopK" or any(n in chosen and n not in roles.floats for n in read)
        if node.op in _SELECTING and results and is_told and node.outputs[0] not in roles.masks:
            return True
    return False
