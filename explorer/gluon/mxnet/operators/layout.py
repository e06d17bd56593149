"""Operators that rearrange tensors, and those that make one from a shape."""

from collections.abc import Sequence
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


@translates("Flatten", "flatten")
def flatten(g: Builder, data: Value) -> Value:
    return g.emit("Flatten", data)


@translates("Reshape", "reshape")
def reshape(
    g: Builder,
    data: Value,
    *,
    shape: Any = (),
    reverse: bool = False,
    target_shape: Any = (),
    keep_highest: bool = False,
) -> Value:
    codes = as_list(shape)
    if not codes and any(as_list(target_shape)):
        codes = [size or -1 for size in as_list(target_shape)]
        codes[0] = 0 if keep_highest else codes[0]
    if not reverse and min(codes, default=0) >= -1:
        return g.emit("Reshape", data, g.integers(*codes))
    sizes = g.emit("Shape", data)
    if reverse:
        target = _flipped(g, _decode(g, _flipped(g, sizes, [0]), codes[::-1]), [0])
    else:
        target = _decode(g, sizes, codes)
    return g.emit("Reshape", data, target)


def _decode(g: Builder, sizes: Value, codes: list[int]) -> Value:
    """Return a shape: 0 copies an axis, -1 infers, -2 copies the rest, -3 merges, -4 splits."""

    def size(axis: int) -> Value:
        return g.emit("Gather", sizes, g.integers(axis))

    parts: list[Value] = []
    remaining, axis = iter(codes), 0
    for code in remaining:
        if code == -2:
            parts.append(g.emit("Slice", sizes, g.integers(axis), g.integers(END)))
        elif code == -3:
            parts.append(g.emit("Mul", size(axis), size(axis + 1)))
            axis += 1
        elif code == -4:
            pair = [next(remaining, 0), next(remaining, 0)]
            if max(pair) < 1 or 0 in pair:
                raise refuse("Reshape", shape=tuple(codes))
            rest = g.emit("Div", size(axis), g.integers(max(pair)))
            parts += [rest if length == -1 else length for length in pair]
        else:
            parts.append(code or size(axis))
        axis += 1
    return g.shape_from(*parts)


@translates("reshape_like")
def reshape_like(
    g: Builder,
    lhs: Value,
    rhs: Value,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Value:
    before = g.emit("Shape", lhs, end=lhs_begin or 0)
    middle = g.emit("Shape", rhs, start=rhs_begin or 0, end=END if rhs_end is None else rhs_end)
    after = g.emit("Shape", lhs, start=END if lhs_end is None else lhs_end)
    return g.emit("Reshape", lhs, g.shape_from(before, middle, after))


@translates("expand_dims")
def expand_dims(g: Builder, data: Value, *, axis: int) -> Value:
    return g.emit("Unsqueeze", data, g.integers(axis))


@translates("squeeze")
def squeeze(g: Builder, data: Value, *, axis: Any = None) -> Value:
    axes = None if axis is None else g.integers(*as_list(axis))
    return g.with_an_axis(g.emit("Squeeze", data, axes))


@translates("transpose")
def transpose(g: Builder, data: Value, *, axes: Any = ()) -> Value:
    return g.emit("Transpose", data, **({"perm": as_list(axes)} if axes else {}))


@translates("SwapAxis", "swapaxes")
def swap_axes(g: Builder, data: Value, *, dim1: int = 0, dim2: int = 0) -> Value:
    return g.emit("SwapAxes", data, axes=[dim1, dim2])


@translates("Concat", "concat", "_rnn_param_concat")
def concat(g: Builder, *data: Value, dim: int = 1) -> Value:
    return g.emit("Concat", *data, axis=dim)


@translates("stack")
def stack(g: Builder, *data: Value, axis: int = 0) -> Value:
    return g.emit("Concat", *(expand_dims(g, x, axis=axis) for x in data), axis=axis)


@translates("SliceChannel", "split")
def split(
    g: Builder, data: Value, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False
) -> Sequence[Value]:
    parts = g.emit_all("Split", num_outputs, data, axis=axis)
    return [squeeze(g, part, axis=axis) for part in parts] if squeeze_axis else parts


@translates("tile")
def tile(g: Builder, data: Value, *, reps: Any) -> Value:
    # Whichever is shorter, the shape or the repeats, gets leading ones.
    repeats = as_list(reps)
    data = g.emit("Expand", data, g.integers(*[1] * len(repeats)))
    ones = g.ones_for_axes(g.emit("Shape", data, end=-len(repeats)))
    return g.emit("Tile", data, g.shape_from(ones, *repeats))


@translates("repeat")
def repeat(g: Builder, data: Value, *, repeats: int, axis: int | None = None) -> Value:
    if axis is None:
        data, axis = g.emit("Reshape", data, g.integers(-1)), 0
    zero, one, times = map(g.integer, (0, 1, repeats))
    length = g.emit("Mul", g.emit("Squeeze", g.size_of(data, axis)), times)
    return g.emit(
        "Gather", data, g.emit("Div", g.emit("Range", zero, length, one), times), axis=axis
    )


def _flipped(g: Builder, data: Value, axes: list[int]) -> Value:
    back, start = g.integers(*[-1] * len(axes)), g.integers(*[-END] * len(axes))
    return g.emit("Slice", data, back, start, g.integers(*axes), back)


@translates("reverse", "flip")
def flip(g: Builder, data: Value, *, axis: Any) -> Value:
    return _flipped(g, data, as_list(axis))


@translates("broadcast_to")
def broadcast_to(g: Builder, data: Value, *, shape: Any) -> Value:
    return g.emit("Expand", data, g.integers(*(size or 1 for size in as_list(shape))))


@translates("broadcast_axis", "broadcast_axes")
def broadcast_axis(g: Builder, data: Value, *, axis: Any = (), size: Any = ()) -> Value:
    sizes = g.integers(*as_list(size))
    return g.emit("Expand", data, g.with_sizes(g.emit("Shape", data), as_list(axis), sizes))


@translates("broadcast_like")
def broadcast_like(
    g: Builder, lhs: Value, rhs: Value, *, lhs_axes: Any = None, rhs_axes: Any = None
) -> Value:
    shape = g.emit("Shape", rhs)
    if lhs_axes is not None:
        sizes = g.emit("Gather", shape, g.integers(*as_list(rhs_axes)))
        shape = g.with_sizes(g.emit("Shape", lhs), as_list(lhs_axes), sizes)
    return g.emit("Expand", lhs, shape)


@translates("Pad", "pad")
def pad(g: Builder, data: Value, *, mode: str, pad_width: Any, constant_value: float = 0) -> Value:
    if mode not in ("constant", "edge", "reflect"):
        raise refuse("Pad", mode=mode)
    pads = g.integers(*pad_width[::2], *pad_width[1::2])
    return g.emit("Pad", data, pads, g.scalar(constant_value, data), mode=mode)


@translates("depth_to_space")
def depth_to_space(g: Builder, data: Value, *, block_size: int) -> Value:
    return g.emit("DepthToSpace", data, blocksize=block_size)


@translates("space_to_depth")
def space_to_depth(g: Builder, data: Value, *, block_size: int) -> Value:
    return g.emit("SpaceToDepth", data, blocksize=block_size)


@translates("shape_array")
def shape_array(g: Builder, data: Value) -> Value:
    return g.emit("Shape", data)


@translates("_full", "full")
def full(g: Builder, *, shape: Any, value: float, dtype: object = "float32") -> Value:
    # A size of 0 stands for the batch, along which a size of 1 broadcasts.
    sizes = g.integers(*(size or 1 for size in as_list(shape)))
    return g.emit("ConstantOfShape", sizes, value=np.full(1, value, parse_dtype(dtype)))


def _filled(name: str, value: int) -> None:
    @translates(f"_{name}", name)
    def of_shape(g: Builder, *, shape: Any, dtype: object = "float32") -> Value:
        return full(g, shape=shape, value=value, dtype=dtype)

    @translates(f"{name}_like")
    def like(g: Builder, data: Value, *, dtype: object = None) -> Value:
        # MXNet accepts a dtype, and ignores it.
        fill = np.full(1, value, g.dtype(data))
        return g.emit("ConstantOfShape", g.emit("Shape", data), value=fill)


_filled("zeros", 0)
_filled("ones", 1)


@translates("_arange", "arange")
def arange(
    g: Builder,
    *,
    start: float = 0,
    stop: float | None = None,
    step: float = 1,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: object = "float32",
) -> Value:
    if infer_range:
        raise refuse("arange", infer_range=True)
    values = np.arange(start, stop, step) if stop is not None else np.arange(0, start, step)
    return g.constant(values.repeat(repeat).astype(parse_dtype(dtype)))
