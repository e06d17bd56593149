"""The memory that the deployed model needs under a plan."""

import math
from dataclasses import dataclass

from explorer.formats.kv_cache import CACHE_FORMATS, vector_bytes
from explorer.graph.attention import attentions_of, sources_of
from explorer.graph.graph import Graph, Storage
from explorer.graph.roles import integers_passed, roles_of
from explorer.runtime.batch_pass import Shapes
from explorer.runtime.compiled_plan import CompiledPlan


@dataclass(frozen=True)
class Memory:
    """What the deployed model needs, in bytes."""

    parameters: int  # Every tensor of the checkpoint, once for each format that it is needed in.
    activations: int  # The peak of live tensors, for the largest batch.
    kv_cache_per_token: int = 0  # Of a language model, for one sequence.

    def kv_cache(self, context: int) -> int:
        """Return the size of the keys and values of one sequence of so many tokens."""
        return self.kv_cache_per_token * context


def parameter_bytes(compiled: CompiledPlan) -> int:
    return sum(map(len, compiled.balances)) + sum(
        sum(storage.bytes(array.shape) for storage in compiled.copies[name])
        if name in compiled.copies
        else array.nbytes
        for name, array in compiled.graph.weights.items()
    )


def kv_cache_bytes(compiled: CompiledPlan, shapes: Shapes) -> int:
    """Return the bytes for each token. Heads that share their keys count once."""
    graph, plan, total = compiled.graph, compiled.plan, 0
    chosen = CACHE_FORMATS.get(plan.kv_cache or ("float16" if plan.target == "llama.cpp" else ""))
    samples = max(shapes[port.tensor][0] for port in graph.inputs if shapes[port.tensor])
    for attention in attentions_of(graph):
        for index, slot, axis in attention.operands:
            sources = sources_of(graph, graph.nodes[index].inputs[slot])
            fmt = chosen or compiled.steps[index].reads[slot]
            if fmt and len(shape := shapes.get(sources[0], ())) > 1 and all(shape):
                size = min(math.prod(shapes[name]) for name in sources if name in shapes)
                total += size // (samples * shape[-1] * shape[-2]) * vector_bytes(fmt, shape[axis])
    return total


def bytes_by_layer(compiled: CompiledPlan) -> dict[str, int]:
    """Return each layer's parameter bytes. A shared weight counts for its first reader."""
    graph, owners = compiled.graph, dict[tuple[str, Storage], str]()
    for node, step in zip(graph.nodes, compiled.steps, strict=True):
        for slot, name in enumerate(node.inputs):
            if node.layer is not None and name in graph.weights and (fmt := step.storage(slot)):
                owners.setdefault((name, fmt), node.layer)
    totals = dict.fromkeys(graph.layers, 0)
    for (name, fmt), layer in owners.items():
        totals[layer] += fmt.bytes(graph.weights[name].shape)
    for content, owner in compiled.balances.items():
        if owner is not None:
            totals[owner] += len(content)
    for name, layer in _owners_of_codes(graph).items():
        if name not in compiled.copies:
            totals[layer] += graph.weights[name].nbytes
    return totals


def _owners_of_codes(graph: Graph) -> dict[str, str]:
    """Return, for the integers of each quantised weight, the first layer that scales them."""
    scaled_by: dict[str, str] = {}
    floats = roles_of(graph).floats
    for node in reversed(graph.nodes):
        if node.layer is not None:
            # An integer product's sums arrive through a Cast.
            read = node.inputs if node.op in ("DequantizeLinear", "Mul") else ()
            scaled_by |= dict.fromkeys(read, node.layer)
        elif (layer := scaled_by.get(node.outputs[0])) and floats.isdisjoint(node.inputs):
            scaled_by |= dict.fromkeys(integers_passed(node, graph), layer)
    return {name: layer for name, layer in scaled_by.items() if name in graph.weights}
