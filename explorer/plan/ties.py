"""Keeping a weight that several layers share in one format."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from explorer.plan.plan import Plan
from explorer.plan.precision import Precision


class Tie(NamedTuple):
    """Layers that share weight matrices. Most are in both sets."""

    readers: frozenset[str]  # Their dtype holds a matrix that has no narrow format.
    narrowers: frozenset[str]  # Their format for weights applies to one.


def carried(
    before: Plan,
    plan: Plan,
    ties: Sequence[Tie],
    named: Collection[str],
    kept: Collection[str] = (),
) -> Plan:
    """Pass on the format that the ``named`` layers gave a shared weight, but not to the ``kept``.

    A narrow format leaves the other layers their dtypes. Without one, the dtype is the format.
    """
    named, changes = set(named).difference(kept), dict[str, Precision]()
    for tie in ties:
        layers = tie.readers | tie.narrowers
        leaders = layers & named
        if all(_held(before, tie, path) == _held(plan, tie, path) for path in leaders):
            continue
        narrow = {plan[path].weights for path in leaders & tie.narrowers}
        dtypes = set() if any(narrow) else {plan[path].dtype for path in leaders & tie.readers}
        if len(narrow) > 1 or len(dtypes) > 1:
            continue
        for path in sorted(layers.difference(named, kept)):
            own = plan[path]
            dtype = next(iter(dtypes), own.dtype) if path in tie.readers else own.dtype
            weights = next(iter(narrow), own.weights) if path in tie.narrowers else own.weights
            if (wanted := Precision(dtype, weights, own.inputs)) != own:
                changes[path] = wanted
    # As with any change, only another dtype ends an upcast.
    return plan.updated(Plan(changes, upcasts=plan.upcasts)) if changes else plan


def _held(plan: Plan, tie: Tie, path: str) -> object:
    own = plan[path]
    return (own.weights if path in tie.narrowers else None) or own.dtype
