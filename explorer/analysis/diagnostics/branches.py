"""How large a residual stream's feed-forward branches can get, on inputs that the data lacks.

A few neurons make a stream's huge values, and a rare token may be all that excites one. But a norm
limits what enters the branch. So each neuron is fed the direction that excites it most.
"""

import itertools

import numpy as np

from explorer.analysis.diagnostics.streams import Stream
from explorer.errors import ExplorerError
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.graph.weight_uses import Use, uses_of
from explorer.quantize.rows import as_matrices
from explorer.runtime.program import Program

_NEURONS = 64  # Of each branch: those with the largest weights.


def reach_of(reference: Program, stream: Stream) -> dict[str, float]:
    """Return the largest magnitude that each layer of the stream's branches reads or writes."""
    graph, found = reference.graph, dict[str, float]()
    norms = {path for group in stream.norms for path in group}
    for path in stream.sums:
        operands = graph.nodes[graph.layers[path][0]].inputs
        for start, end in itertools.permutations(operands):
            nodes = _between(graph, start, end)
            if nodes and (probes := _probes(graph, nodes, norms)) is not None:
                later = [i for i in nodes if graph.nodes[i].layer not in {None, *norms}]
                found |= _reaches(reference, later, {start: probes})
    return found


def _between(graph: Graph, start: str, end: str) -> list[int]:
    """Return the nodes that make ``end`` from ``start`` and stored tensors alone, if any do."""
    nodes, pending, first = set[int](), [end], graph.producers.get(start, -1)
    while pending:
        name = pending.pop()
        if name and name != start and name not in graph.stored:
            index = graph.producers.get(name, -1)
            is_constant = name in roles_of(graph).saturating
            if index < 0 or (index <= first and not is_constant) or graph.nodes[index].within:
                return []
            pending += () if index in nodes else graph.nodes[index].inputs
            nodes.add(index)
    return sorted(nodes)


def _probes(graph: Graph, nodes: list[int], norms: set[str]) -> np.ndarray | None:
    """Return tokens that excite single neurons, as a batch of one sequence."""

    def matrix(use: Use) -> np.ndarray:
        return as_matrices(use, graph.weights[use.weight])[0].astype(np.float32)

    readers = uses_of(graph).readers.items()
    products = [uses for (_, axis), uses in readers if axis == -1 and uses[0].node in nodes]
    if len(products) != 2:
        return None
    (*first,), (last, *_) = sorted(products, key=lambda uses: uses[0].node)
    rows, outputs = list(map(matrix, first)), matrix(last)
    if {each.shape for each in rows} != {outputs.shape[::-1]}:
        return None
    own = (n for i in nodes if graph.nodes[i].layer in norms for n in graph.nodes[i].inputs)
    gains = [x for x in map(graph.weights.get, own) if x is not None and x.shape == (len(outputs),)]
    if not gains:
        return None
    rows = [each * gains[0].astype(np.float32) for each in rows]
    lengths = [np.linalg.norm(each, axis=1) + np.float32(1e-30) for each in rows]
    chosen = np.argsort(np.prod(lengths, 0) * abs(outputs).max(0))[-_NEURONS:]
    gate, *others = (x[chosen] / size[chosen, None] for x, size in zip(rows, lengths, strict=True))
    # In a gated branch, either matrix may be the gate, and the other may have either sign.
    probes = [x for other in others for x in (gate + other, gate - other, other - gate)] or [gate]
    return 100 * np.concatenate(probes)[None]  # Far above the norm's epsilon.


def _reaches(
    reference: Program, nodes: list[int], feeds: dict[str, np.ndarray]
) -> dict[str, float]:
    graph, executor = reference.graph, reference.executor
    computed = roles_of(graph).floats - roles_of(graph).saturating
    names = {
        i: [n for n in (*graph.nodes[i].inputs, *graph.nodes[i].outputs) if n in computed]
        for i in nodes
    }
    wanted = list({name for each in names.values() for name in each})
    given = {name: executor.device.upload(x) for name, x in feeds.items()}
    try:
        values = executor.run(reference.compiled, given, wanted)
    except ExplorerError:  # The stream has another rank.
        return {}
    sizes = {name: float(abs(y).max()) for name, y in zip(wanted, values, strict=True)}
    found: dict[str, float] = {}
    for index, own in names.items():
        path = str(graph.nodes[index].layer)
        found[path] = max([found.get(path, 0), *(sizes[name] for name in own)])
    return found
