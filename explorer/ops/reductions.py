"""Reductions, scans and ranking."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.devices.fusion import Formula
from explorer.ops.helpers import along, ints, positive_axis
from explorer.ops.registry import Operator, op

Axes = tuple[int, ...]


def _axes(x: Array, axes: Any, noop_with_empty_axes: int) -> Axes:
    listed = () if axes is None else ints(axes)
    if not listed and not noop_with_empty_axes:
        return tuple(range(x.ndim))
    return tuple(positive_axis(axis, x.ndim) for axis in listed)


def _reduction(
    name: str, reduce: Callable[[Array, Axes], Array], slope: Callable[[Array, Array, Axes], Array]
) -> Operator:
    """Register ``y = reduce(x, axes)``, with axes kept, whose derivative is ``slope``."""

    @op(name, sizes=(1,))
    def forward(
        x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        axes = _axes(x, axes, noop_with_empty_axes)
        y = reduce(x, axes).astype(x.dtype, copy=False)
        return y if keepdims else y.squeeze(axes)

    @forward.gradient
    def _(
        dy: Array, y: Array, x: Array, axes: Any = None, *, noop_with_empty_axes: int
    ) -> tuple[Array]:
        axes = _axes(x, axes, noop_with_empty_axes)
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        dx = dy.reshape(kept) * slope(x, y.reshape(kept), axes)
        return (namespace(x).broadcast_to(dx, x.shape),)

    return forward


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True)


def _count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _extreme(x: Array, axes: Axes, *, largest: bool) -> Array:
    if x.size:
        return x.max(axes, keepdims=True) if largest else x.min(axes, keepdims=True)
    low, high = (-math.inf, math.inf) if x.dtype.kind == "f" else (False, True)
    if x.dtype.kind in "iu":
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return namespace(x).full(_sum(x, axes).shape, low if largest else high, x.dtype)


def _shared_among_ties(x: Array, y: Array, axes: Axes) -> Array:
    chosen = (x == y).astype(x.dtype)
    return chosen / _sum(chosen, axes)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    xp = namespace(x)
    peak = _extreme(x, axes, largest=True)
    peak = xp.where(xp.isfinite(peak), peak, 0)
    return peak + xp.log(_sum(xp.exp(x - peak), axes))


def _product_of_others(x: Array, y: Array, axes: Axes) -> Array:
    zeros = x == 0
    nonzero = x + zeros
    return nonzero.prod(axes, keepdims=True) / nonzero * (_sum(zeros, axes) == zeros)


_reduction("ReduceSum", _sum, lambda x, y, axes: 1)
mean = _reduction(
    "ReduceMean",
    lambda x, axes: _sum(x, axes) / _count(x, axes),
    lambda x, y, axes: 1 / _count(x, axes),
)


@mean.fusion
def _(x: Array, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int) -> Formula | None:
    if _axes(x, axes, noop_with_empty_axes) != (x.ndim - 1,):
        return None
    y = device_of(x).row_means(x)
    return Formula.of("copy", y if keepdims else y[..., 0], spare=True)


_reduction("ReduceMax", lambda x, axes: _extreme(x, axes, largest=True), _shared_among_ties)
_reduction("ReduceMin", lambda x, axes: _extreme(x, axes, largest=False), _shared_among_ties)
_reduction("ReduceProd", lambda x, axes: x.prod(axes, keepdims=True), _product_of_others)
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes), lambda x, y, axes: 2 * x)
_reduction("ReduceL1", lambda x, axes: _sum(abs(x), axes), lambda x, y, axes: namespace(x).sign(x))
_reduction(
    "ReduceL2",
    lambda x, axes: namespace(x).sqrt(_sum(x * x, axes)),
    lambda x, y, axes: x / (y + (y == 0)),
)
_reduction(
    "ReduceLogSum",
    lambda x, axes: namespace(x).log(_sum(x, axes)),
    lambda x, y, axes: 1 / _sum(x, axes),
)
_reduction("ReduceLogSumExp", _log_sum_exp, lambda x, y, axes: namespace(x).exp(x - y))


def _position_of(name: str, method: str) -> None:
    @op(name, returns=(np.int64,), decides=True)
    def forward(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        x = namespace(x).flip(x, axis) if select_last_index else x
        found = getattr(x, method)(axis, keepdims=bool(keepdims)).astype(np.int64)
        return x.shape[axis] - 1 - found if select_last_index else found


_position_of("ArgMax", "argmax")
_position_of("ArgMin", "argmin")


def _scan(name: str, function: str, identity: int) -> Operator:
    """Register a cumulative operator. ``identity`` is the first value of an exclusive one."""

    @op(name, sizes=(1,))
    def forward(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        xp, axis = namespace(x), positive_axis(ints(axis)[0], x.ndim)
        x = xp.flip(x, axis) if reverse else x
        if exclusive:
            x = xp.roll(x, 1, axis)
            x[along(axis, slice(0, 1))] = identity
        y = getattr(xp, function)(x, axis, dtype=x.dtype)
        return xp.flip(y, axis) if reverse else y

    return forward


cumulative_sum, cumulative_product = _scan("CumSum", "cumsum", 0), _scan("CumProd", "cumprod", 1)


@cumulative_sum.gradient
def _(dy: Array, y: Array, x: Array, axis: Array, *, exclusive: int, reverse: int) -> tuple[Array]:
    return (cumulative_sum(dy, axis, exclusive=exclusive, reverse=not reverse),)


@cumulative_product.gradient
def _(dy: Array, y: Array, x: Array, axis: Array, *, exclusive: int, reverse: int) -> tuple[Array]:
    # Dividing by x fails at a zero, so each of those gets the products that have it alone.
    zeros = (x == 0).astype(x.dtype)
    onward = {"exclusive": exclusive, "reverse": reverse}
    back = {"exclusive": exclusive, "reverse": not reverse}
    lone = cumulative_product(x + zeros, axis, **onward) * (
        cumulative_sum(zeros, axis, **onward) == 1
    )
    dx = cumulative_sum(dy * y, axis, **back) / (x + zeros)
    return (dx + zeros * cumulative_sum(dy * lone, axis, **back),)


@op("LogCumSumExp")
def log_cumulative_sum_exp(x: Array, *, axis: int = 0) -> Array:
    """Return ``log(cumsum(exp(x)))``, by a doubling scan: CuPy has no ``logaddexp.accumulate``."""
    xp, axis = namespace(x), positive_axis(axis, x.ndim)
    y, reach = x.copy(), 1
    while reach < x.shape[axis]:
        later, earlier = along(axis, slice(reach, None)), along(axis, slice(0, -reach))
        y[later] = xp.logaddexp(y[later], y[earlier])
        reach *= 2
    return y


@log_cumulative_sum_exp.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> tuple[Array]:
    xp = namespace(x)

    def positive_part(head: Array) -> Array:
        terms = xp.flip(xp.log(xp.maximum(head, 0)) - y, axis)
        return xp.exp(x + xp.flip(log_cumulative_sum_exp(terms, axis=axis), axis))

    return (positive_part(dy) - positive_part(-dy),)


@op("TopK", returns=(0, np.int64), sizes=(1,), decides=True)
def top_k(
    x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    xp, axis = namespace(x), positive_axis(axis, x.ndim)
    (k,) = ints(k)
    if k > x.shape[axis]:
        raise ValueError(f"cannot take {k} values from an axis of {x.shape[axis]}")
    # A stable sort of the reversed order gives ties to the lower index, as ONNX asks.
    keys = x if not largest else -x if x.dtype.kind == "f" else ~x
    order = xp.argsort(keys, axis, kind="stable")[along(axis, slice(0, k))].astype(np.int64)
    return xp.take_along_axis(x, order, axis), order


@top_k.gradient
def _(dy: Any, y: Any, x: Array, k: Any, *, axis: int, **order: Any) -> tuple[Array]:
    dx = namespace(x).zeros_like(x)
    namespace(x).put_along_axis(dx, top_k(x, k, axis=axis, **order)[1], dy[0], axis)
    return (dx,)
