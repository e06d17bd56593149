"""Reductions and ranking."""

from typing import Any

import numpy as np

from explorer.formats.floats import FLOAT32, format_of
from explorer.gluon.mxnet.operators.registry import (
    Builder,
    Value,
    as_list,
    refuse,
    translates,
)


def _reduce(g: Builder, op: str, data: Value, axis: Any, keepdims: bool, exclude: bool) -> Value:
    axes = as_list(axis)
    if not axes:
        # MXNet has no scalars: what is left of a whole tensor is a vector of one.
        y = g.emit(op, data, keepdims=int(keepdims))
        return y if keepdims else g.emit("Reshape", y, g.integers(1))
    listed = g.integers(*axes)
    if exclude:
        rank = g.emit("Shape", g.emit("Shape", data))
        ones = g.emit("ConstantOfShape", rank, value=np.ones(1, bool))
        zeros = g.constant(np.zeros(len(axes), bool))
        others = g.emit("NonZero", g.emit("ScatterElements", ones, listed, zeros))
        listed = g.emit("Reshape", others, g.integers(-1))
    y = g.emit(op, data, listed, keepdims=int(keepdims), noop_with_empty_axes=1)
    return y if keepdims else g.with_an_axis(y)


def _reduction(op: str, *names: str) -> None:
    @translates(*names)
    def translate(
        g: Builder, data: Value, *, axis: Any = None, keepdims: bool = False, exclude: bool = False
    ) -> Value:
        return _reduce(g, op, data, axis, keepdims, exclude)


_reduction("ReduceSum", "sum", "sum_axis")
_reduction("ReduceMean", "mean")
_reduction("ReduceProd", "prod")
_reduction("ReduceMax", "max", "max_axis")
_reduction("ReduceMin", "min", "min_axis")


@translates("norm")
def norm(
    g: Builder,
    data: Value,
    *,
    ord: int = 2,
    axis: Any = None,
    out_dtype: None = None,
    keepdims: bool = False,
) -> Value:
    if ord not in (1, 2) or out_dtype:
        raise refuse("norm", ord=ord, out_dtype=out_dtype)
    return _reduce(g, f"ReduceL{ord}", data, axis, keepdims, False)


def _as_floats(g: Builder, positions: Value, like: Value) -> Value:
    """Convert positions to the data's dtype, or to float32 where 16 bits would round them."""
    fmt = format_of(g.dtype(like))
    return g.converted(positions, FLOAT32.dtype if fmt and fmt.bits < 32 else g.dtype(like))


def _position_of(name: str, op: str) -> None:
    @translates(name)
    def translate(
        g: Builder, data: Value, *, axis: int | None = None, keepdims: bool = False
    ) -> Value:
        if axis is not None:
            positions = g.emit(op, data, axis=axis, keepdims=int(keepdims))
        else:
            positions = g.emit(op, g.emit("Reshape", data, g.integers(-1)), axis=0)
            if keepdims:
                positions = g.emit("Reshape", positions, g.ones_for_axes(g.emit("Shape", data)))
        return _as_floats(g, g.with_an_axis(positions), data)


_position_of("argmax", "ArgMax")
_position_of("argmin", "ArgMin")


@translates("argmax_channel")
def argmax_channel(g: Builder, data: Value) -> Value:
    return _as_floats(g, g.emit("ArgMax", data, axis=1, keepdims=0), data)


@translates("topk")
def top_k(
    g: Builder,
    data: Value,
    *,
    axis: int = -1,
    k: int = 1,
    ret_typ: str = "indices",
    is_ascend: bool = False,
    dtype: object = "float32",
) -> Any:
    if axis is None or ret_typ not in ("value", "indices", "both"):
        raise refuse("topk", axis=axis, ret_typ=ret_typ)
    count = g.integers(k) if k > 0 else g.size_of(data, axis)
    values, positions = g.emit_all("TopK", 2, data, count, axis=axis, largest=int(not is_ascend))
    if ret_typ == "value":
        return values
    positions = g.converted(positions, dtype)
    return (values, positions) if ret_typ == "both" else positions


@translates("sort")
def sort(g: Builder, data: Value, *, axis: int = -1, is_ascend: bool = True) -> Value:
    return top_k(g, data, axis=axis, k=0, ret_typ="value", is_ascend=is_ascend)


@translates("argsort")
def argsort(
    g: Builder, data: Value, *, axis: int = -1, is_ascend: bool = True, dtype: object = "float32"
) -> Value:
    return top_k(g, data, axis=axis, k=0, is_ascend=is_ascend, dtype=dtype)
