"""Greedy decoding with the reference, to give a decoder the input that it would really get."""

from collections.abc import Collection, Mapping

import numpy as np

from explorer.runtime.compile import compile, reference_plan
from explorer.runtime.executor import Executor

IDS, MASK = "decoder_input_ids", "decoder_attention_mask"
_LONGEST_ANSWER = 32  # Tokens.


def decoder_inputs(samples: int, length: int, start: int) -> dict[str, np.ndarray]:
    return {IDS: np.full((samples, length), start), MASK: np.ones((samples, length), np.int64)}


def greedy_answer(
    executor: Executor, batch: Mapping[str, np.ndarray], start: int, ends: Collection[int]
) -> dict[str, np.ndarray]:
    """Return the decoder's inputs under which its logits predict the answer, end token included."""
    graph = executor.graph
    compiled = compile(graph, reference_plan(graph))
    logits = next(port.tensor for port in graph.outputs if port.name == "logits")
    known = {port.tensor: batch[port.name] for port in graph.inputs if port.name not in (IDS, MASK)}
    # The encoder does not depend on the answer, so it runs once.
    varying, boundary = {IDS, MASK}, set()
    for node in graph.nodes:
        if varying.intersection(node.inputs):
            boundary |= set(node.inputs) - varying
            varying.update(node.outputs)
    fixed = sorted(boundary - {""} - graph.stored.keys())
    known |= zip(fixed, executor.run(compiled, known, fixed), strict=True)

    answer = decoder_inputs(len(next(iter(batch.values()))), 1, start)
    running = answer[MASK][:, 0] == 1
    for _ in range(_LONGEST_ANSWER - 1):
        (scores,) = executor.run(compiled, known | answer, [logits])
        chosen = executor.device.download(scores[:, -1]).argmax(-1)
        running &= ~np.isin(chosen, list(ends))
        if not running.any():
            break
        answer[IDS] = np.column_stack([answer[IDS], np.where(running, chosen, start)])
        answer[MASK] = np.column_stack([answer[MASK], running])
    return answer
