"""Comparisons, boolean logic and selection."""

import numpy as np

from explorer.devices import Array, namespace
from explorer.ops.registry import op


def _predicate(name: str, function: str) -> None:
    @op(name, since=7, returns=(bool,), decides=True)
    def forward(a: Array, b: Array) -> Array:
        return getattr(namespace(a), function)(a, b)


_predicate("Equal", "equal")
_predicate("Less", "less")
_predicate("LessOrEqual", "less_equal")
_predicate("Greater", "greater")
_predicate("GreaterOrEqual", "greater_equal")
_predicate("And", "logical_and")
_predicate("Or", "logical_or")
_predicate("Xor", "logical_xor")


op("Not")(lambda x: ~x)
op("BitwiseAnd")(lambda a, b: a & b)
op("BitwiseOr")(lambda a, b: a | b)
op("BitwiseXor")(lambda a, b: a ^ b)
op("BitwiseNot")(lambda x: ~x)


@op("BitShift")
def shift(x: Array, count: Array, *, direction: str) -> Array:
    xp, bits = namespace(x), 8 * x.dtype.itemsize
    # Hardware takes the count modulo the width. ONNX shifts everything out.
    fits = (count >= 0) & (count < bits)
    count = xp.where(fits, count, bits - 1).astype(x.dtype)
    if direction == "RIGHT":
        return xp.where(fits, x >> count, x >> count >> 1).astype(x.dtype)
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    return ((x.astype(unsigned) << count.astype(unsigned)) * fits).astype(x.dtype)


@op("IsNaN", returns=(bool,), decides=True)
def is_nan(x: Array) -> Array:
    return namespace(x).isnan(x)


@op("IsInf", returns=(bool,), decides=True)
def is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    wanted = ((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive))
    return namespace(x).isinf(x) & wanted


@op("Where", returns=(1,))
def where(condition: Array, a: Array, b: Array) -> Array:
    return namespace(a).where(condition, a, b)


@where.gradient
def _(dy: Array, y: Array, condition: Array, a: Array, b: Array) -> tuple[Array, ...]:
    xp = namespace(dy)
    return None, xp.where(condition, dy, 0), xp.where(condition, 0, dy)
