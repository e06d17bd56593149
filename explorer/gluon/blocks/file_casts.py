"""What becomes of a symbol's own float-to-float Casts when its Block is cast to a Plan."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from explorer.formats.floats import FloatFormat, format_of, widest
from explorer.gluon.calls.conversions import CASTS
from explorer.gluon.mxnet.symbol import Edge, Symbol
from explorer.gluon.mxnet.usage import usage_of

_OUTPUT = -1  # Stands for the caller among the readers of a tensor.


def casts_under_plan(
    symbol: Symbol,
    variables: Mapping[str, np.dtype[Any]],
    next_format: Callable[[int, str], FloatFormat | None],
) -> dict[int, FloatFormat | None]:
    """Return the new format of each Cast that the plan overrules, or None to drop it.

    ``variables`` has the file's dtypes. ``next_format`` gives the plan's format for a node and
    its type of layer, and is asked in order of execution.
    """
    dtypes, layers = _as_saved(symbol, variables)
    readers = _readers(symbol, layers)
    casts = {
        index: (source, target)
        for index, node in symbol.nodes.items()
        if node.op != "null"
        and node.translation.name in CASTS
        and (source := format_of(dtypes[node.inputs[0]]))
        and (target := format_of(dtypes[index, 0]))
    }

    def is_layer(cast: int) -> bool:
        """Whether a Cast counts as a layer: it loses bits that its readers would have kept."""
        source, target = casts[cast]
        onward = (layers[reader][1] if reader in layers else None for reader in readers[cast])
        return not target.holds(source) and not all(fmt and target.holds(fmt) for fmt in onward)

    kinds = {index: kind for index, (kind, _) in layers.items()}
    kinds |= {index: "Cast" for index in casts if is_layer(index)}
    planned = {index: next_format(index, kinds[index]) for index in symbol.nodes if index in kinds}
    changes: dict[int, FloatFormat | None] = {}
    for index, (_, target) in casts.items():
        if index in kinds:
            if planned[index]:
                changes[index] = planned[index]
        elif readers[index] == {_OUTPUT}:
            # It widened a result for the caller, and must not come to narrow one.
            before = [planned[layer] for layer in _layers_before(symbol, layers, index)]
            if any(fmt and not target.holds(fmt) for fmt in before):
                changes[index] = None
        elif all(planned[reader] for reader in readers[index] - {_OUTPUT}):
            changes[index] = None
    return changes


Layers = dict[int, tuple[str, FloatFormat]]  # Each node that makes one: its type and its format.


def _as_saved(
    symbol: Symbol, variables: Mapping[str, np.dtype[Any]]
) -> tuple[dict[Edge, np.dtype[Any]], Layers]:
    dtypes: dict[Edge, np.dtype[Any]] = {}
    layers: Layers = {}
    for index, node in symbol.nodes.items():
        if node.op == "null":
            dtypes[index, 0] = variables[node.name]
            continue
        given = [dtypes[edge] for edge in node.inputs]
        stored = [symbol.nodes[source].op == "null" for source, _ in node.inputs]
        usage = usage_of(node.translation, node.attributes, given, stored)
        dtypes |= {(index, position): dtype for position, dtype in enumerate(usage.outputs)}
        narrow = [slot for slot in usage.data if slot not in usage.wide]
        formats = [fmt for slot in narrow if (fmt := format_of(given[slot]))]
        if usage.layer and formats and node.translation.name not in CASTS:
            layers[index] = usage.layer, widest(formats)
    return dtypes, layers


def _readers(symbol: Symbol, layers: Layers) -> dict[int, set[int]]:
    """Return the layers that each node's outputs reach first."""
    readers: dict[int, set[int]] = {index: set() for index in symbol.nodes}
    for index, _ in symbol.heads:
        readers[index].add(_OUTPUT)
    for index, node in reversed(list(symbol.nodes.items())):
        for source, _ in node.inputs:
            readers[source] |= {index} if index in layers else readers[index]
    return readers


def _layers_before(symbol: Symbol, layers: Layers, index: int) -> set[int]:
    reached = {index}
    for each, node in reversed(list(symbol.nodes.items())):
        if each in reached and each not in layers:
            reached.update(source for source, _ in node.inputs)
    return reached & layers.keys()
