"""Choosing each call's dtype. The caller's inputs must match it, and other operands get a Cast."""

from collections.abc import Mapping, Sequence
from typing import Any

from explorer.errors import DtypeError
from explorer.formats.floats import FLOAT32, FLOAT64, FloatFormat, format_of, widest
from explorer.gluon.mxnet.operators import Translation
from explorer.gluon.mxnet.usage import Usage, usage_of
from explorer.gluon.state import STATE
from explorer.gluon.tensors.base import (
    BaseTensor,
    InputCheck,
)

CASTS = ("Cast", "amp_cast", "amp_multicast")


class InputDtypeError(DtypeError):
    def __init__(self, message: str, checks: Sequence[InputCheck], expected: FloatFormat) -> None:
        super().__init__(message)
        self.positions = [check.position for check in checks]
        self.expected = expected


def formats_for(
    translation: Translation, inputs: Sequence[BaseTensor], attributes: Mapping[str, Any]
) -> dict[int, FloatFormat]:
    """Return the format that each input must be cast to, if it is in another."""
    if translation.name in CASTS:
        return {}
    scope = STATE.scope
    formats = {slot: fmt for slot, x in enumerate(inputs) if (fmt := format_of(x.dtype))}
    if len(set(formats.values())) < 2 and not (scope and scope.plan):
        if translation.name != "BatchNorm" and any(x._weights for x in inputs):
            accept(inputs)
        return {}

    dtypes, direct = [x.dtype for x in inputs], [x._parameter is not None for x in inputs]
    usage = usage_of(translation, attributes, dtypes, direct)
    if not usage.data:
        return {}
    planned = scope.next_format(usage.layer) if scope and usage.layer else None
    fmt, is_its_own = _decide(usage, inputs, formats, planned)
    changes = {slot: to for slot, to in usage.formats(fmt).items() if to is not formats[slot]}
    if is_its_own:
        for slot in changes:
            check_input(inputs[slot], fmt, translation.name)
        accept([inputs[slot] for slot in usage.data])
    return changes


def check_input(x: BaseTensor, expected: FloatFormat, op: str) -> None:
    """Refuse to convert ``x`` for a layer, if it is still in the dtype that the caller gave it."""
    if waiting := [check for check in x._checks if not check.accepted]:
        layer = (STATE.scope.inner or STATE.scope.block.name) if STATE.scope else op
        other_way = f", or call net.cast('{x.dtype}')" if format_of(x.dtype) else ""
        raise InputDtypeError(
            f"The input is {x.dtype}, but its first layer, {layer}, is {expected}. "
            f"Nothing is cast implicitly: pass x.astype('{expected}'){other_way}.",
            waiting,
            expected,
        )


def _decide(
    usage: Usage,
    inputs: Sequence[BaseTensor],
    formats: Mapping[int, FloatFormat],
    planned: FloatFormat | None,
) -> tuple[FloatFormat, bool]:
    """Return a call's format, and whether that is its own rather than its data's."""
    owners = {slot: owner for slot in usage.data if (owner := inputs[slot]._weights)}
    # A parameter that was cast after the plan was applied overrules it.
    if planned and all(owner._follows_plan for owner in owners.values()):
        return planned, True
    if weights := {
        formats[slot]: owner for slot, owner in owners.items() if slot not in usage.wide
    }:
        if len(weights) > 1:
            both = " but ".join(f"{owner.name} is {fmt}" for fmt, owner in weights.items())
            raise DtypeError(f"One operator's parameters differ: {both}. Cast their whole Block.")
        return next(iter(weights)), True
    data = [slot for slot in usage.data if slot not in usage.wide]
    typed = [slot for slot in data if not inputs[slot]._untyped]
    arriving = widest(formats[slot] for slot in typed or data)
    if not usage.wide:
        return arriving, False
    # BatchNorm's float32 parameters go with any data but float64.
    statistics = widest(formats[slot] for slot in usage.wide)
    if FLOAT64 in (statistics, arriving):
        return widest((statistics, FLOAT32)), True
    return arriving, False


def accept(inputs: Sequence[BaseTensor]) -> None:
    """Mark the caller's inputs behind these tensors as checked, so later layers may cast them."""
    for x in inputs:
        for check in x._checks:
            check.accepted = True
