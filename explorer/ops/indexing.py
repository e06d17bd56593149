"""Operators that choose values by their position."""

from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.ops.helpers import along, check_range, ints, positive_axis
from explorer.ops.registry import op

_REDUCTIONS: dict[str, np.ufunc] = {"mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _subscript(x: Array, starts: Any, ends: Any, axes: Any, steps: Any) -> tuple[slice, ...]:
    starts = ints(starts)
    axes = range(len(starts)) if axes is None else ints(axes)
    steps = [1] * len(starts) if steps is None else ints(steps)
    subscript = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ints(ends), steps, strict=True):
        # Walking backwards from before the start, ONNX takes the first value and Python none.
        subscript[axis] = slice(max(start, -x.shape[axis]), end, step)
    return tuple(subscript)


@op("Slice", moves=True, restrides=True, sizes=(1, 2, 3, 4))
def take_slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    return x[_subscript(x, starts, ends, axes, steps)]


@take_slice.gradient
def _(
    dy: Array, y: Array, x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> tuple[Array]:
    dx = namespace(x).zeros_like(x)
    dx[_subscript(x, starts, ends, axes, steps)] = dy
    return (dx,)


def _scattered(x: Array, subscript: Any, dy: Array) -> tuple[Array]:
    dx = namespace(x).zeros(x.shape, x.dtype)
    namespace(x).add.at(dx, subscript, dy)
    return (dx,)


@op("Gather", moves=True, indices=(1,))
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return namespace(x).take(x, indices, axis)


@gather.gradient
def _(dy: Array, y: Array, x: Array, indices: Array, *, axis: int) -> tuple[Array]:
    return _scattered(x, along(positive_axis(axis, x.ndim), indices), dy)


def _elements(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    places = list(namespace(x).ix_(*(namespace(x).arange(size) for size in indices.shape)))
    places[axis] = indices
    return tuple(places)


@op("GatherElements", moves=True, indices=(1,))
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_elements(x, indices, axis)]


@gather_elements.gradient
def _(dy: Array, y: Array, x: Array, indices: Array, *, axis: int) -> tuple[Array]:
    return _scattered(x, _elements(x, indices, axis), dy)


def _coordinates(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, ...]:
    leading = namespace(x).ix_(*(namespace(x).arange(size) for size in indices.shape[:-1]))
    return (*leading[:batch_dims], *(indices[..., axis] for axis in range(indices.shape[-1])))


@op("GatherND", moves=True, indices=(1,))
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return x[_coordinates(x, indices, batch_dims)]


@gather_nd.gradient
def _(dy: Array, y: Array, x: Array, indices: Array, *, batch_dims: int) -> tuple[Array]:
    return _scattered(x, _coordinates(x, indices, batch_dims), dy)


def _scatter(x: Array, subscript: Any, updates: Array, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y[subscript] = updates
    elif reduction == "add":
        namespace(x).add.at(y, subscript, updates)
    elif reduction == "mean":
        counts = _counts(x, subscript)
        if x.dtype.kind == "f":
            return _scatter(x / counts, subscript, updates / counts[subscript], "add")
        # Python's integers cannot overflow on the way to a mean that fits.
        total = _on_host(np.add, x, subscript, updates, object)
        return (total // device_of(x).download(counts).astype(object)).astype(x.dtype)
    else:
        return device_of(x).upload(_on_host(_REDUCTIONS[reduction], x, subscript, updates, x.dtype))
    return y


def _counts(x: Array, subscript: Any) -> Array:
    ones = namespace(x).ones(x.shape, x.dtype if x.dtype.kind == "f" else np.int32)
    return _scatter(ones, subscript, 1, "add")


def _on_host(reduce: np.ufunc, x: Array, subscript: Any, updates: Array, dtype: Any) -> np.ndarray:
    """Scatter with NumPy: CuPy has no scattered product, and its scattered extremes lose NaN."""
    download = device_of(x).download
    y = download(x).astype(dtype)
    reduce.at(y, tuple(map(download, subscript)), download(updates).astype(dtype))
    return y


def _scatter_gradient(
    dy: Array, y: Array, x: Array, subscript: Any, updates: Array, reduction: str
) -> tuple[Array, ...]:
    if reduction in ("max", "min"):
        ours, theirs = (x == y).astype(x.dtype), (updates == y[subscript]).astype(x.dtype)
        share = dy / _scatter(ours, subscript, theirs, "add")
        return share * ours, None, share[subscript] * theirs
    if reduction == "mul":
        ours, theirs = (x == 0).astype(x.dtype), (updates == 0).astype(x.dtype)
        zeros = _scatter(ours, subscript, theirs, "add")
        share = dy * _scatter(x + ours, subscript, updates + theirs, "mul")
        dupdates = share[subscript] / (updates + theirs) * (zeros[subscript] == theirs)
        return share / (x + ours) * (zeros == ours), None, dupdates
    dy = dy / _counts(x, subscript) if reduction == "mean" else dy
    dx = _scatter(dy, subscript, 0, "none") if reduction == "none" else dy
    return dx, None, dy[subscript]


@op("ScatterElements", indices=(1,))
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter(x, _elements(x, indices, axis), updates, reduction)


scatter = op("Scatter", indices=(1,))(scatter_elements.forward)  # Its name before opset 11.


@scatter.gradient
@scatter_elements.gradient
def _(
    dy: Array, y: Array, x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> tuple[Array, ...]:
    return _scatter_gradient(dy, y, x, _elements(x, indices, axis), updates, reduction)


@op("ScatterND", indices=(1,))
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter(x, _coordinates(x, indices), updates, reduction)


@scatter_nd.gradient
def _(
    dy: Array, y: Array, x: Array, indices: Array, updates: Array, *, reduction: str
) -> tuple[Array, ...]:
    return _scatter_gradient(dy, y, x, _coordinates(x, indices), updates, reduction)


@gather.check
@gather_elements.check
@scatter.check
@scatter_elements.check
def _(x: Array, indices: Array, *_updates: Any, axis: int = 0, **_attributes: Any) -> None:
    check_range(indices, x.shape[axis])


@gather_nd.check
@scatter_nd.check
def _(x: Array, indices: Array, *_updates: Any, batch_dims: int = 0, **_attributes: Any) -> None:
    for axis in range(indices.shape[-1]):
        check_range(indices[..., axis], x.shape[batch_dims + axis])


@op("Trilu", moves=True, sizes=(1,))
def triangle(x: Array, k: Any = None, *, upper: int = 1) -> Array:
    xp, diagonal = namespace(x), 0 if k is None else ints(k)[0]
    offsets = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    return xp.where(offsets >= diagonal if upper else offsets <= diagonal, x, xp.zeros((), x.dtype))


@triangle.gradient
def _(dy: Array, y: Array, x: Array, k: Any = None, *, upper: int) -> tuple[Array]:
    return (triangle(dy, k, upper=upper),)


@op("NonZero", returns=(np.int64,), decides=True)
def nonzero(x: Array) -> Array:
    xp = namespace(x)
    return xp.stack(xp.nonzero(xp.atleast_1d(x))).astype(np.int64)[: x.ndim]
