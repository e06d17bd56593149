"""The order in which plans are tested, which is fixed before any of them is.

Testing plans until one passes would find one that passes by luck. So there are a few chains of
plans, each from safe to bold and with a share of the risk, and a chain stops at its first failure.
The chance that any bad plan passes is then at most the sum of the shares. This is fixed-sequence
testing, with Bonferroni's correction between the chains.
"""

from collections.abc import Callable
from typing import NamedTuple


class Chain(NamedTuple):
    share: float  # Of the risk.
    errors: tuple[float, ...]  # Its plans' expected errors, as multiples of a scale.


def _chain(share: float, start: float, stop: float, count: int) -> Chain:
    return Chain(share, tuple(start * (stop / start) ** (step / count) for step in range(count)))


SMALLEST_SHARE = 0.04  # For the smallest plan of all, which is tried first.
# From the boldest. The scale is the limit of error.
AROUND_A_LIMIT = (
    Chain(0.2, (0.85, 0.93, 1.02, 1.15, 1.35, 1.65, 2.05)),
    _chain(0.36, 0.55, 0.85, 4),
    _chain(0.25, 0.3, 0.55, 4),
    _chain(0.1, 0.12, 0.3, 3),
    _chain(0.05, 0.03, 0.12, 2),
)
# For a drop of accuracy or a metric, nothing tells where to look. The scale is the largest error.
OVER_ALL_ERRORS = tuple(_chain(0.192, 4.0 ** -(n + 1), 4.0**-n, 3) for n in range(5))
_FOR_OTHER_LIMITS = 0.4  # Of the risk.


def under_several_limits(largest: float) -> tuple[Chain, ...]:
    """Look around one limit, and then over all errors below, since another may be far stricter.

    The scale is that limit, and ``largest`` is the error of the smallest plan.
    """
    around = (x._replace(share=x.share * (1 - _FOR_OTHER_LIMITS)) for x in AROUND_A_LIMIT)
    top = min(largest, AROUND_A_LIMIT[-1].errors[0])
    below = (
        Chain(x.share * _FOR_OTHER_LIMITS, tuple(top * error for error in x.errors))
        for x in OVER_ALL_ERRORS
    )
    return (*around, *below)


def passing(
    chains: tuple[Chain, ...], passes: Callable[[float, float], bool]
) -> list[tuple[float, float]]:
    """Return the errors that pass in the boldest chain that has any, each with its share."""
    for share, errors in chains:
        found = []
        for error in errors:
            if not passes(error, share):
                break
            found.append((error, share))
        if found:
            return found
    return []
