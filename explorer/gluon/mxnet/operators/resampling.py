"""Operators that change an image's size."""

from typing import Any

import numpy as np

from explorer.gluon.mxnet.operators.layers import deconvolution
from explorer.gluon.mxnet.operators.registry import (
    Builder,
    Value,
    as_list,
    refuse,
    translates,
)


def _resized(g: Builder, data: Value, size: Value, **method: Any) -> Value:
    return g.emit("Resize", data, None, None, size, axes=[2, 3], **method)


@translates("UpSampling")
def upsampling(
    g: Builder,
    *data: Value,
    scale: int,
    sample_type: str,
    num_filter: int = 0,
    multi_input_mode: str = "concat",
) -> Value:
    if sample_type == "bilinear":
        return deconvolution(
            g,
            *data,
            kernel=[2 * scale - scale % 2] * 2,
            stride=[scale] * 2,
            pad=[scale // 2] * 2,
            num_filter=num_filter,
            num_group=num_filter,
        )
    size = g.emit("Mul", g.emit("Shape", data[0], start=2), g.integers(scale))
    method = {"coordinate_transformation_mode": "half_pixel", "mode": "nearest"}
    parts = [_resized(g, x, size, **method) for x in data]
    if len(parts) == 1:
        return parts[0]
    return g.emit("Sum", *parts) if multi_input_mode == "sum" else g.emit("Concat", *parts, axis=1)


@translates("_contrib_BilinearResize2D")
def bilinear_resize(
    g: Builder,
    data: Value,
    like: Value = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: str = "size",
    align_corners: bool = True,
) -> Value:
    if mode == "like":
        size = g.emit("Shape", like, start=2)
    elif mode != "size":
        raise refuse("BilinearResize2D", mode=mode)
    elif scale_height is None:
        size = g.integers(height, width)
    else:
        scales = g.constant(np.array([scale_height, scale_width or scale_height], np.float32))
        lengths = g.converted(g.emit("Shape", data, start=2), np.float32)
        size = g.as_indices(g.emit("Mul", lengths, scales))
    transform = "align_corners" if align_corners else "pytorch_half_pixel"
    return _resized(g, data, size, mode="linear", coordinate_transformation_mode=transform)


@translates("_contrib_AdaptiveAvgPooling2D")
def adaptive_average_pooling(g: Builder, data: Value, *, output_size: Any = ()) -> Value:
    size = (2 * (as_list(output_size) or [1]))[:2]
    if size == [1, 1]:
        return g.emit("GlobalAveragePool", data)
    return g.emit("AdaptiveAveragePool", data, size=size)
