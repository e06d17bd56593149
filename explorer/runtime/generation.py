"""Greedy decoding: for a prompt, and to give a decoder the input that it would really get."""

from collections.abc import Collection, Iterator

import numpy as np

from explorer.devices import device_of
from explorer.graph.attention import DECODER_IDS
from explorer.runtime.batch_pass import Batch
from explorer.runtime.decoder import Decoder, Language
from explorer.runtime.program import Program

IDS, MASK = DECODER_IDS, "decoder_attention_mask"
_LONGEST_ANSWER = 32  # Tokens.


def decoder_inputs(samples: int, length: int, start: int) -> dict[str, np.ndarray]:
    return {IDS: np.full((samples, length), start), MASK: np.ones((samples, length), np.int64)}


def translating(batch: Batch) -> Language:
    """Return how an encoder-decoder model takes its answers to a batch."""
    fixed = {name: x for name, x in batch.items() if name not in (IDS, MASK)}
    return Language(IDS, "logits", lambda tokens: {MASK: np.ones_like(tokens)}, fixed)


def greedy_tokens(decoder: Decoder, tokens: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Yield each sequence's next token, ``count`` times."""
    for _ in range(count):
        scores = decoder.scores(tokens)
        yield (chosen := device_of(scores).download(scores.argmax(-1)))
        tokens = np.column_stack([tokens, chosen])


def greedy_answer(
    reference: Program, batch: Batch, start: int, ends: Collection[int]
) -> dict[str, np.ndarray]:
    """Return the decoder's inputs under which its logits predict the answer, end token included."""
    answer = decoder_inputs(len(next(iter(batch.values()))), 1, start)
    running = answer[MASK][:, 0] == 1
    decoder = Decoder(reference, translating(batch), _LONGEST_ANSWER)
    decoder.check(len(running))
    for chosen in greedy_tokens(decoder, answer[IDS], _LONGEST_ANSWER - 1):
        running &= ~np.isin(chosen, list(ends))
        if not running.any():
            break
        answer[IDS] = np.column_stack([answer[IDS], np.where(running, chosen, start)])
        answer[MASK] = np.column_stack([answer[MASK], running])
    return answer
