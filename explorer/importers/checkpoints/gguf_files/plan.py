"""Making a GGUF file's types the loaded plan of the model whose checkpoint it is."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import ModelError
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph, Storage
from explorer.graph.operands import operands_of
from explorer.graph.recast import recast
from explorer.importers.checkpoints.gguf_files.architectures import HEAD, TABLE
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.quantize.tensor import QuantizedTensor


def with_gguf_types(
    graph: Graph,
    arrays: Mapping[str, np.ndarray],
    blocks: Mapping[str, QuantizedTensor],
    path: Path,
) -> Graph:
    """Give a graph that has the file's values the very blocks of the file, and its target."""
    layers, upcasts = dict(graph.plan), set(graph.plan.upcasts)
    held: dict[tuple[str, Storage], Any] = {}
    for index, slots in operands_of(graph).weights.items():
        node = graph.nodes[index]
        for slot, operand in slots.items():
            # A model without its head has the same names, less their first part.
            name = node.inputs[slot]
            source = name if name in arrays else f"model.{name}"
            # A tied model's file may have an output layer of its own, in another type.
            if source == TABLE and node.op != "Gather" and HEAD in arrays:
                source = HEAD
            if node.layer is None or source not in arrays:
                continue
            dtype = format_of(arrays[source].dtype)
            assert dtype is not None
            if source in blocks and operand.axes == (1,):
                value: Any = replace(blocks[source], name=name)
                storage: Storage = value.layout
                layers[node.layer] = Precision(dtype, value.layout.format)
                upcasts.discard(node.layer)
            else:
                value, storage = arrays[source], dtype
                if source == HEAD != name:
                    layers[node.layer] = Precision(dtype)
            if not _is_same(held.setdefault((name, storage), value), value):
                raise ModelError(
                    f"{path} has an embedding and an output layer that differ, though both are "
                    f"{storage.name}, and this model ties them. Load it with "
                    "tie_word_embeddings=False, and pass the module."
                )
    own = {
        (name, storage): value
        for (name, storage), value in held.items()
        if isinstance(value, QuantizedTensor)
        or value.dtype != graph.weights[name].dtype
        or not _is_same(value, graph.weights[name])
    }
    plan = Plan(layers, upcasts=upcasts, target="llama.cpp")
    return replace(recast(graph, plan), prequantized=own)


def _is_same(first: Any, second: Any) -> bool:
    a, b = (x.source if isinstance(x, QuantizedTensor) else x for x in (first, second))
    return a is b or np.array_equal(a, b, equal_nan=True)
