"""Operators that rearrange a tensor without choosing among its values."""

import itertools
import math
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.ops.helpers import along, checked_shape, ints, positive_axis
from explorer.ops.registry import op


@op("Identity", moves=True, views=True, restrides=True)
def identity(x: Array) -> Array:
    return x


@op("Reshape", since=5, moves=True, views=True, sizes=(1,))
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(_new_shape(x, shape, allowzero))


@reshape.fusion
def _(x: Array, shape: Array, *, allowzero: int) -> Array:
    return device_of(x).reshape(x, _new_shape(x, shape, allowzero))


def _new_shape(x: Array, shape: Array, allowzero: int) -> list[int]:
    return [n if n or allowzero else x.shape[axis] for axis, n in enumerate(ints(shape))]


@op("Flatten", moves=True, views=True)
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", moves=True, views=True, restrides=True, sizes=(1,))
def squeeze(x: Array, axes: Any = None) -> Array:
    # The spec leaves an empty list open. ONNX Runtime takes it for no list.
    return x.squeeze(None if axes is None else ints(axes) or None)


@op("Unsqueeze", moves=True, views=True, restrides=True, sizes=(1,))
def unsqueeze(x: Array, axes: Any) -> Array:
    return namespace(x).expand_dims(x, ints(axes))


@identity.gradient
@reshape.gradient
@flatten.gradient
@squeeze.gradient
@unsqueeze.gradient
def _(dy: Array, y: Array, x: Array, *_sizes: Any) -> tuple[Array]:
    return (dy.reshape(x.shape),)


@op("Transpose", moves=True, restrides=True)
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return namespace(x).transpose(x, perm)


@transpose.gradient
def _(dy: Array, y: Array, x: Array, *, perm: list[int] | None) -> tuple[Array]:
    inverse = None if perm is None else ints(np.argsort([axis % x.ndim for axis in perm]))
    return (transpose(dy, perm=inverse),)


@op("Expand", moves=True, restrides=True, sizes=(1,))
def expand(x: Array, shape: Array) -> Array:
    target = checked_shape(np.broadcast_shapes(x.shape, checked_shape(shape)))
    return namespace(x).broadcast_to(x, target)


@expand.gradient
def _(dy: Array, y: Array, x: Array, shape: Array) -> tuple[Array]:
    return (dy,)


@op("Tile", since=6, moves=True, sizes=(1,))
def tile(x: Array, repeats: Array) -> Array:
    checked_shape([size * count for size, count in zip(x.shape, ints(repeats), strict=False)])
    return namespace(x).tile(x, ints(repeats))


@tile.gradient
def _(dy: Array, y: Array, x: Array, repeats: Array) -> tuple[Array]:
    pairs = [size for pair in zip(ints(repeats), x.shape, strict=True) for size in pair]
    return (dy.reshape(pairs).sum(tuple(range(0, len(pairs), 2))),)


@op("Concat", moves=True)
def concatenate(*parts: Array, axis: int) -> Array:
    return namespace(parts[0]).concatenate(parts, axis)


@concatenate.fusion
def _(*parts: Array, axis: int) -> Array | None:
    axis = positive_axis(axis, parts[0].ndim)
    others = {(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in parts}
    return device_of(*parts).concatenate(parts, axis) if len(others) == 1 else None


@concatenate.gradient
def _(dy: Array, y: Array, *parts: Array, axis: int) -> Any:
    return divide(dy, [part.shape[axis] for part in parts], axis=axis, count=len(parts))


@op("Split", moves=True, restrides=True, sizes=(1,), variadic=True)
def divide(
    x: Array, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, count: int
) -> tuple[Array, ...]:
    axis = positive_axis(axis, x.ndim)
    length = x.shape[axis]
    if split is not None and sum(ints(split)) != length:
        raise ValueError(f"parts of {ints(split)} do not make an axis of {length}")
    if split is None and num_outputs is None and length % count:
        raise ValueError(f"an axis of {length} does not divide into {count} equal parts")
    sizes = [math.ceil(length / count)] * count if split is None else ints(split)
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return tuple(x[along(axis, slice(start, stop))] for start, stop in edges)


@divide.gradient
def _(dy: Any, y: Any, x: Array, split: Any = None, *, axis: int) -> tuple[Array]:
    return (concatenate(*dy, axis=axis),)


@op("DepthToSpace", moves=True)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, _, height, width = x.shape
    if mode == "DCR":
        blocks = x.reshape(n, blocksize, blocksize, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, -1, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, -1, height * blocksize, width * blocksize)


@op("SpaceToDepth", moves=True)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(n, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(n, -1, rows, columns)


depth_to_space.gradient(lambda dy, y, x, **attributes: (space_to_depth(dy, **attributes),))
space_to_depth.gradient(lambda dy, y, x, **attributes: (depth_to_space(dy, **attributes),))


def _sources(x: Array, pads: Any, axes: Any, mode: Any) -> list[tuple[int, np.ndarray]]:
    """For each padded axis, where each place takes its value from; -1 stands for the constant."""
    pads = ints(pads)
    axes = range(x.ndim) if axes is None else [positive_axis(axis, x.ndim) for axis in ints(axes)]
    sources, shape = [], list(x.shape)
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] += low + high
        checked_shape(shape)
        if (low or high) and mode == "constant":
            places = np.arange(-low, x.shape[axis] + high)
            sources.append((axis, np.where((places >= 0) & (places < x.shape[axis]), places, -1)))
        elif low or high:
            kept = np.arange(max(-low, 0), x.shape[axis] - max(-high, 0))
            sources.append((axis, np.pad(kept, (max(low, 0), max(high, 0)), mode)))
    return sources


@op("Pad", since=2, moves=True, sizes=(1, 3), fills=(2,))
def pad(
    x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Array:
    xp, device = namespace(x), device_of(x)
    for axis, source in _sources(x, pads, axes, mode):
        border = xp.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
        if value is not None:
            border[...] = value
        x = xp.take(xp.concatenate([x, border], axis), device.upload(source), axis)
    return x


@pad.gradient
def _(
    dy: Array, y: Array, x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: str
) -> tuple[Array]:
    xp = namespace(x)
    for axis, source in _sources(x, pads, axes, mode):
        dx = xp.zeros((*dy.shape[:axis], x.shape[axis] + 1, *dy.shape[axis + 1 :]), dy.dtype)
        xp.add.at(dx, along(axis, device_of(x).upload(source)), dy)
        dy = dx[along(axis, slice(0, -1))]
    return (dy,)
