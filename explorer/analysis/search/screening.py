"""Telling which plans are worth a run, where a model has so few outputs that signs matter.

There, a plan's error is far from smooth in its size: the layers' errors add up or cancel. Each
output has had a probe of its own, so the sum can be predicted.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from explorer.analysis.search.choices import Choices, Picks
from explorer.analysis.search.knapsack import Descent, Knapsack, Step, taken
from explorer.analysis.sensitivity.estimates import Estimates

_DESCENTS = 32
_DISORDER = 0.4  # The spread of the logarithm by which each descent misjudges the squared errors.
# If no errors cancelled, a plan could error this many times its budget. More would fit the inputs
# at hand ever better, and other inputs ever worse.
_MOST_CANCELLING = 2


class Likely(NamedTuple):
    """A plan, as a number of steps along a descent."""

    error: float
    bytes: int
    descent: Descent
    steps: int

    @property
    def picks(self) -> Picks:
        return taken(self.descent[0], self.descent[1][: self.steps])


def likely_plans(
    choices: Choices, knapsack: Knapsack, totals: Estimates, names: Sequence[str], limit: float
) -> list[Likely]:
    """Return the plans whose predicted error is within a limit, the smallest first."""
    projections = [
        [
            totals.signed(
                (path, names.index(name)) for path in group.layers for name in option.names
            )
            for option in group.options
        ]
        for group in choices.groups
    ]
    sizes = [[option.bytes for option in group.options] for group in choices.groups]
    found: dict[int, Likely] = {}  # By a hash of the picks, which each step updates.
    for start, steps in knapsack.descents((_MOST_CANCELLING * limit) ** 2, _DESCENTS, _DISORDER):
        picks = list(start)
        total = sum(
            (projections[place][pick] for place, pick in enumerate(picks)), totals.signed(())
        )
        size, key = knapsack.bytes(picks), sum(map(_hashed, enumerate(picks)))
        for count in range(len(steps) + 1):
            if count:
                place, pick = steps[count - 1]
                before, picks[place] = picks[place], pick
                total += projections[place][pick] - projections[place][before]
                size += sizes[place][pick] - sizes[place][before]
                key += _hashed((place, pick)) - _hashed((place, before))
            if (error := totals.error_of(total)) <= limit:
                found[key] = Likely(error, size, (start, steps), count)
    return sorted(found.values(), key=lambda each: each.bytes)


@functools.lru_cache(maxsize=2**16)
def _hashed(step: Step) -> int:
    return int.from_bytes(hashlib.blake2b(repr(step).encode(), digest_size=8).digest())
