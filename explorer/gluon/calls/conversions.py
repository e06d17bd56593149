"""Choosing each call's dtype. The caller's inputs must match it, and other operands get a Cast."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
# Their results are fractions, whatever their operands are.
_FRACTIONAL = frozenset(
    """arccos arccosh arcsin arcsinh arctan arctanh cos cosh erf exp expm1 log log10 log1p log2
    reciprocal rsqrt sigmoid sin sinh softsign sqrt tan tanh hard_sigmoid smooth_l1 mean norm
    softmax log_softmax Activation LeakyReLU Pooling Pooling_v1 LRN L2Normalization
    SoftmaxActivation SoftmaxOutput LogisticRegressionOutput _linalg_gelqf _linalg_gemm2
    _contrib_div_sqrt_dim _contrib_AdaptiveAvgPooling2D _contrib_BilinearResize2D""".split()
)
_COUNTING = frozenset("sum add_n dot batch_dot broadcast_add broadcast_sub negative".split())
_OPERANDS = ("scalar", "a_min", "a_max", "constant_value", "value")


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


def integer_casts(
    translation: Translation, inputs: Sequence[BaseTensor], attributes: Mapping[str, Any]
) -> dict[int, np.dtype[Any]]:
    """Return the dtype that each integer or boolean operand must be cast to. Indices never are."""
    if translation.name in CASTS or all(format_of(x.dtype) for x in inputs):
        return {}
    # Roles are only worked out for floats, so the question is asked as if all were.
    direct = [x._parameter is not None for x in inputs]
    usage = usage_of(translation, attributes, [FLOAT32.dtype] * len(inputs), direct)
    integers = {slot: inputs[slot] for slot in usage.data if not format_of(inputs[slot].dtype)}
    if not integers:
        return {}
    floats = {slot: fmt for slot in usage.data if (fmt := format_of(inputs[slot].dtype))}
    if weights := [fmt for slot, fmt in floats.items() if inputs[slot]._weights]:
        for x in integers.values():
            check_input(x, widest(weights), translation.name)
    if floats:
        return dict.fromkeys(integers, widest(weights or floats.values()).dtype)
    common = np.result_type(*(x.dtype for x in integers.values()))
    if _needs_floats(translation.name, attributes, common):
        common = FLOAT32.dtype
    return {slot: common for slot, x in integers.items() if x.dtype != common}


def _needs_floats(op: str, attributes: Mapping[str, Any], dtype: np.dtype[Any]) -> bool:
    numbers = [float(attributes[key]) for key in _OPERANDS if key in attributes]
    if op in _FRACTIONAL or not all(number.is_integer() for number in numbers):
        return True
    if dtype.kind == "b":
        return op in _COUNTING or bool(numbers)
    return any(not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max for number in numbers)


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
