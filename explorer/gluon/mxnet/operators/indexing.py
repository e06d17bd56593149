"""Slices and look-ups."""

from typing import Any

import numpy as np

from explorer.gluon.mxnet.operators.registry import (
    END,
    Builder,
    Value,
    as_list,
    parse_dtype,
    refuse,
    translates,
)


def _bounded(g: Builder, indices: Value, data: Value, axis: int, mode: str) -> Value:
    indices, length = g.as_indices(indices), g.emit("Squeeze", g.size_of(data, axis))
    if mode == "wrap":
        return g.emit("Mod", indices, length)
    if mode == "raise":
        return indices
    zero, one = g.integer(0), g.integer(1)
    return g.emit("Clip", indices, zero, g.emit("Sub", length, one))


@translates("Embedding", "_contrib_SparseEmbedding")
def embedding(
    g: Builder, data: Value, weight: Value, *, input_dim: int, output_dim: int, dtype: object = None
) -> Value:
    """Look up rows in the table's own dtype: the attribute is out of date after a cast."""
    return take(g, weight, data)


@translates("take")
def take(g: Builder, a: Value, indices: Value, *, axis: int = 0, mode: str = "clip") -> Value:
    return g.emit("Gather", a, _bounded(g, indices, a, axis, mode), axis=axis)


@translates("pick")
def pick(
    g: Builder,
    data: Value,
    index: Value,
    *,
    axis: int = -1,
    keepdims: bool = False,
    mode: str = "clip",
) -> Value:
    if axis is None:
        raise refuse("pick", axis=None)
    shape = g.emit("ScatterElements", g.emit("Shape", data), g.integers(axis), g.integers(1))
    places = g.emit("Reshape", _bounded(g, index, data, axis, mode), shape)
    y = g.emit("GatherElements", data, places, axis=axis)
    return y if keepdims else g.with_an_axis(g.emit("Squeeze", y, g.integers(axis)))


@translates("gather_nd")
def gather_nd(g: Builder, data: Value, indices: Value) -> Value:
    # MXNet lists the coordinates along the first axis, and ONNX along the last.
    places = g.emit("Transpose", g.emit("Flatten", g.as_indices(indices)))
    shape = g.shape_from(g.emit("Shape", indices, start=1), g.size_of(indices, 0))
    return g.emit("GatherND", data, g.emit("Reshape", places, shape))


@translates("one_hot")
def one_hot(
    g: Builder,
    indices: Value,
    *,
    depth: int,
    on_value: float = 1,
    off_value: float = 0,
    dtype: object = "float32",
) -> Value:
    # ONNX counts a negative index from the end, where MXNet gives a row that is all off.
    indices = g.as_indices(indices)
    zero, beyond = g.integer(0), g.integer(depth)
    indices = g.emit("Where", g.emit("Less", indices, zero), beyond, indices)
    values = g.constant(np.array([off_value, on_value]).astype(parse_dtype(dtype)))
    return g.emit("OneHot", indices, beyond, values)


@translates("slice", "crop")
def take_slice(g: Builder, data: Value, *, begin: Any, end: Any, step: Any = ()) -> Value:
    begins, ends = as_list(begin), as_list(end)
    steps = [stride or 1 for stride in as_list(step)] or [1] * len(begins)
    starts = [(0 if s > 0 else -1) if b is None else b for b, s in zip(begins, steps, strict=True)]
    stops = [(END if s > 0 else -END) if e is None else e for e, s in zip(ends, steps, strict=True)]
    vectors = (g.integers(*each) for each in (starts, stops, range(len(starts)), steps))
    return g.emit("Slice", data, *vectors)


@translates("slice_axis")
def slice_axis(g: Builder, data: Value, *, axis: int, begin: int, end: int | None) -> Value:
    stop = END if end is None else end
    return g.emit("Slice", data, g.integers(begin), g.integers(stop), g.integers(axis))


@translates("slice_like")
def slice_like(g: Builder, data: Value, shape_like: Value, *, axes: Any = ()) -> Value:
    if as_list(axes):
        listed = g.integers(*as_list(axes))
    else:
        zero, one = g.integer(0), g.integer(1)
        listed = g.emit("Range", zero, g.emit("Size", g.emit("Shape", shape_like)), one)
    stops = g.emit("Gather", g.emit("Shape", shape_like), listed)
    return g.emit("Slice", data, g.emit("Sub", stops, stops), stops, listed)


@translates("Crop")
def crop(
    g: Builder,
    data: Value,
    crop_like: Value = None,
    *,
    offset: Any = (0, 0),
    h_w: Any = (0, 0),
    center_crop: bool = False,
) -> Value:
    size = g.integers(*h_w) if crop_like is None else g.emit("Shape", crop_like, start=2)
    starts = g.integers(*offset)
    if center_crop:
        margins = g.emit("Sub", g.emit("Shape", data, start=2), size)
        starts = g.emit("Div", margins, g.integers(2))
    return g.emit("Slice", data, starts, g.emit("Add", starts, size), g.integers(2, 3))
