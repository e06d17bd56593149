"""Operators on 8-bit tensors, from ONNX Runtime's static and dynamic quantisers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.importers.onnx.contrib.expansion import Expander, expands
from explorer.importers.onnx.tensors import CODES
from explorer.ops.convolution import convolve


def dequantized(g: Expander, x: str, scale: str, zero: str | None) -> str:
    return g.emit("DequantizeLinear", x, scale, zero)


def _quantized(g: Expander, x: str, scale: str, zero: str | None, like: str) -> str:
    return g.emit("QuantizeLinear", x, scale, zero, output_dtype=CODES[g.dtype(zero or like)])


def _on_channels_first(g: Expander, x: str, rank: int, compute: Callable[[str], str]) -> str:
    y = compute(g.emit("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return g.emit("Transpose", y, perm=[0, *range(2, rank), 1])


@expands("QuantizeLinear")
def _(g: Expander, x: str, scale: str, zero: str | None = None, *, axis: int = 1) -> str:
    code = CODES[g.dtype(zero) if zero else np.dtype(np.uint8)]
    return g.emit("QuantizeLinear", x, scale, zero, axis=axis, output_dtype=code)


@expands("DequantizeLinear")
def _(g: Expander, x: str, scale: str, zero: str | None = None, *, axis: int = 1) -> str:
    return g.emit("DequantizeLinear", x, scale, zero, axis=axis)


def scaled_product(
    g: Expander,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str | None = None,
    b_zero: str | None = None,
    bias: str | None = None,
) -> str:
    total = g.cast(g.emit("MatMulInteger", a, b, a_zero, b_zero), np.float32)
    factor = g.emit("Mul", g.cast(a_scale, np.float32), g.cast(b_scale, np.float32))
    return g.plus(g.cast(g.emit("Mul", total, factor), g.dtype(a_scale)), bias)


@expands("MatMulIntegerToFloat")
def _(
    g: Expander,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str | None = None,
    b_zero: str | None = None,
    bias: str | None = None,
) -> str:
    if bias and g.ranks.of(a_scale) not in (0, 1):
        # ONNX Runtime applies a scale for each row last, and so to the bias as well.
        one, shape = g.integers(1), g.emit("Shape", a_scale)
        last = g.emit("Gather", g.emit("Concat", one, shape, axis=0), g.integers(-1))
        has_rows = g.emit("Greater", g.emit("Size", shape), one)
        by_row = g.emit("And", has_rows, g.emit("Equal", last, one))
        bias = g.emit("Mul", bias, g.emit("Where", by_row, a_scale, g.scalar(1, a_scale)))
    return scaled_product(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@expands("DynamicQuantizeMatMul")
def _(
    g: Expander, a: str, b: str, b_scale: str, b_zero: str | None = None, bias: str | None = None
) -> str:
    codes, scale, zero = g.emit_all("DynamicQuantizeLinear", 3, a)
    return scaled_product(g, codes, b, scale, b_scale, zero, b_zero, bias)


@expands("QGemm")
def _(
    g: Expander,
    a: str,
    a_scale: str,
    a_zero: str | None,
    b: str,
    b_scale: str,
    b_zero: str | None,
    c: str | None = None,
    y_scale: str | None = None,
    y_zero: str | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    left = g.emit("Transpose", a, perm=[1, 0]) if transA else a
    right = g.emit("Transpose", b, perm=[1, 0]) if transB else b
    total = g.cast(g.plus(g.emit("MatMulInteger", left, right, a_zero, b_zero), c), np.float32)
    factor = g.emit("Mul", g.times(a_scale, alpha), b_scale)
    if not y_scale:
        return g.emit("Mul", total, factor)
    steps = g.emit("Mul", total, g.emit("Div", factor, y_scale))
    return _quantized(g, steps, g.scalar(1, steps), y_zero, a)


@expands("QLinearAdd", "QLinearMul")
def _(
    g: Expander,
    a: str,
    a_scale: str,
    a_zero: str | None,
    b: str,
    b_scale: str,
    b_zero: str | None,
    y_scale: str,
    y_zero: str | None = None,
) -> str:
    operands = dequantized(g, a, a_scale, a_zero), dequantized(g, b, b_scale, b_zero)
    return _quantized(g, g.emit(g.op.removeprefix("QLinear"), *operands), y_scale, y_zero, a)


@expands("QLinearSigmoid", "QLinearLeakyRelu")
def _(
    g: Expander,
    x: str,
    x_scale: str,
    x_zero: str | None,
    y_scale: str,
    y_zero: str | None = None,
    **attributes: Any,
) -> str:
    y = g.emit(g.op.removeprefix("QLinear"), dequantized(g, x, x_scale, x_zero), **attributes)
    return _quantized(g, y, y_scale, y_zero, x)


@expands("QLinearSoftmax")
def _(
    g: Expander,
    x: str,
    x_scale: str,
    x_zero: str | None,
    y_scale: str,
    y_zero: str | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> str:
    shares = g.emit("Softmax", dequantized(g, x, x_scale, x_zero), axis=axis, opset=opset)
    # ONNX Runtime divides 1 into a whole number of steps.
    steps = g.emit("Mul", shares, g.emit("Floor", g.emit("Reciprocal", y_scale)))
    return _quantized(g, steps, g.scalar(1, steps), y_zero, x)


@expands("QLinearConcat")
def _(g: Expander, y_scale: str, y_zero: str, *triples: str, axis: int) -> str:
    if not triples or len(triples) % 3 or not all(triples):
        raise g.refusal("without a scale and a zero point for each tensor")
    parts = (dequantized(g, *triples[at : at + 3]) for at in range(0, len(triples), 3))
    return _quantized(g, g.emit("Concat", *parts, axis=axis), y_scale, y_zero, y_zero)


@expands("QLinearWhere")
def _(
    g: Expander,
    condition: str,
    a: str,
    a_scale: str,
    a_zero: str | None,
    b: str,
    b_scale: str,
    b_zero: str | None,
    y_scale: str,
    y_zero: str | None = None,
) -> str:
    choices = dequantized(g, a, a_scale, a_zero), dequantized(g, b, b_scale, b_zero)
    return _quantized(g, g.emit("Where", condition, *choices), y_scale, y_zero, a)


@expands("QLinearGlobalAveragePool")
def _(
    g: Expander,
    x: str,
    x_scale: str,
    x_zero: str | None,
    y_scale: str,
    y_zero: str | None = None,
    *,
    channels_last: int = 0,
) -> str:
    def turned(y: str) -> str:
        # The mean does not mind the order of the other axes, so their number need not be known.
        return g.emit("SwapAxes", y, axes=[1, -1]) if channels_last else y

    mean = g.emit("GlobalAveragePool", dequantized(g, turned(x), x_scale, x_zero))
    return turned(_quantized(g, mean, y_scale, y_zero, x))


@expands("QLinearAveragePool")
def _(
    g: Expander,
    x: str,
    x_scale: str,
    x_zero: str | None,
    y_scale: str,
    y_zero: str | None = None,
    *,
    kernel_shape: list[int],
    channels_last: int = 0,
    **geometry: Any,
) -> str:
    def pooled(codes: str) -> str:
        values = dequantized(g, codes, x_scale, x_zero)
        means = g.emit("AveragePool", values, kernel_shape=kernel_shape, **geometry)
        return _quantized(g, means, y_scale, y_zero, x)

    return _on_channels_first(g, x, len(kernel_shape) + 2, pooled) if channels_last else pooled(x)


@expands("NhwcMaxPool")
def _(g: Expander, x: str, *, kernel_shape: list[int], **geometry: Any) -> str:
    def pooled(codes: str) -> str:
        return g.emit("MaxPool", codes, kernel_shape=kernel_shape, **geometry)

    return _on_channels_first(g, x, len(kernel_shape) + 2, pooled)


@expands("QLinearConv")
def _(
    g: Expander,
    x: str,
    x_scale: str,
    x_zero: str,
    weight: str,
    *others: str | None,
    channels_last: int = 0,
    **geometry: Any,
) -> str:
    def convolved(codes: str) -> str:
        return g.emit("QLinearConv", codes, x_scale, x_zero, weight, *others, **geometry)

    if reason := convolve.objection(2, 1, geometry):
        raise g.refusal(reason)
    if not channels_last:
        return convolved(x)
    kernel = geometry.get("kernel_shape")
    if (rank := len(kernel) + 2 if kernel else g.ranks.of(weight)) is None:
        raise g.refusal("with channels_last and a kernel of unknown shape")
    return _on_channels_first(g, x, rank, convolved)
