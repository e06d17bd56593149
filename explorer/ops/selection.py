"""Operators whose choice of values depends on other values."""

import math
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.ops.helpers import along, check_range, positive_axis
from explorer.ops.registry import op


def _kept(x: Array, condition: np.ndarray, axis: int | None) -> tuple[Any, ...]:
    places = np.flatnonzero(condition)
    check_range(places, x.size if axis is None else x.shape[axis])
    return along(0 if axis is None else positive_axis(axis, x.ndim), device_of(x).upload(places))


@op("Compress", moves=True, sizes=(1,))
def compress(x: Array, condition: Any, *, axis: int | None = None) -> Array:
    return (x.ravel() if axis is None else x)[_kept(x, condition, axis)]


@compress.gradient
def _(dy: Array, y: Array, x: Array, condition: Any, *, axis: int | None) -> tuple[Array]:
    dx = namespace(x).zeros(x.size if axis is None else x.shape, x.dtype)
    dx[_kept(x, condition, axis)] = dy
    return (dx.reshape(x.shape),)


@op("Unique", returns=(0, np.int64, np.int64, np.int64), decides=True)
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    values, first, inverse, counts = np.unique(device_of(x).download(x), True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    found = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return values.take(order, axis or 0), *(each.astype(np.int64) for each in found)


@unique.gradient
def _(dy: Any, y: Any, x: Array, *, axis: int | None, sorted: int) -> tuple[Array]:
    first = device_of(x).upload(unique(x, axis=axis, sorted=sorted)[1])
    dx = namespace(x).zeros(x.size if axis is None else x.shape, x.dtype)
    dx[along(positive_axis(axis or 0, dx.ndim), first)] = dy[0]
    return (dx.reshape(x.shape),)


@op("ReverseSequence", moves=True, indices=(1,))
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    xp = namespace(x)
    by_time = x.swapaxes(0, time_axis)
    times = xp.arange(len(by_time))[:, None]
    sources = xp.where(times < lengths, lengths - 1 - times, times)
    return by_time[sources, xp.arange(by_time.shape[1])].swapaxes(0, time_axis)


reverse_sequence.gradient(
    lambda dy, y, x, lengths, **axes: (reverse_sequence(dy, lengths, **axes),)
)


@reverse_sequence.check
def _(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> None:
    check_range(lengths - 1, x.shape[time_axis])


def _written(cache: Array, update: Array, starts: Any, axis: int, mode: str) -> tuple[Array, Array]:
    """The subscript of an update, in a cache whose sequence axis was moved to second place."""
    starts = np.zeros(len(cache), np.int64) if starts is None else starts
    places = starts[:, None] + np.arange(update.shape[axis])
    places = places % cache.shape[axis] if mode == "circular" else places
    check_range(places, cache.shape[axis])
    return namespace(cache).arange(len(cache))[:, None], device_of(cache).upload(places)


@op("TensorScatter", moves=True, sizes=(2,))
def update_cache(
    cache: Array, update: Array, starts: Any = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    y = cache.copy()
    y.swapaxes(1, axis)[_written(cache, update, starts, axis, mode)] = update.swapaxes(1, axis)
    return y


@update_cache.gradient
def _(
    dy: Array, y: Array, cache: Array, update: Array, starts: Any = None, *, axis: int, mode: str
) -> tuple[Array, ...]:
    dcache = update_cache(dy, namespace(dy).zeros_like(update), starts, axis=axis, mode=mode)
    dupdate = dy.swapaxes(1, axis)[_written(cache, update, starts, axis, mode)]
    return dcache, dupdate.swapaxes(1, axis)


@op("Hardmax", since=13, decides=True)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    axis = positive_axis(axis, x.ndim)
    places = namespace(x).arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    return (places == x.argmax(axis, keepdims=True)).astype(x.dtype)


@op("Hardmax", decides=True)
def first_hardmax(x: Array, *, axis: int = 1) -> Array:
    return hardmax(x.reshape(math.prod(x.shape[:axis]), -1)).reshape(x.shape)


hardmax.gradient(lambda dy, y, x: (None,))
first_hardmax.gradient(lambda dy, y, x: (None,))
