"""Arithmetic and the elementary functions, element by element."""

import functools
import math

from explorer.devices import Array, device_of, namespace
from explorer.devices.fusion import Formula
from explorer.ops.helpers import fuse_as, pointwise
from explorer.ops.registry import Function, op

pointwise("Neg", lambda xp, x: -x, lambda xp, x, y: -1, "negate")
pointwise("Abs", lambda xp, x: xp.abs(x), lambda xp, x, y: xp.sign(x))
pointwise("Sign", lambda xp, x: xp.sign(x), lambda xp, x, y: 0)
pointwise("Floor", lambda xp, x: xp.floor(x), lambda xp, x, y: 0)
pointwise("Ceil", lambda xp, x: xp.ceil(x), lambda xp, x, y: 0)
pointwise("Round", lambda xp, x: xp.rint(x), lambda xp, x, y: 0)
pointwise("Reciprocal", lambda xp, x: 1 / x, lambda xp, x, y: -y * y, "reciprocal")
pointwise("Sqrt", lambda xp, x: xp.sqrt(x), lambda xp, x, y: 0.5 / y, "root")
pointwise("Exp", lambda xp, x: xp.exp(x), lambda xp, x, y: y)
pointwise("Log", lambda xp, x: xp.log(x), lambda xp, x, y: 1 / x)
pointwise("Expm1", lambda xp, x: xp.expm1(x), lambda xp, x, y: xp.exp(x))
pointwise("Log1p", lambda xp, x: xp.log1p(x), lambda xp, x, y: 1 / (1 + x))
pointwise("Sin", lambda xp, x: xp.sin(x), lambda xp, x, y: xp.cos(x))
pointwise("Cos", lambda xp, x: xp.cos(x), lambda xp, x, y: -xp.sin(x))
pointwise("Tan", lambda xp, x: xp.tan(x), lambda xp, x, y: 1 + y * y)
pointwise("Asin", lambda xp, x: xp.arcsin(x), lambda xp, x, y: 1 / xp.sqrt(1 - x * x))
pointwise("Acos", lambda xp, x: xp.arccos(x), lambda xp, x, y: -1 / xp.sqrt(1 - x * x))
pointwise("Atan", lambda xp, x: xp.arctan(x), lambda xp, x, y: 1 / (1 + x * x))
pointwise("Sinh", lambda xp, x: xp.sinh(x), lambda xp, x, y: xp.cosh(x))
pointwise("Cosh", lambda xp, x: xp.cosh(x), lambda xp, x, y: xp.sinh(x))
pointwise("Tanh", lambda xp, x: xp.tanh(x), lambda xp, x, y: 1 - y * y)
pointwise("Asinh", lambda xp, x: xp.arcsinh(x), lambda xp, x, y: 1 / xp.sqrt(x * x + 1))
pointwise("Acosh", lambda xp, x: xp.arccosh(x), lambda xp, x, y: 1 / xp.sqrt(x * x - 1))
pointwise("Atanh", lambda xp, x: xp.arctanh(x), lambda xp, x, y: 1 / (1 - x * x))
pointwise(
    "Erf",
    lambda xp, x: device_of(x).erf(x),
    lambda xp, x, y: 2 / math.sqrt(math.pi) * xp.exp(-x * x),
    "erf",
)


def _binary(name: str, formula: str, forward: Function, backward: Function) -> None:
    operator = op(name, since=7)(forward)
    operator.gradient(backward)
    fuse_as(operator, formula)


_binary("Add", "add", lambda a, b: a + b, lambda dy, y, a, b: (dy, dy))
_binary("Sub", "subtract", lambda a, b: a - b, lambda dy, y, a, b: (dy, -dy))
_binary("Mul", "multiply", lambda a, b: a * b, lambda dy, y, a, b: (dy * b, dy * a))


@op("Div", since=7)
def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    # ONNX rounds an integer quotient towards zero, and Python towards minus infinity.
    return (a - namespace(a).fmod(a, b)) // b


@divide.gradient
def _(dy: Array, y: Array, a: Array, b: Array) -> tuple[Array, ...]:
    return dy / b, -dy * y / b


@op("Pow", since=7)
def power(x: Array, exponent: Array) -> Array:
    if x.dtype.kind == "f":
        return x ** exponent.astype(x.dtype, copy=False)
    return (x**exponent).astype(x.dtype)


@power.gradient
def _(dy: Array, y: Array, x: Array, exponent: Array) -> tuple[Array, ...]:
    xp = namespace(x)
    exponent = exponent.astype(x.dtype, copy=False)
    # Both limits at x = 0 are 0, where the plain formulas give NaN.
    lowered = xp.where(exponent == 0, exponent, exponent - 1)
    return dy * exponent * x**lowered, dy * y * xp.log(x + (x == 0))


fuse_as(divide, "divide")
fuse_as(power, "power")


@op("Mod")
def modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    xp = namespace(a)
    rest = xp.fmod(a, b)
    # Not `a % b`, which CuPy computes from a rounded quotient.
    return rest if fmod else xp.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@modulo.gradient
def _(dy: Array, y: Array, a: Array, b: Array) -> tuple[Array, ...]:
    return dy, -dy * namespace(a).rint((a - y) / b)


@op("Sum")
def total(first: Array, *others: Array) -> Array:
    return sum(others, first)


@total.gradient
def _(dy: Array, y: Array, *terms: Array) -> tuple[Array, ...]:
    return (dy,) * len(terms)


@op("Mean")
def mean(first: Array, *others: Array) -> Array:
    return sum(others, first) / (1 + len(others))


@mean.gradient
def _(dy: Array, y: Array, *terms: Array) -> tuple[Array, ...]:
    return (dy / len(terms),) * len(terms)


@op("Max")
def maximum(first: Array, *others: Array) -> Array:
    return functools.reduce(namespace(first).maximum, others, first)


@op("Min")
def minimum(first: Array, *others: Array) -> Array:
    return functools.reduce(namespace(first).minimum, others, first)


@maximum.gradient
@minimum.gradient
def _(dy: Array, y: Array, *candidates: Array) -> tuple[Array, ...]:
    # In a tie, the first input takes the whole gradient.
    gradients = []
    for candidate in candidates:
        gradients.append(dy * (candidate == y))
        dy = dy * (candidate != y)
    return tuple(gradients)


@op("Clip")
def clip(x: Array, min: Array = None, max: Array = None) -> Array:
    xp = namespace(x)
    x = x if min is None else xp.maximum(x, min)
    return x if max is None else xp.minimum(x, max)


@clip.fusion
def _(x: Array, min: Array = None, max: Array = None) -> Formula | None:
    # Before opset 11 the limits are attributes, and so plain numbers.
    are_tensors = hasattr(min, "shape") and hasattr(max, "shape")
    return Formula.of("clip", x, min, max) if are_tensors else None


@clip.gradient
def _(dy: Array, y: Array, x: Array, min: Array = None, max: Array = None) -> tuple[Array, ...]:
    return (
        dy * (x == y),
        None if min is None else dy * (x < y),
        None if max is None else dy * (x > y),
    )
