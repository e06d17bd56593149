"""Giving an encoder-decoder model its own greedy answers, also once it has been exported."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from explorer.devices import Device
from explorer.graph.graph import Graph
from explorer.importers.data.binding import Given, bind_batches
from explorer.importers.data.size_conditions import traced_inputs
from explorer.progress import progress
from explorer.runtime.batch_pass import Batch
from explorer.runtime.compile import compile, reference_plan
from explorer.runtime.executor import Executor
from explorer.runtime.generation import IDS, MASK, greedy_answer
from explorer.runtime.program import Program

NOTE = "The decoder is fed the reference's own greedy answers"
_START, _ENDS = "%decoder_start_token_id", "%eos_token_id"


def with_tokens(graph: Graph, start: int, ends: Sequence[int]) -> Graph:
    """Keep the tokens that start and end an answer among the constants, which exports hold."""
    tokens = {_START: np.array(start, np.int64), _ENDS: np.array(ends, np.int64)}
    return replace(graph, constants={**graph.constants, **tokens})


def has_decoder(graph: Graph) -> bool:
    return _START in graph.stored


def tokens_of(graph: Graph) -> tuple[int, list[int]]:
    return int(graph.stored[_START]), graph.stored[_ENDS].tolist()


def bound_with_answers(
    graph: Graph, given: Sequence[Given], device: Device
) -> tuple[list[Batch], bool]:
    """Bind batches, supplying what the decoder lacks. Say whether that was the answers."""
    ports = traced_inputs(graph)
    names = [port.name for port in ports]
    first = given[0]
    present = set(first) if isinstance(first, dict) else set(names[: len(first)])
    lacking = {IDS, MASK}.intersection(names) - present if IDS in names else set()
    decodes = lacking == {IDS, MASK} and has_decoder(graph)
    if not decodes and lacking != {MASK}:
        return list(bind_batches(given, ports)), False
    batches = bind_batches(given, [port for port in ports if port.name not in lacking])
    if not decodes:
        return list(bind_batches([with_decoder_mask(b) for b in batches], ports)), False
    reference = Program(Executor(graph, device), compile(graph, reference_plan(graph)))
    (start, ends), answered = tokens_of(graph), []
    with progress("Decoding") as announce:
        for number, batch in enumerate(batches, 1):
            announce(f"batch {number} of {len(batches)}")
            answered.append({**batch, **greedy_answer(reference, batch, start, ends)})
    return list(bind_batches(answered, ports)), True


def with_decoder_mask(batch: Batch) -> dict[str, np.ndarray]:
    """Add a decoder's mask of ones, so that the encoder's is not taken for it."""
    return {**batch, MASK: batch.get(MASK, np.ones(batch[IDS].shape, np.int64))}
