"""Narrow formats as QuantizeLinear and DequantizeLinear, which compute in float32 as a run does."""

import math
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from explorer.formats.balance import Balance
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout, Shape
from explorer.importers.onnx.tensors import CODES
from explorer.quantize.scales import static_scale
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.narrow_weights import NarrowWeight
from explorer.targets.onnx.saturation import saturated

_FLOAT = FLOAT32.dtype
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


class Codes(NamedTuple):
    """A quantised activation."""

    values: Value
    scale: Value
    zero: Value
    token_scales: Value | None = None  # Of a dynamic format. They multiply `scale`.


class Form(NamedTuple):
    """How a weight is to reach its reader."""

    transposed: bool
    unsigned: bool  # Whether int8 codes are written as uint8, with a zero point of 128.
    restored: bool  # Whether a balanced one is scaled back.
    divisor: Balance | None  # Of its output channels, for the next product's balance.


def narrow_weight(g: NodeEmitter, weight: NarrowWeight, dtype: FloatFormat, form: Form) -> Value:
    """Return a weight as its reader gets it, from its elements and their scales."""
    # A loop would repeat this, and ONNX Runtime's optimiser fails on it in any subgraph.
    with g.in_main_graph():
        y = g.shared((weight.key, form), lambda: _dequantized_weight(g, weight, form))
    layout, largest = weight.layout, weight.largest_scale
    if layout.balance and form.restored:
        balance = transposed_balance(layout.balance) if form.transposed else layout.balance
        y = g.emit("Div", y, weight.stored.factors(balance, weight.shape))
        largest /= float(balance.factors.min())
    return in_dtype(g, y, largest, layout, dtype)


def scale_and_zero(g: NodeEmitter, layout: QuantLayout, unsigned: bool) -> tuple[Value, Value]:
    """With ``unsigned``, int8 is written as uint8, which rounds alike."""
    step, zero = (1.0, 0.0) if layout.range is None else static_scale(layout)
    if unsigned and layout.format.element.name == "int8":
        return g.scalar(step, _FLOAT), g.scalar(128, np.uint8)
    return g.scalar(step, _FLOAT), g.scalar(zero, layout.format.element.dtype)


def quantized(
    g: NodeEmitter, x: Value, layout: QuantLayout, rank: int, factors: Value | None, unsigned: bool
) -> Codes:
    """Divide an activation by any factors, and round it. Its readers share the result."""
    x = g.cast(x, _FLOAT)
    y = g.shared((x, factors), lambda: g.emit("Div", x, factors)) if factors else x

    def token_scales() -> Value:
        largest = g.emit(
            "ReduceMax", g.emit("Abs", y), g.integers(*layout.summed((1,) * rank)), keepdims=1
        )
        scales = g.emit("Div", largest, g.scalar(layout.format.element.max, _FLOAT))
        return g.emit("Max", scales, g.scalar(FLOAT32.smallest_normal, _FLOAT))

    scales = None if layout.range is not None else g.shared((y, layout, "scales"), token_scales)
    scale, zero = scale_and_zero(g, layout, unsigned)

    def rounded() -> Value:
        scaled = g.emit("Div", y, scales) if scales else y
        return g.add("QuantizeLinear", [scaled, scale, zero], [zero.dtype], {})[0]

    return Codes(g.shared((y, layout, "codes"), rounded), scale, zero, scales)


def meets_float_weight(compiled: CompiledPlan, index: int) -> bool:
    node = compiled.graph.nodes[index]
    has_weight = (
        node.op in ("Conv", "ConvTranspose", "Gemm") and node.inputs[1] in compiled.graph.stored
    )
    return has_weight and 1 not in compiled.steps[index].narrows


def as_floats(g: NodeEmitter, codes: Codes, *, spelled_out: bool) -> Value:
    """After a DequantizeLinear, ONNX Runtime may quantise a product's float weights on its own."""
    if not spelled_out or codes.zero.dtype.kind not in "iu":
        return g.emit("DequantizeLinear", *codes[:3])
    centred = g.emit("Sub", g.cast(codes.values, _FLOAT), g.cast(codes.zero, _FLOAT))
    return g.emit("Mul", centred, codes.scale)


def dequantized(
    g: NodeEmitter,
    codes: Codes,
    layout: QuantLayout,
    dtype: FloatFormat,
    factors: Value | None,
    spelled_out: bool,
) -> Value:
    def restored() -> Value:
        y = as_floats(g, codes, spelled_out=spelled_out)
        for each in filter(None, (codes.token_scales, factors)):
            y = g.emit("Mul", y, each)
        return y

    largest = math.inf if layout.range is None else static_scale(layout)[0]
    largest *= float(layout.balance.factors.max()) if layout.balance else 1
    return in_dtype(g, g.shared((codes, factors, spelled_out), restored), largest, layout, dtype)


def in_dtype(
    g: NodeEmitter, y: Value, scale: float, layout: QuantLayout, dtype: FloatFormat
) -> Value:
    element = layout.format.element
    if not dtype.holds(FLOAT32) and max(-element.lowest, element.max) * scale > dtype.max:
        return g.shared((y, dtype), lambda: saturated(g, y, dtype))
    return g.cast(y, dtype.dtype)


def transposed_balance(balance: Balance) -> Balance:
    return replace(balance, axis=1 - balance.axis)


def _dequantized_weight(g: NodeEmitter, weight: NarrowWeight, form: Form) -> Value:
    g.require(13)
    transposed, divisor, layout, shape = form.transposed, form.divisor, weight.layout, weight.shape
    fmt, scale_dtype, stored = layout.format, layout.format.scale.dtype, weight.stored
    if transposed:
        shape, layout = shape[::-1], replace(layout, axes=tuple(1 - a for a in layout.axes))
        divisor = divisor and transposed_balance(divisor)
    scale_shape = layout.scale_shape(shape)
    long_axes = [axis for axis, size in enumerate(scale_shape) if size != 1]
    held: Shape = shape
    given = {"output_dtype": CODES[_FLOAT]} if scale_dtype == _E8M0 else {}
    if not long_axes:
        scale_shape = ()
    elif fmt.has_blocks:
        # Blocks run along one axis, so a convolution's filters are stored flat.
        start, stop = layout.span(shape)
        held = (*shape[:start], layout.folded(shape)[1], *shape[stop:])
        given |= {"axis": start, "block_size": layout.block(shape)}
    elif len(long_axes) == 1:
        scale_shape, given["axis"] = (shape[long_axes[0]],), long_axes[0]

    is_shifted = form.unsigned and fmt.element.name == "int8"
    elements = weight.codes(held, transposed, offset=128 * is_shifted)
    scales = weight.scales(scale_shape, transposed)
    if second := weight.second_scale():
        scales = g.emit("DequantizeLinear", scales, second)
    elif scale_dtype == np.float16:  # The result would be float16 too.
        scales = g.cast(scales, _FLOAT)
    if divisor:
        along = divisor if len(scale_shape) > 1 else replace(divisor, axis=0)
        scales = g.emit("Div", scales, stored.factors(along, scale_shape or (1,)))
    zeros = g.constant(np.full(scale_shape, 128, np.uint8)) if is_shifted else None
    zeros = zeros or weight.zero_points(scale_shape, transposed)
    if scale_shape and "axis" not in given:
        # DequantizeLinear has channels along one axis only.
        one = g.scalar(1, _FLOAT)
        y = g.emit("DequantizeLinear", elements, one)
        y = g.emit("Sub", y, g.emit("DequantizeLinear", zeros, one)) if zeros else y
        return g.emit("Mul", y, scales)
    y = g.emit("DequantizeLinear", elements, scales, zeros, **given)
    return y if held == shape else g.emit("Reshape", y, g.integers(*shape))
