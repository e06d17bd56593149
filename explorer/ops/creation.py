"""Operators that make a tensor from a description of it, and Cast."""

import math

import numpy as np

from explorer.devices import CPU, Array, namespace
from explorer.formats.floats import FLOAT32, format_of
from explorer.ops.helpers import NARROW_DTYPES, checked_shape, ints, onnx_dtype, positive_axis
from explorer.ops.narrow import cast_narrow, upcast
from explorer.ops.registry import op

_ZERO = np.zeros(1, np.float32)


@op("Shape", returns=(np.int64,), shapes=(0,))
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@op("Size", returns=(np.int64,), shapes=(0,))
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@op("ConstantOfShape", returns=(lambda given: given.get("value", _ZERO).dtype,), sizes=(0,))
def constant_of_shape(shape: Array, *, value: np.ndarray = _ZERO) -> Array:
    return np.full(checked_shape(shape), CPU.upload(upcast(value)).reshape(()))


@op("Range", sizes=(0, 1, 2))
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    (count,) = checked_shape([max(math.ceil((limit.item() - start.item()) / delta.item()), 0)])
    return start.reshape(()) + np.arange(count, dtype=start.dtype) * delta.reshape(())


@op("EyeLike", returns=(lambda given: onnx_dtype(given.get("dtype", 1)),), shapes=(0,))
def eye_like(x: Array, *, dtype: int = 1, k: int = 0) -> Array:
    """Return an identity matrix. The importer sets ``dtype`` if the file leaves it to ``x``."""
    rows, columns = x.shape
    return CPU.upload(upcast(np.eye(rows, columns, k).astype(onnx_dtype(dtype))))


@op("OneHot", since=9, returns=(2,), moves=True, indices=(0,), sizes=(1,))
def first_one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    """OneHot before opset 11, where a negative index selects no class."""
    indices = namespace(indices).where(indices < 0, ints(depth)[0], indices.astype(np.int64))
    return one_hot(indices, depth, values, axis=axis)


@op("OneHot", since=11, returns=(2,), moves=True, indices=(0,), sizes=(1,))
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    xp, (classes,) = namespace(values), ints(depth)
    checked_shape((indices.size or 1, classes))
    indices = indices.astype(np.int64)
    hot = xp.where(indices < 0, indices + classes, indices)[..., None] == xp.arange(classes)
    return xp.moveaxis(xp.where(hot, values[1], values[0]), -1, positive_axis(axis, hot.ndim))


@op("Cast", since=6, returns=(lambda given: onnx_dtype(given["to"]),), converts=True)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    dtype = onnx_dtype(to)
    if to in NARROW_DTYPES:
        return cast_narrow(x, dtype, saturate=bool(saturate))
    if format_of(dtype) is None:
        return x.astype(dtype, copy=False)
    # The engine rounds floats, so that the value is rounded just once.
    if x.dtype.kind == "f":
        return x
    return x.astype(np.float32 if dtype == FLOAT32.dtype else np.float64)


@cast.gradient
def _(dy: Array, y: Array, x: Array) -> tuple[Array]:
    return (dy,)
