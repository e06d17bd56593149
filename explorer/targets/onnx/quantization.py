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
from explorer.runtime.compile import CompiledPlan
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.initializers import Initializers
from explorer.targets.onnx.saturation import saturated
from explorer.targets.onnx.unpacking import is_foreign, unpacked

_FLOAT = FLOAT32.dtype
_E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


def best_transposed(compiled: CompiledPlan) -> set[tuple[str, QuantLayout]]:
    """Return the narrow weights that every reader transposes.

    Runtimes have fast kernels for a product with narrow weights only if nothing comes between.
    """
    verdicts: dict[tuple[str, QuantLayout], bool] = {}
    for node, step in zip(compiled.graph.nodes, compiled.steps, strict=True):
        for slot, layout in step.narrows.items():
            if node.inputs[slot] in compiled.graph.weights:
                copy = node.inputs[slot], layout
                transposes = (node.op, slot) == ("Gemm", 1) and bool(node.attributes.get("transB"))
                verdicts[copy] = transposes and verdicts.get(copy, True)
    return {copy for copy, verdict in verdicts.items() if verdict}


class Form(NamedTuple):
    """How a weight is to reach its reader."""

    transposed: bool
    unsigned: bool  # Whether int8 codes are written as uint8, with a zero point of 128.
    restored: bool  # Whether a balanced one is scaled back.
    divisor: Balance | None  # Of its output channels, for the next product's balance.


def narrow_weight(
    g: NodeEmitter,
    stored: Initializers,
    key: str,
    layout: QuantLayout,
    dtype: FloatFormat,
    form: Form,
) -> Value:
    """Return a weight as its reader gets it, from its elements and their scales."""
    # A loop would repeat this, and ONNX Runtime's optimiser fails on it in any subgraph.
    with g.in_main_graph():
        y = g.shared((key, form), lambda: _dequantized_weight(g, stored, key, layout, form))
    scales = [stored.tensors[each] for each in stored.entries[key]["scales"]]
    scales[0] = scales[0].view(layout.format.scale.dtype)
    largest = np.prod([abs(scale.astype(np.float64)).max(initial=0) for scale in scales])
    if layout.balance and form.restored:
        shape = tuple(stored.entries[key]["shape"])
        balance = _transposed(layout.balance) if form.transposed else layout.balance
        y = g.emit("Div", y, stored.factors(balance, shape))
        largest /= float(balance.factors.min())
    return _rounded(g, y, float(largest), layout, dtype)


def narrow_input(
    g: NodeEmitter,
    x: Value,
    layout: QuantLayout,
    dtype: FloatFormat,
    shape: Shape,
    factors: tuple[Value | None, Value | None],
) -> Value:
    """Take an activation through its format and back, with factors before and after."""
    element, (before, after) = layout.format.element, factors
    step, zero_point = (1.0, 0.0) if layout.range is None else static_scale(layout)

    def rounded(y: Value) -> Value:
        scale, zero = g.scalar(step, _FLOAT), g.scalar(zero_point, element.dtype)
        (codes,) = g.add("QuantizeLinear", [y, scale, zero], [element.dtype], {})
        return g.emit("DequantizeLinear", codes, scale, zero)

    def through() -> Value:
        y = g.cast(x, _FLOAT)
        y = g.emit("Div", y, before) if before else y
        if layout.range is None:
            axes = g.integers(*layout.summed(shape))
            scales = g.emit(
                "Div",
                g.emit("ReduceMax", g.emit("Abs", y), axes, keepdims=1),
                g.scalar(element.max, _FLOAT),
            )
            scales = g.emit("Max", scales, g.scalar(FLOAT32.smallest_normal, _FLOAT))
            y = g.emit("Mul", rounded(g.emit("Div", y, scales)), scales)
        else:
            y = rounded(y)
        return g.emit("Mul", y, after) if after else y

    largest = math.inf if layout.range is None else step
    largest *= float(layout.balance.factors.max()) if layout.balance else 1
    return _rounded(g, g.shared((x, layout, factors), through), largest, layout, dtype)


def _rounded(
    g: NodeEmitter, y: Value, scale: float, layout: QuantLayout, dtype: FloatFormat
) -> Value:
    element = layout.format.element
    if not dtype.holds(FLOAT32) and max(-element.lowest, element.max) * scale > dtype.max:
        return g.shared((y, dtype), lambda: saturated(g, y, dtype))
    return g.cast(y, dtype.dtype)


def _transposed(balance: Balance) -> Balance:
    return replace(balance, axis=1 - balance.axis)


def _dequantized_weight(
    g: NodeEmitter, stored: Initializers, key: str, layout: QuantLayout, form: Form
) -> Value:
    g.require(13)
    transposed, divisor = form.transposed, form.divisor
    fmt, shape = layout.format, tuple(stored.entries[key]["shape"])
    if transposed:
        shape, layout = shape[::-1], replace(layout, axes=tuple(1 - a for a in layout.axes))
        divisor = divisor and _transposed(divisor)
    first, *second = stored.entries[key]["scales"]
    scale_dtype = fmt.scale.dtype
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
    dtype = np.dtype(np.uint8) if is_shifted else fmt.element.dtype

    def codes(name: str, own: Shape) -> Value:
        if not is_foreign(fmt.element):
            return stored.typed(name, dtype, own, transposed=transposed)
        if not (transposed and len(own) == 2):
            return unpacked(g, stored.plain(name), fmt.element, own)
        return g.emit(
            "Transpose", unpacked(g, stored.plain(name), fmt.element, own[::-1]), perm=[1, 0]
        )

    elements = codes(key, held)
    scales = stored.typed(first, scale_dtype, scale_shape, transposed=transposed)
    if second:
        scales = g.emit("DequantizeLinear", scales, stored.plain(second[0]))
    elif scale_dtype == np.float16:  # The result would be float16 too.
        scales = g.cast(scales, _FLOAT)
    if divisor:
        along = divisor if len(scale_shape) > 1 else replace(divisor, axis=0)
        scales = g.emit("Div", scales, stored.factors(along, scale_shape or (1,)))
    zeros = g.constant(np.full(scale_shape, 128, np.uint8)) if is_shifted else None
    if name := stored.entries[key].get("zero_points"):
        zeros = codes(name, scale_shape)
    if scale_shape and "axis" not in given:
        # DequantizeLinear has channels along one axis only.
        one = g.scalar(1, _FLOAT)
        y = g.emit("DequantizeLinear", elements, one)
        y = g.emit("Sub", y, g.emit("DequantizeLinear", zeros, one)) if zeros else y
        return g.emit("Mul", y, scales)
    y = g.emit("DequantizeLinear", elements, scales, zeros, **given)
    return y if held == shape else g.emit("Reshape", y, g.integers(*shape))
