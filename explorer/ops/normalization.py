"""Normalisation layers. Each is one operator, so it rounds once."""

from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.devices.fusion import Formula
from explorer.formats.floats import FLOAT32
from explorer.ops.helpers import all_but_channels, per_channel, positive_axis
from explorer.ops.registry import op


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """Return ``x`` with zero mean and unit variance over ``axes``, its mean and its variance."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    variance = (centred * centred).mean(axes, keepdims=True)
    centred /= namespace(x).sqrt(variance + epsilon)
    return centred, mean, variance


def _standardize_gradient(
    dy: Array, x: Array, axes: tuple[int, ...], epsilon: float
) -> tuple[Array, Array]:
    """Return the gradient of ``x``, and the standardised ``x`` for that of the scale."""
    unit, _, variance = _standardize(x, axes, epsilon)
    dx = dy - dy.mean(axes, keepdims=True) - unit * (dy * unit).mean(axes, keepdims=True)
    return dx / namespace(x).sqrt(variance + epsilon), unit


@op("BatchNormalization", since=7, returns=(0, 3, 4), wide=(1, 2, 3, 4), wide_outputs=(1, 2))
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    unit_scale: int = 0,
) -> Array:
    """ONNX's operator plus ``unit_scale``, MXNet's ``fix_gamma``: the stored scale is not used."""
    if x.ndim < 2 or scale.shape != x.shape[1:2]:
        raise ValueError(f"expected {scale.size} channels on axis 1")
    scale = namespace(x).ones_like(scale) if unit_scale else scale
    if training_mode:
        unit, batch_mean, batch_variance = _standardize(x, all_but_channels(x.ndim), epsilon)
        return (
            unit * per_channel(scale, x.ndim) + per_channel(bias, x.ndim),
            mean * momentum + batch_mean.ravel() * (1 - momentum),
            variance * momentum + batch_variance.ravel() * (1 - momentum),
        )
    y = x - per_channel(mean, x.ndim)
    y *= per_channel(scale / namespace(x).sqrt(variance + epsilon), x.ndim)
    y += per_channel(bias, x.ndim)
    return y


@batch_norm.fusion
def _(
    x: Array, *stored: Array, epsilon: float, training_mode: int, unit_scale: int
) -> Formula | None:
    scale, bias, mean, variance = stored
    shapes = {each.shape for each in stored}
    if training_mode or x.ndim < 2 or shapes != {x.shape[1:2]}:
        return None
    scale = namespace(x).ones_like(scale) if unit_scale else scale
    factor = device_of(x).round(Formula.of("over_root", scale, variance, constant=epsilon), FLOAT32)
    return Formula.of("affine", x, *(per_channel(each, x.ndim) for each in (mean, factor, bias)))


@batch_norm.gradient
def _(
    dy: Any, y: Any, x: Array, *stored: Array, epsilon: float, training_mode: int, unit_scale: int
) -> tuple[Array, ...]:
    scale, _, mean, variance = stored
    dy, axes = dy[0], all_but_channels(x.ndim)
    scale = namespace(x).ones_like(scale) if unit_scale else scale
    if training_mode:
        dx, unit = _standardize_gradient(dy * per_channel(scale, x.ndim), x, axes, epsilon)
        return dx, None if unit_scale else (dy * unit).sum(axes), dy.sum(axes)
    inverse = 1 / namespace(x).sqrt(variance + epsilon)
    dscale, dbias = (dy * (x - per_channel(mean, x.ndim))).sum(axes) * inverse, dy.sum(axes)
    dx = dy * per_channel(scale * inverse, x.ndim)
    dmean, dvariance = -dbias * scale * inverse, -dscale * scale * inverse**2 / 2
    return dx, None if unit_scale else dscale, dbias, dmean, dvariance


@batch_norm.data_gradient
def _(dy: Any, y: Any, x: Array, *stored: Array, epsilon: float, **given: Any) -> tuple[Array, ...]:
    if given.get("training_mode"):
        assert batch_norm.backward is not None
        return batch_norm.backward(dy, y, x, *stored, epsilon=epsilon, **given)
    scale, _, _, variance = stored
    inverse = 1 / namespace(x).sqrt(variance + epsilon)
    return (dy[0] * per_channel(inverse if given.get("unit_scale") else scale * inverse, x.ndim),)


def _trailing(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(positive_axis(axis, x.ndim), x.ndim))


@op("LayerNormalization", returns=(0, np.float32, np.float32), wide_outputs=(1, 2))
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    y, mean, variance = _standardize(x, _trailing(x, axis), epsilon)
    y *= scale
    if bias is not None:
        y += bias
    return y, mean, 1 / namespace(x).sqrt(variance + epsilon)


@layer_norm.fusion
def _(x: Array, scale: Array, bias: Array = None, *, axis: int, epsilon: float) -> Formula | None:
    learned = (scale,) if bias is None else (scale, bias)
    if len(_trailing(x, axis)) > 1 or any(each.shape != x.shape[-1:] for each in learned):
        return None
    return Formula.of("layer_norm", x, *learned, constant=epsilon)


@layer_norm.gradient
def _(
    dy: Any, y: Any, x: Array, scale: Array, bias: Array = None, *, axis: int, epsilon: float
) -> tuple[Array, ...]:
    dx, unit = _standardize_gradient(dy[0] * scale, x, _trailing(x, axis), epsilon)
    if len(dy) > 1:
        dinverse = dy[2] * unit * y[2] ** 2 if len(dy) > 2 else 0
        dx = dx + (dy[1] - dinverse) * (y[1].size / x.size)
    return dx, dy[0] * unit, dy[0]


@op("RMSNormalization", returns=(1,))
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    return x / namespace(x).sqrt((x * x).mean(_trailing(x, axis), keepdims=True) + epsilon) * scale


@rms_norm.gradient
def _(
    dy: Array, y: Array, x: Array, scale: Array, *, axis: int, epsilon: float
) -> tuple[Array, ...]:
    axes = _trailing(x, axis)
    root = namespace(x).sqrt((x * x).mean(axes, keepdims=True) + epsilon)
    unit, dunit = x / root, dy * scale
    return (dunit - unit * (dunit * unit).mean(axes, keepdims=True)) / root, dy * unit


@op("GroupNormalization", since=21)
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    if x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not divide into {num_groups} groups")
    unit, _, _ = _standardize(x.reshape(len(x), num_groups, -1), (2,), epsilon)
    return unit.reshape(x.shape) * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


@op("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@group_norm.gradient
@instance_norm.gradient
def _(
    dy: Array, y: Array, x: Array, scale: Array, bias: Array, *, num_groups: int = 0, epsilon: float
) -> tuple[Array, ...]:
    groups, axes = (len(x), num_groups or x.shape[1], -1), all_but_channels(x.ndim)
    dunit = (dy * per_channel(scale, x.ndim)).reshape(groups)
    dx, unit = _standardize_gradient(dunit, x.reshape(groups), (2,), epsilon)
    return dx.reshape(x.shape), (dy * unit.reshape(x.shape)).sum(axes), dy.sum(axes)


@op("MeanVarianceNormalization")
def mean_variance_norm(x: Array, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    _, mean, variance = _standardize(x, tuple(axes or range(x.ndim)), 0)
    return (x - mean) / (namespace(x).sqrt(variance) + epsilon)


@mean_variance_norm.gradient
def _(dy: Array, y: Array, x: Array, *, axes: Any, epsilon: float) -> tuple[Array]:
    axes = tuple(axes or range(x.ndim))
    _, mean, variance = _standardize(x, axes, 0)
    spread = namespace(x).sqrt(variance)
    unit = (x - mean) / (spread + (spread == 0))
    dx = dy - dy.mean(axes, keepdims=True) - unit * (dy * y).mean(axes, keepdims=True)
    return (dx / (spread + epsilon),)


def _norm(x: Array, axis: int, p: int) -> Array:
    norm = (abs(x) ** p).sum(axis, keepdims=True) ** (1 / p)
    return norm + (norm == 0)


@op("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    return x / _norm(x, axis, p)


@lp_norm.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int, p: int) -> tuple[Array]:
    direction = namespace(x).sign(y) if p == 1 else y
    return ((dy - direction * (dy * y).sum(axis, keepdims=True)) / _norm(x, axis, p),)


def _channel_sums(x: Array, before: int, size: int) -> Array:
    """Sum over ``size`` neighbouring channels, of which ``before`` lie below each."""
    channels = x.shape[1]
    padded = namespace(x).zeros((len(x), channels + size - 1, *x.shape[2:]), x.dtype)
    padded[:, before : before + channels] = x
    return sum(padded[:, start : start + channels] for start in range(size))


@op("LRN")
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    return x / (bias + alpha / size * _channel_sums(x * x, (size - 1) // 2, size)) ** beta


@local_response_norm.gradient
def _(
    dy: Array, y: Array, x: Array, *, size: int, alpha: float, beta: float, bias: float
) -> tuple[Array]:
    base = bias + alpha / size * _channel_sums(x * x, (size - 1) // 2, size)
    spread = _channel_sums(dy * y / base, size // 2, size)
    return (dy / base**beta - 2 * alpha * beta / size * x * spread,)
