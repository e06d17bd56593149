"""The places from which a pass can start again, when not every activation can be kept."""

import itertools
from collections.abc import Container

from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of

LEVELS = 5  # Each has twice the places of the one before.


def cut_points(graph: Graph, kept: Container[str]) -> dict[str, int]:
    """Return the tensors that cross some cuts through the graph, each with its cut's level.

    Level 0 is near the middle, level 1 near the quarters, and so on, each where few tensors cross.
    Only what is in ``kept`` can be cached; any other tensor needs its own inputs.
    """
    spans, static = _spans(graph, kept), roles_of(graph).static
    changes = [0] * (len(graph.units) + 1)
    for name, span in spans.items():
        if name not in static:
            changes[span.start] += 1
            changes[span.stop] -= 1
    crossing = list(itertools.accumulate(changes))

    cuts: dict[int, int] = {}
    edges = [0, len(graph.units) - 1]
    for level in range(LEVELS):
        for start, stop in itertools.pairwise(edges):
            margin = max((stop - start) // 3, 1)
            if places := range(start + margin, stop - margin + 1):
                cuts[min(places, key=lambda p: (crossing[p], abs(2 * p - start - stop)))] = level
        edges = sorted({*edges, *cuts})
    levels = {
        name: min((level for cut, level in cuts.items() if cut in span), default=LEVELS)
        for name, span in spans.items()
    }
    return {name: level for name, level in levels.items() if level < LEVELS}


def _spans(graph: Graph, kept: Container[str]) -> dict[str, range]:
    """Return the units after which each tensor is still needed, if only for what is not kept."""
    last = {port.tensor: len(graph.units) for port in graph.outputs}
    spans = {}
    for position, unit in reversed(list(enumerate(graph.units))):
        until = position
        for name in filter(last.__contains__, unit.outputs):
            if name in kept or len(unit.nodes) > 1:
                spans[name] = range(position, last[name])
            else:
                until = max(until, last[name])
        for name in unit.inputs:
            last[name] = max(last.get(name, 0), until)
    return spans
