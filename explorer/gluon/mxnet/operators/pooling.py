"""Pooling, whose last window MXNet keeps even where ONNX's ``ceil_mode`` would drop it."""

import math
from typing import Any

from explorer.gluon.mxnet.operators.layers import window_geometry
from explorer.gluon.mxnet.operators.registry import (
    Builder,
    Value,
    refuse,
    translates,
)

Geometry = dict[str, list[int]]


@translates("Pooling")
def pooling(
    g: Builder,
    data: Value,
    *,
    kernel: Any = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    stride: Any = (),
    pad: Any = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Value:
    geometry = window_geometry("Pooling", kernel, stride, pad, layout)
    if pool_type not in ("max", "avg", "sum", "lp") or pooling_convention not in ("valid", "full"):
        raise refuse("Pooling", pool_type=pool_type, pooling_convention=pooling_convention)
    full = pooling_convention == "full"
    extended = _with_overhang(geometry) if full else geometry
    if pool_type in ("sum", "lp"):
        power = 1 if pool_type == "sum" else p_value
        if power not in (1, 2, 3):
            raise refuse("Pooling", pool_type=pool_type, p_value=p_value)
        terms = data if power == 1 else g.emit("Pow", data, g.scalar(power, data))
        return _root(g, _global_sums(g, terms) if global_pool else _sums(g, terms, extended), power)
    if global_pool:
        return g.emit("GlobalMaxPool" if pool_type == "max" else "GlobalAveragePool", data)
    if pool_type == "max":
        return g.emit("MaxPool", data, **extended)
    include = int(count_include_pad in (None, True))
    y = g.emit("AveragePool", data, ceil_mode=int(full), count_include_pad=include, **geometry)
    return _with_empty_windows(g, y, data, geometry) if full else y


@translates("Pooling_v1")
def pooling_v1(
    g: Builder,
    data: Value,
    *,
    kernel: Any = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    stride: Any = (),
    pad: Any = (),
) -> Value:
    """Pool as early MXNet did: pad with zeros even for a maximum, divide by the whole kernel."""
    if pool_type not in ("max", "avg", "sum") or pooling_convention not in ("valid", "full"):
        raise refuse("Pooling_v1", pool_type=pool_type, pooling_convention=pooling_convention)
    if global_pool:
        return pooling(g, data, pool_type=pool_type, global_pool=True)
    geometry = window_geometry("Pooling_v1", kernel, stride, pad, None)
    if pool_type == "max" and any(pads := geometry["pads"]):
        data = g.emit("Pad", data, g.integers(*[0, 0, *pads[: len(pads) // 2]] * 2))
        geometry["pads"] = [0] * len(pads)
    if pooling_convention == "full":
        geometry = _with_overhang(geometry)
    if pool_type == "max":
        return g.emit("MaxPool", data, **geometry)
    if pool_type == "sum":
        return _sums(g, data, geometry)
    return g.emit("AveragePool", data, count_include_pad=1, **geometry)


def _with_overhang(geometry: Geometry) -> Geometry:
    """Pad the ends so that a last, partial window fits."""
    _, strides, pads = geometry.values()
    ends = [low + step - 1 for low, step in zip(pads, strides, strict=False)]
    return geometry | {"pads": pads[: len(strides)] + ends}


def _with_empty_windows(g: Builder, y: Value, data: Value, geometry: Geometry) -> Value:
    """Add a zero for a last window that starts after the data. MXNet gives 0 or NaN there."""
    axes = list(zip(*geometry.values(), strict=False))
    if all(stride <= kernel - pad for kernel, stride, pad in axes):
        return y
    margins = g.integers(*(2 * pad - kernel + 2 * stride - 1 for kernel, stride, pad in axes))
    reach = g.emit("Add", g.emit("Shape", data, start=2), margins)
    counts = g.emit("Div", reach, g.integers(*geometry["strides"]))
    missing = g.emit("Sub", counts, g.emit("Shape", y, start=2))
    return g.emit("Pad", y, g.shape_from(*[0] * (len(axes) + 4), missing))


def _sums(g: Builder, data: Value, geometry: Geometry) -> Value:
    y = g.emit("AveragePool", data, count_include_pad=1, **geometry)
    return g.emit("Mul", y, g.scalar(math.prod(geometry["kernel_shape"]), y))


def _global_sums(g: Builder, data: Value) -> Value:
    sums = g.emit("ReduceSum", g.emit("Reshape", data, g.integers(0, 0, -1)), g.integers(2))
    ones = g.ones_for_axes(g.emit("Shape", data, start=2))
    return g.emit("Reshape", sums, g.shape_from(0, 0, ones))


def _root(g: Builder, x: Value, degree: int) -> Value:
    """Return a root. MXNet sums signed powers, so an odd root keeps the sign."""
    if degree < 3:
        return x if degree == 1 else g.emit("Sqrt", x)
    size = g.emit("Pow", g.emit("Abs", x), g.scalar(1 / degree, x))
    return g.emit("Mul", g.emit("Sign", x), size)
