"""Activation functions and the softmax family."""

import functools
import math
from typing import Any

from explorer.devices import Array, device_of, namespace
from explorer.devices.fusion import Formula
from explorer.ops.helpers import pointwise, positive_axis
from explorer.ops.registry import Operator, op

_SELU_ALPHA = 1.6732632423543772
_SELU_GAMMA = 1.0507009873554805
_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def sigmoid(x: Array) -> Array:
    return 1 / (1 + namespace(x).exp(-x))


def _softplus(x: Array) -> Array:
    xp = namespace(x)
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def _mish_slope(xp: Any, x: Array, y: Array) -> Array:
    gate = xp.tanh(_softplus(x))
    return gate + x * (1 - gate * gate) * sigmoid(x)


pointwise("Relu", lambda xp, x: xp.maximum(x, 0), lambda xp, x, y: x > 0, "relu")
pointwise("Sigmoid", lambda xp, x: sigmoid(x), lambda xp, x, y: y * (1 - y), "sigmoid")
pointwise("Softplus", lambda xp, x: _softplus(x), lambda xp, x, y: sigmoid(x))
pointwise("Softsign", lambda xp, x: x / (1 + xp.abs(x)), lambda xp, x, y: (1 + xp.abs(x)) ** -2)
pointwise("Mish", lambda xp, x: x * xp.tanh(_softplus(x)), _mish_slope)


@op("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    xp = namespace(x)
    return xp.minimum(xp.maximum(alpha * x + beta, 0), 1)


@hard_sigmoid.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> tuple[Array]:
    return (dy * alpha * ((y > 0) & (y < 1)),)


pointwise(
    "HardSwish",
    lambda xp, x: x * hard_sigmoid(x, alpha=1 / 6),
    lambda xp, x, y: xp.where(xp.abs(x) < 3, x / 3 + 0.5, x > 0),
    "hard_swish",
)


@op("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return namespace(x).where(x > 0, x, alpha * x)


@leaky_relu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> tuple[Array]:
    return (namespace(x).where(x > 0, dy, alpha * dy),)


@op("PRelu", since=7)
def parametric_relu(x: Array, slope: Array) -> Array:
    return namespace(x).where(x > 0, x, slope * x)


@parametric_relu.gradient
def _(dy: Array, y: Array, x: Array, slope: Array) -> tuple[Array, ...]:
    xp = namespace(x)
    return xp.where(x > 0, dy, slope * dy), dy * xp.minimum(x, 0)


@op("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    xp = namespace(x)
    return xp.where(x > 0, x, alpha * xp.expm1(x))


@elu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> tuple[Array]:
    xp = namespace(x)
    return (xp.where(x > 0, dy, dy * alpha * xp.exp(x)),)


@op("Selu")
def selu(x: Array, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Array:
    return gamma * elu(x, alpha=alpha)


@selu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float, gamma: float) -> tuple[Array]:
    xp = namespace(x)
    return (gamma * xp.where(x > 0, dy, dy * alpha * xp.exp(x)),)


@op("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    xp = namespace(x)
    return xp.where(x > 0, x, alpha * xp.expm1(x / alpha))


@celu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> tuple[Array]:
    xp = namespace(x)
    return (xp.where(x > 0, dy, dy * xp.exp(x / alpha)),)


@op("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return namespace(x).where(x <= alpha, 0, x)


@thresholded_relu.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> tuple[Array]:
    return (dy * (x > alpha),)


@op("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@swish.fusion
def _(x: Array, *, alpha: float) -> Formula:
    return Formula.of("swish", x, constant=alpha)


@swish.gradient
def _(dy: Array, y: Array, x: Array, *, alpha: float) -> tuple[Array]:
    gate = sigmoid(alpha * x)
    return (dy * gate * (1 + alpha * x * (1 - gate)),)


def _gelu_gate(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return 0.5 + 0.5 * namespace(x).tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x * x * x))
    return 0.5 + 0.5 * device_of(x).erf(x * math.sqrt(0.5))


@op("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return x * _gelu_gate(x, approximate)


@gelu.fusion
def _(x: Array, *, approximate: str) -> Formula:
    return Formula.of("gelu_tanh" if approximate == "tanh" else "gelu", x)


@gelu.gradient
def _(dy: Array, y: Array, x: Array, *, approximate: str) -> tuple[Array]:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 2 * gate * (1 - gate) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        slope = namespace(x).exp(-x * x / 2) / math.sqrt(2 * math.pi)
    return (dy * (gate + x * slope),)


@op("SwiGLU")
def swiglu(gate: Array, x: Array, *, alpha: float = 1.0) -> Array:
    return swish(gate, alpha=alpha) * x


@op("GeGLU")
def geglu(gate: Array, x: Array, *, approximate: str = "none") -> Array:
    return gelu(gate, approximate=approximate) * x


def _gated_gradient(
    activation: Any, dy: Array, y: Array, gate: Array, x: Array, **attributes: Any
) -> tuple[Array, ...]:
    opened = activation(gate, **attributes)
    return *activation.backward(dy * x, opened, gate, **attributes), dy * opened


swiglu.gradient(functools.partial(_gated_gradient, swish))
geglu.gradient(functools.partial(_gated_gradient, gelu))


@op("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    xp = namespace(x)
    return xp.where(xp.abs(x) <= lambd, 0, x - bias * xp.sign(x)).astype(x.dtype)


@shrink.gradient
def _(dy: Array, y: Array, x: Array, *, lambd: float) -> tuple[Array]:
    return (dy * (abs(x) > lambd),)


@op("Softmax", since=13)
def softmax(x: Array, *, axis: int = -1) -> Array:
    # Shifting by the maximum leaves the result unchanged and keeps exp() finite.
    exps = namespace(x).exp(x - x.max(axis, keepdims=True))
    exps /= exps.sum(axis, keepdims=True)
    return exps


@softmax.fusion
def _(x: Array, *, axis: int) -> Formula | None:
    return Formula.of("softmax", x) if positive_axis(axis, x.ndim) == x.ndim - 1 else None


@softmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> tuple[Array]:
    return (y * (dy - (dy * y).sum(axis, keepdims=True)),)


@op("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    xp = namespace(x)
    shifted = x - x.max(axis, keepdims=True)
    # The peak's own 1 stays out of the sum, where it would swallow the small terms.
    peaks = shifted == 0
    rest = (xp.exp(shifted) - peaks).sum(axis, keepdims=True)
    return shifted - xp.log1p(rest + (peaks.sum(axis, keepdims=True) - 1).astype(x.dtype))


@log_softmax.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> tuple[Array]:
    return (dy - namespace(x).exp(y) * dy.sum(axis, keepdims=True),)


def _over_trailing_axes(modern: Operator) -> None:
    """Register a softmax as it was before opset 13: over every axis from ``axis`` on."""

    def rows(x: Array, axis: int) -> Array:
        return x.reshape(*x.shape[: positive_axis(axis, x.ndim)], -1)

    @op(modern.name)
    def forward(x: Array, *, axis: int = 1) -> Array:
        return modern(rows(x, axis)).reshape(x.shape)

    @forward.fusion
    def _(x: Array, *, axis: int) -> Formula | None:
        return modern.fused(x, axis=axis) if modern.fused else None

    @forward.gradient
    def _(dy: Array, y: Array, x: Array, *, axis: int) -> tuple[Array]:
        assert modern.backward is not None
        (dx,) = modern.backward(rows(dy, axis), rows(y, axis), rows(x, axis))
        return (dx.reshape(x.shape),)


_over_trailing_axes(softmax)
_over_trailing_axes(log_softmax)
