"""Dividing a search's samples into those that choose a plan and those that certify it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.runtime.samples import sample_hashes

FEWEST = 12  # Samples from which a bound is taken.
_MOST_RANKED = 64  # More would cost time, and tell little more of the layers' order.
_MANY_BATCHES = 8


@dataclass(frozen=True)
class Split:
    """Flags for samples, or for batches where the outputs have no axis of samples."""

    ranking: list[np.ndarray]  # For each batch of the inputs.
    held_out: np.ndarray | None  # Over all batches of one evaluator. None if there are too few.
    evaluator: int  # Whose they are: 0 for the inputs, and 1 for the validation data.
    distinct: int  # How many different samples there are in all.


def split(evaluators: Sequence[Evaluator], one_in: int) -> Split:
    """Rank on every ``one_in``-th sample, so that both parts have each kind of sorted data."""
    inputs, *others = (_hashes(each) for each in evaluators)
    unique = list(dict.fromkeys(each for batch in inputs for each in batch))
    distinct = len({*unique, *(each for other in others for batch in other for each in batch)})

    def ranked_on(step: int) -> set[bytes]:
        step = max(step, -(-len(unique) // _MOST_RANKED))
        if len(inputs) >= _MANY_BATCHES * step // 2:  # Whole batches are quicker than parts of all.
            return {each for batch in inputs[::step] for each in batch}
        return set(unique[::step])

    options = [(ranked_on(1), 1)] * len(others) + [(ranked_on(one_in), 0)]
    for ranked, number in options:
        seen, flags = set(ranked), []
        for each in (each for batch in (inputs, *others)[number] for each in batch):
            flags.append(each not in seen)  # A repeated sample tells nothing new.
            seen.add(each)
        if sum(flags) >= FEWEST:
            return Split(_flagged(inputs, ranked), np.array(flags), number, distinct)
    return Split(_flagged(inputs, ranked_on(1)), None, 0, distinct)


def _hashes(evaluator: Evaluator) -> list[list[bytes]]:
    found = [sample_hashes(batch, evaluator.padding) for batch in evaluator.batches]
    return found if evaluator.has_samples else [[b"".join(each)] for each in found]


def _flagged(batches: Sequence[Sequence[bytes]], chosen: set[bytes]) -> list[np.ndarray]:
    return [np.array([each in chosen for each in batch]) for batch in batches]
