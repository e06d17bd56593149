"""Telling which plans are worth a run, where a model has so few outputs that signs matter.

There, a plan's drift is far from smooth in its size: the layers' errors add up or cancel. Each
output has had a probe of its own, so the sum can be predicted.
"""

from collections.abc import Sequence

import numpy as np

from explorer.analysis.search.choices import Choices, Picks
from explorer.analysis.search.knapsack import Knapsack
from explorer.analysis.sensitivities.estimates import Estimates

_LADDERS = 32
_DISORDER = 0.4  # The spread of the logarithm by which each ladder misjudges the squared errors.
# If no errors cancelled, a plan could drift this many times its budget. More would fit the inputs
# at hand ever better, and other inputs ever worse.
_MOST_CANCELLING = 2


def likely_plans(
    choices: Choices, knapsack: Knapsack, totals: Estimates, names: Sequence[str], limit: float
) -> list[tuple[float, Picks]]:
    """Return the predicted drift and the picks of plans within a limit, the smallest first."""
    moves = [
        [
            totals.signed(
                (path, names.index(name)) for path in group.layers for name in option.names
            )
            for option in group.options
        ]
        for group in choices.groups
    ]
    found: dict[tuple[int, ...], float] = {}
    previous = np.zeros(len(moves), int)
    total = sum((each[0] for each in moves), totals.signed(()))
    for picks in knapsack.ladders((_MOST_CANCELLING * limit) ** 2, _LADDERS, _DISORDER):
        for place in np.flatnonzero(previous != picks).tolist():
            total += moves[place][picks[place]] - moves[place][previous[place]]
        previous = np.array(picks)
        if (drift := totals.drift_of(total)) <= limit:
            found[tuple(picks)] = drift
    return [(found[picks], picks) for picks in sorted(found, key=knapsack.bytes)]
