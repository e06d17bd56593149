"""The memory that the deployed model needs under a plan."""

from dataclasses import dataclass

from explorer.graph.graph import Storage
from explorer.runtime.compile import CompiledPlan


@dataclass(frozen=True)
class Memory:
    """What the deployed model needs, in bytes."""

    parameters: int  # Every tensor of the checkpoint, once for each format that it is needed in.
    activations: int  # The peak of live tensors, for the largest batch.


def parameter_bytes(compiled: CompiledPlan) -> int:
    return sum(map(len, compiled.balances)) + sum(
        sum(storage.bytes(array.shape) for storage in compiled.copies[name])
        if name in compiled.copies
        else array.nbytes
        for name, array in compiled.graph.weights.items()
    )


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
    packed = {node.outputs[0]: node.inputs[0] for node in graph.nodes if node.op == "UnpackCodes"}
    counted: set[str] = set()
    for node in graph.nodes:
        if node.op == "DequantizeLinear" and node.layer is not None:
            for name in {packed.get(name, name) for name in node.inputs} - counted:
                if name in graph.weights and name not in compiled.copies:
                    totals[node.layer] += graph.weights[name].nbytes
                    counted.add(name)
    return totals
