"""Recognising a causal language model by experiment.

Its scores have a class for each row of the table in which an input is looked up. Another token at
one position changes the scores after it, and not those before. Names are no evidence.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from explorer.errors import ExplorerError
from explorer.graph.graph import Graph, Port
from explorer.graph.roles import roles_of
from explorer.runtime.batch_pass import Batch
from explorer.runtime.padding import Padding
from explorer.runtime.program import Program

_SHOWN = 3  # Positions: the one that is changed, and one on either side.
_NOISE = 1e-3  # Of the change after it, so much may show before it.
_KEEP_ROWS = ("Cast", "DequantizeLinear", "Identity", "Mul", "UnpackCodes")


class NextTokens(NamedTuple):
    """An input of tokens, and the output that scores the token after each."""

    input: str
    output: str


def find_next_tokens(
    reference: Program, outputs: Sequence[Port], batches: Sequence[Batch], padding: Padding
) -> NextTokens | None:
    """Return None for any other model, and where the batches are too short to tell."""
    tables = _table_sizes(reference.graph)
    for port in outputs:
        if port.shape and len(port.shape) != 3:
            continue
        declared = port.shape[-1] if port.shape else None
        for name, sizes in tables.items():
            if isinstance(declared, int) and declared not in sizes:
                continue
            if not _is_one_sequence(batches, name, port, padding):
                continue
            classes = _causal_classes(reference, port, name, batches, padding)
            # Positions and an encoder's tokens are looked up too, and must not be taken for it.
            if [other for other, own in tables.items() if classes in own] == [name]:
                return NextTokens(name, port.name)
    return None


def _table_sizes(graph: Graph) -> dict[str, set[int]]:
    """Return, by input, how many rows the tables have in which its values are looked up."""
    roles, found = roles_of(graph), dict[str, set[int]]()
    origins = {port.tensor: {port.name} for port in graph.inputs}
    rows = {name: len(x) for name, x in graph.weights.items() if x.ndim > 1}
    for node in graph.nodes:
        table = rows.get(node.inputs[0]) if node.inputs else None
        if table and node.op == "Gather" and not node.attributes.get("axis"):
            for name in origins.get(node.inputs[1], ()):
                found.setdefault(name, set()).add(table)
        elif table and node.op in _KEEP_ROWS:
            rows[node.outputs[0]] = table
        elif read := [origins[name] for name in node.value_inputs() if name in origins]:
            made = (name for name in node.outputs if name not in roles.learned)
            origins |= dict.fromkeys(made, set().union(*read))
    return found


def _is_one_sequence(batches: Sequence[Batch], name: str, port: Port, padding: Padding) -> bool:
    """Whether the other inputs only accompany these tokens, and their padding is known."""
    for batch in batches:
        shape = batch[name].shape
        if len(shape) != 2 or any(x.shape != shape for x in batch.values() if x.size > 1):
            return False
    flags = [other for other in batches[0] if all(_are_flags(each[other]) for each in batches)]
    may_pad = any(each[other].any() != each[other].all() for each in batches for other in flags)
    return name not in flags and (port.tensor in padding.masks or not may_pad)


def _causal_classes(
    reference: Program, port: Port, name: str, batches: Sequence[Batch], padding: Padding
) -> int | None:
    """Return how many classes an output has, if a token reaches later positions only."""

    def real(batch: Batch) -> np.ndarray:
        flags = padding.real_positions(batch, port.tensor, batch[name].shape)
        return np.ones(batch[name].shape, bool) if flags is None else flags

    batch = max(batches, key=lambda each: real(each).sum(1).max(initial=0))
    row = int(real(batch).sum(1).argmax())
    places = np.flatnonzero(real(batch)[row])[:_SHOWN]
    if len(places) < _SHOWN:
        return None
    graph, executor = reference.graph, reference.executor
    for feeds, shown in _trials(batch, name, row, places):
        scores = []
        try:
            for each in feeds:
                (y,) = executor.run(reference.compiled, graph.feeds(each), [port.tensor])
                if len(y.shape) != 3 or y.shape[:2] != each[name].shape:
                    return None
                scores.append(executor.device.download(y)[:, shown].astype(np.float64))
        except ExplorerError:  # The model may take just one size.
            continue
        pair = np.concatenate(scores)
        with np.errstate(all="ignore"):
            before, _, after = np.nan_to_num(abs(pair[0] - pair[-1])).max(1, initial=0)
        return pair.shape[-1] if before < _NOISE * after else None
    return None


def _trials(
    batch: Batch, name: str, row: int, places: np.ndarray
) -> Iterator[tuple[list[Batch], np.ndarray]]:
    """Yield ever larger batches, whose first and last sample differ at the second of ``places``."""
    shape = batch[name].shape
    sequences = [other for other, x in batch.items() if x.shape == shape]

    def changed(given: Batch, at: int) -> Batch:
        made = dict(given)
        for other in sequences:
            if not _are_flags(batch[other]):
                x = made[other] = given[other].copy()
                # Only the numbers that occur are sure to be valid, and 0.
                x[-1, at] = 0 if x[-1, at] else batch[other].max()
        return made

    def repeated(count: int) -> Batch:
        return {**batch, **{other: batch[other][[row] * count] for other in sequences}}

    # Within one batch, a scale that is found at run time is the same for both samples.
    short = {n: x[:, places] if n in sequences else x for n, x in repeated(2).items()}
    yield [changed(short, 1)], np.arange(_SHOWN)
    if shape[0] > 1:
        yield [changed(repeated(shape[0]), places[1])], places
    else:
        yield [batch, changed(batch, places[1])], places


def _are_flags(x: np.ndarray) -> bool:
    return bool(((x == 0) | (x == 1)).all())
