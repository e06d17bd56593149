"""Slices and look-ups."""

from typing import Any

import numpy as np

from explorer.gluon.mxnet.operators.registry import (
    END,
    Value,
    as_indices,
    as_list,
    integers,
    parse_dtype,
    rank_of,
    refuse,
    shape_from,
    size_of,
    translates,
    with_an_axis,
)
from explorer.graph.builder import Emitter


def _bounded(g: Emitter, indices: Value, data: Value, axis: int, mode: str) -> Value:
    indices, length = as_indices(g, indices), g.emit("Squeeze", size_of(g, data, axis))
    if mode == "wrap":
        return g.emit("Mod", indices, length)
    if mode == "raise":
        return indices
    zero, one = (g.constant(np.array(value, np.int64)) for value in (0, 1))
    return g.emit("Clip", indices, zero, g.emit("Sub", length, one))


@translates("Embedding", "_contrib_SparseEmbedding")
def embedding(
    g: Emitter, data: Value, weight: Value, *, input_dim: int, output_dim: int, dtype: object = None
) -> Value:
    """The table's own dtype counts, since the attribute is out of date after a cast."""
    return take(g, weight, data)


@translates("take")
def take(g: Emitter, a: Value, indices: Value, *, axis: int = 0, mode: str = "clip") -> Value:
    return g.emit("Gather", a, _bounded(g, indices, a, axis, mode), axis=axis)


@translates("pick")
def pick(
    g: Emitter,
    data: Value,
    index: Value,
    *,
    axis: int = -1,
    keepdims: bool = False,
    mode: str = "clip",
) -> Value:
    if axis is None:
        raise refuse("pick", axis=None)
    shape = g.emit("ScatterElements", g.emit("Shape", data), integers(g, axis), integers(g, 1))
    places = g.emit("Reshape", _bounded(g, index, data, axis, mode), shape)
    y = g.emit("GatherElements", data, places, axis=axis)
    return y if keepdims else with_an_axis(g, g.emit("Squeeze", y, integers(g, axis)))


@translates("gather_nd")
def gather_nd(g: Emitter, data: Value, indices: Value) -> Value:
    """MXNet lists the coordinates along the first axis, and ONNX along the last."""
    places = g.emit("Transpose", g.emit("Flatten", as_indices(g, indices)))
    shape = shape_from(g, g.emit("Shape", indices, start=1), size_of(g, indices, 0))
    return g.emit("GatherND", data, g.emit("Reshape", places, shape))


@translates("one_hot")
def one_hot(
    g: Emitter,
    indices: Value,
    *,
    depth: int,
    on_value: float = 1,
    off_value: float = 0,
    dtype: object = "float32",
) -> Value:
    # ONNX counts a negative index from the end, where MXNet gives a row that is all off.
    indices = as_indices(g, indices)
    zero, beyond = (g.constant(np.array(value, np.int64)) for value in (0, depth))
    indices = g.emit("Where", g.emit("Less", indices, zero), beyond, indices)
    values = g.constant(np.array([off_value, on_value]).astype(parse_dtype(dtype)))
    return g.emit("OneHot", indices, beyond, values)


@translates("slice", "crop")
def take_slice(g: Emitter, data: Value, *, begin: Any, end: Any, step: Any = ()) -> Value:
    begins, ends = as_list(begin), as_list(end)
    steps = [stride or 1 for stride in as_list(step)] or [1] * len(begins)
    starts = [(0 if s > 0 else -1) if b is None else b for b, s in zip(begins, steps, strict=True)]
    stops = [(END if s > 0 else -END) if e is None else e for e, s in zip(ends, steps, strict=True)]
    vectors = (integers(g, *each) for each in (starts, stops, range(len(starts)), steps))
    return g.emit("Slice", data, *vectors)


@translates("slice_axis")
def slice_axis(g: Emitter, data: Value, *, axis: int, begin: int, end: int | None) -> Value:
    stop = END if end is None else end
    return g.emit("Slice", data, integers(g, begin), integers(g, stop), integers(g, axis))


@translates("slice_like")
def slice_like(g: Emitter, data: Value, shape_like: Value, *, axes: Any = ()) -> Value:
    if as_list(axes):
        listed = integers(g, *as_list(axes))
    else:
        zero, one = (g.constant(np.array(value, np.int64)) for value in (0, 1))
        listed = g.emit("Range", zero, rank_of(g, shape_like), one)
    stops = g.emit("Gather", g.emit("Shape", shape_like), listed)
    return g.emit("Slice", data, g.emit("Sub", stops, stops), stops, listed)


@translates("Crop")
def crop(
    g: Emitter,
    data: Value,
    crop_like: Value = None,
    *,
    offset: Any = (0, 0),
    h_w: Any = (0, 0),
    center_crop: bool = False,
) -> Value:
    size = integers(g, *h_w) if crop_like is None else g.emit("Shape", crop_like, start=2)
    starts = integers(g, *offset)
    if center_crop:
        margins = g.emit("Sub", g.emit("Shape", data, start=2), size)
        starts = g.emit("Div", margins, integers(g, 2))
    return g.emit("Slice", data, starts, g.emit("Add", starts, size), integers(g, 2, 3))
