"""Batches for a causal language model, whose long texts are cut into windows."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from explorer.importers.data import limits
from explorer.importers.data.binding import Given
from explorer.importers.data.encoding import TEXTS_PER_BATCH
from explorer.importers.data.preprocessing import CausalEncoder, Features, Prepared

WINDOW = 512  # Tokens, also of a batch. Their logits take 100 MB for a vocabulary of 49,000.
_PARAGRAPH, _WRAPPED = 300, 40  # The fewest characters of a line that is one, or is part of one.
_OPEN_END = re.compile(r"[\w,;]$")

Tokens = list[int]


def window_of(encoder: CausalEncoder) -> int:
    return min(WINDOW, encoder.limit or WINDOW)


def is_running_text(lines: Sequence[str]) -> bool:
    """Tell prose or code from a list that has a sample on each line."""
    texts = [line.strip() for line in lines]
    if sum(map(len, lines)) + len(lines) > limits.MAX_CHARACTERS:
        return False
    if 2 * sum(len(text) for text in texts if len(text) >= _PARAGRAPH) > sum(map(len, texts)):
        return True
    blocks = [list(run) for is_filled, run in itertools.groupby(texts, bool) if is_filled]
    pairs = [pair for block in blocks for pair in itertools.pairwise(block)]
    wrapped = sum(
        len(a) >= _WRAPPED and bool(_OPEN_END.search(a)) and b[0].islower() for a, b in pairs
    )
    # Prompts in lower case look wrapped too, but have no sentence that ends within a line.
    has_sentences = any(re.search(r"[.!?] +[A-Z]", text) for text in texts)
    is_wrapped = has_sentences and 4 * wrapped > len(pairs)
    return is_wrapped or sum(len(block) > 1 for block in blocks) > 2


def token_batches(
    sequences: Sequence[Tokens], encoder: CausalEncoder, notes: list[str]
) -> list[Given]:
    """Return batches that hold every token, and note what was cut."""
    window, start = window_of(encoder), encoder.start
    rows = [row for tokens in sequences for row in _cut(tokens, window, start)]
    if long := [tokens for tokens in sequences if len(tokens) > window]:
        subject = "The text" if len(sequences) == 1 else f"{len(long):,} of the texts"
        count = len(rows) - len(sequences) + len(long)
        notes.append(
            f"{subject}, of {sum(map(len, long)):,} tokens, {'was' if len(long) == 1 else 'were'} "
            f"cut into {count:,} windows of at most {window:,}. Each is a sample, and sees nothing "
            "of the one before. For another length, pass arrays of token ids."
        )
    return limits.collected(_batch(group, encoder) for group in _grouped(rows))


def _cut(tokens: Tokens, window: int, start: Tokens) -> list[Tokens]:
    """Cut without overlap. Each window begins as the text does, if that is with ``start``."""
    if len(tokens) <= window:
        return [tokens]
    start = start if tokens[: len(start)] == start and len(start) < window else []
    edges = [*range(len(start), len(tokens), window - len(start)), len(tokens)]
    if not start and edges[-1] - edges[-2] == 1 and window > 2:
        edges[-2] -= 1  # A graph that was traced for sequences may not hold for one token.
    return [start + tokens[a:b] for a, b in itertools.pairwise(edges)]


def _grouped(rows: Sequence[Tokens]) -> Iterator[list[Tokens]]:
    group: list[Tokens] = []
    for row in rows:
        padded = max(map(len, [row, *group])) * (len(group) + 1)
        if group and (padded > WINDOW or len(group) == TEXTS_PER_BATCH):
            yield group
            group = []
        group.append(row)
    yield group


def _batch(rows: Sequence[Tokens], encoder: CausalEncoder) -> Given:
    batch = Prepared(encoder.padded(rows))
    batch.at_length = functools.partial(_at_length, rows, encoder)
    return batch


def _at_length(rows: Sequence[Tokens], encoder: CausalEncoder, length: int) -> Features:
    start = encoder.start
    return encoder.padded([each for row in rows for each in _cut(row, length, start)], length)
