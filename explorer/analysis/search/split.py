"""Dividing a search's samples into those that choose a plan and those that certify it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.runtime.batch_pass import Batch
from explorer.runtime.samples import sample_hashes

FEWEST = 12  # Samples from which a bound is taken.
_MOST_RANKED = 64  # More would cost time, and tell little more of the layers' order.
_MANY_BATCHES = 8
_ROOM = 1.5  # Beyond the range of one sample, as a share of it.

Hashes = list[list[bytes]]  # Of each batch's samples.


@dataclass(frozen=True)
class Split:
    """Flags for samples, or for batches where the outputs have no axis of samples."""

    ranking: list[np.ndarray]  # For each batch of the inputs.
    held_out: np.ndarray | None  # Over all batches of one evaluator. None if there are too few.
    evaluator: int  # Whose they are: 0 for the inputs, and 1 for the validation data.
    distinct: int  # How many different samples there are in all.
    ranging: Sequence[Batch] | None = None  # The data for ranges, unless the usual ones will do.
    room: float = 1  # How many times wider than its values they are, since further ones clip.


def split(evaluators: Sequence[Evaluator], calibration: Sequence[Batch]) -> Split:
    """``calibration`` is the data for ranges, if plans have any. It may repeat the inputs.

    Ranges from the samples that certify a plan would clip none of their values.
    """
    hashes = [_hashes(each, each.batches) for each in evaluators]
    inputs, ranges_from = hashes[0], _hashes(evaluators[0], calibration)
    distinct, ranged = len(_all(*itertools.chain(*hashes))), _all(*ranges_from)
    # If ranges must come from the ranking samples, those get as large a share as can be spared.
    is_shared = 2 * len(ranged - _all(*inputs)) < len(ranged & _all(*inputs))
    options = [(1, 1)] * (len(hashes) - 1) + [(x, 0) for x in ((2, 3, 4) if is_shared else (4,))]
    for one_in, number in options:
        ranked = _ranked(inputs, one_in)
        held = _all(*hashes[number]) - ranked
        if len(held - ranged) >= max(FEWEST, len(held) / 2):
            held -= ranged
        if len(held) < FEWEST or (ranged and ranged <= held):
            continue
        found = Split(
            _flagged(inputs, ranked), _first_of_each(hashes[number], held), number, distinct
        )
        if ranged.isdisjoint(held):
            return found
        ranging = evaluators[0].samples_of(calibration, _flagged(ranges_from, ranged - held))
        return replace(found, ranging=ranging, room=_room(len(ranged - held)))
    found = Split(_flagged(inputs, _ranked(inputs, 1)), None, 0, distinct)
    # The margin is for rounding. No sample can show what further ones would lose to clipping.
    return replace(found, ranging=calibration, room=_room(len(ranged))) if is_shared else found


def _room(samples: int) -> float:
    return 1 + _ROOM / math.sqrt(samples)


def _ranked(inputs: Hashes, one_in: int) -> set[bytes]:
    """Take every ``one_in``-th sample, so that both parts have each kind of sorted data."""
    unique = list(dict.fromkeys(itertools.chain(*inputs)))
    step = max(one_in, -(-len(unique) // _MOST_RANKED))
    if len(inputs) >= _MANY_BATCHES * step // 2:  # Whole batches are quicker than parts of all.
        return _all(*inputs[::step])
    return set(unique[::step])


def _first_of_each(batches: Hashes, chosen: set[bytes]) -> np.ndarray:
    """Flag each chosen sample once: a repeat tells nothing new."""
    left, flags = set(chosen), []
    for each in itertools.chain(*batches):
        flags.append(each in left)
        left.discard(each)
    return np.array(flags)


def _hashes(evaluator: Evaluator, batches: Sequence[Batch]) -> Hashes:
    found = [sample_hashes(batch, evaluator.padding) for batch in batches]
    return found if evaluator.has_samples else [[b"".join(each)] for each in found]


def _all(*batches: list[bytes]) -> set[bytes]:
    return set().union(*batches)


def _flagged(batches: Hashes, chosen: set[bytes]) -> list[np.ndarray]:
    return [np.array([each in chosen for each in batch]) for batch in batches]
