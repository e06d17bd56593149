"""Residual streams: long chains of sums, in which a value that is large once stays large.

Where that happens depends on the input. On flan-t5-small, one token makes the stream fifty times
larger from the third block on, which no usual headroom covers.
"""

from typing import NamedTuple

from explorer.analysis.diagnostics.lineage import Lineage
from explorer.graph.graph import Graph

_SHORTEST = 6  # Sums, each of which reads the one before.


class Stream(NamedTuple):
    """The sums of a residual stream, and its norms. Widening them costs next to no memory."""

    sums: list[str]
    norms: list[list[str]]  # Each kind that reads it all along.

    @property
    def groups(self) -> list[list[str]]:
        return [self.sums, *self.norms]


def streams_of(lineage: Lineage) -> list[Stream]:
    graph = lineage.graph
    earlier: dict[str, str | None] = {}  # For each sum, the last of the longest chain before it.
    lengths: dict[str, int] = {}
    for path in graph.layers:
        if _operators(graph, path) == ("Add",) and _is_light(graph, path):
            feeders = sorted(lineage.feeders(path) & lengths.keys())
            earlier[path] = before = max(feeders, key=lengths.__getitem__, default=None)
            lengths[path] = lengths[before] + 1 if before else 1

    streams, continued = [], set(earlier.values())
    for last, length in lengths.items():
        if length >= _SHORTEST and last not in continued:
            sums = [last]
            while before := earlier[sums[-1]]:
                sums.append(before)
            streams.append(Stream(sums, _norms(lineage, set(sums))))
    return streams


def _norms(lineage: Lineage, sums: set[str]) -> list[list[str]]:
    graph = lineage.graph
    kinds: dict[tuple[str, ...], list[str]] = {}
    for path in graph.layers:
        if path not in sums and lineage.feeders(path) & sums and _is_light(graph, path):
            kinds.setdefault(_operators(graph, path), []).append(path)
    return [paths for paths in kinds.values() if len(paths) >= _SHORTEST]


def _operators(graph: Graph, path: str) -> tuple[str, ...]:
    return tuple(graph.nodes[index].op for index in graph.layers[path])


def _is_light(graph: Graph, path: str) -> bool:
    names = (name for index in graph.layers[path] for name in graph.nodes[index].inputs)
    return all(graph.weights[name].squeeze().ndim < 2 for name in names if name in graph.weights)
