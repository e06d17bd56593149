"""Naming what is wrong with data, where the model itself declares too little to tell."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from explorer.errors import ExplorerError, InputError
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.importers.plain_run import run_reference
from explorer.runtime.batch_pass import Batch

_MAX_CHANNELS = 4


@contextlib.contextmanager
def explaining_layout(batch: Batch, run: Callable[[Batch], object]) -> Iterator[None]:
    """If a batch fails, and runs once it is rearranged in a usual way, say so in the error."""
    try:
        yield
    except InputError as error:
        attempts = {"": batch}
        if any(map(_may_end_in_channels, batch.values())):
            attempts["The input's channels come last: pass x.transpose(0, 3, 1, 2)."] = {
                name: x.transpose(0, 3, 1, 2) if _may_end_in_channels(x) else x
                for name, x in batch.items()
            }
        attempts["The input lacks the batch axis: pass x[None]."] = {
            name: x[None] for name, x in batch.items()
        }
        hint = next((hint for hint, attempt in attempts.items() if _runs(run, attempt)), "")
        if not hint:
            raise
        raise InputError(f"{error} {hint}") from error


def check_token_ids(graph: Graph, batches: Sequence[Batch]) -> list[str]:
    """Refuse an id that MXNet's embedding would clip, and return notes.

    ONNX's Gather refuses such an id itself, but counts a negative one from the end.
    """
    inputs = {port.tensor: port.name for port in graph.inputs}
    tables = {name: len(x) for name, x in graph.weights.items() if x.ndim == 2}
    for tensor, table in (c.inputs[:2] for c in graph.calls if c.op.endswith("Embedding")):
        source = f"The input {inputs[tensor]!r}" if tensor in inputs else "The input"
        for number, ids in enumerate(_values_of(tensor, graph, batches) if table in tables else ()):
            if (stray := ids[(ids < 0) | (ids >= tables[table])]).size:
                where = f" of batch {number}" if len(batches) > 1 else ""
                raise InputError(
                    f"{source}{where} holds the token id {stray[0]:.15g}, which is out of range: "
                    f"{table!r} has the ids 0 to {tables[table] - 1}. Use the model's tokenizer."
                )
    # The ids may be reshaped or cast on their way.
    origins = dict(inputs)
    lookups: dict[tuple[str, str], None] = {}
    for node in graph.nodes:
        if node.op == "Gather" and node.inputs[0] in tables and node.inputs[1] in origins:
            lookups[node.inputs[0], origins[node.inputs[1]]] = None
        elif (node.operator.moves or node.operator.converts) and origins.keys() & node.inputs[:1]:
            origins.update(dict.fromkeys(node.outputs, origins[node.inputs[0]]))
    return [
        f"The input {name!r} holds negative ids, which count from the end of {table!r}."
        for table, name in lookups
        if any((batch[name] < 0).any() for batch in batches)
    ]


def _values_of(tensor: str, graph: Graph, batches: Sequence[Batch]) -> list[np.ndarray]:
    """Return a tensor's values in each batch, or none if the model chooses them for itself."""
    if names := [port.name for port in graph.inputs if port.tensor == tensor]:
        return [batch[names[0]] for batch in batches]
    if tensor in graph.stored or tensor in roles_of(graph).learned:
        return []
    return [run_reference(graph, batch, [tensor])[0] for batch in batches]


def _runs(run: Callable[[Batch], object], batch: Batch) -> bool:
    try:
        run(batch)
    except ExplorerError:
        return False
    return True


def _may_end_in_channels(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.shape[-1] <= _MAX_CHANNELS
