"""Narrow formats as QuantizeLinear and DequantizeLinear, which compute in float32 as a run does."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout, Shape
from explorer.importers.onnx.tensors import CODES
from explorer.quantize.scales import static_scale
from explorer.runtime.compile import CompiledPlan
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.initializers import Initializers
from explorer.targets.onnx.saturation import saturated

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


def narrow_weight(
    g: NodeEmitter,
    stored: Initializers,
    key: str,
    layout: QuantLayout,
    dtype: FloatFormat,
    *,
    transposed: bool,
) -> Value:
    """Return a weight as its reader gets it, from its elements and their scales."""
    # A loop would repeat this, and ONNX Runtime's optimiser fails on it in any subgraph.
    with g.in_main_graph():
        y = g.shared(key, lambda: _dequantized_weight(g, stored, key, layout, transposed))
    scales = [stored.tensors[each] for each in stored.entries[key]["scales"]]
    scales[0] = scales[0].view(layout.format.scale.dtype)
    largest = np.prod([scale.astype(np.float64).max(initial=0) for scale in scales])
    return _rounded(g, y, float(largest), layout, dtype)


def narrow_input(g: NodeEmitter, x: Value, layout: QuantLayout, dtype: FloatFormat) -> Value:
    """Take an activation through a format with a calibrated scale, and back."""
    step, element = static_scale(layout), layout.format.element.dtype

    def through() -> Value:
        scale, zero = g.scalar(float(step), _FLOAT), g.scalar(0, element)
        (codes,) = g.add("QuantizeLinear", [g.cast(x, _FLOAT), scale, zero], [element], {})
        return g.emit("DequantizeLinear", codes, scale, zero)

    return _rounded(g, g.shared((x, layout), through), float(step), layout, dtype)


def _rounded(
    g: NodeEmitter, y: Value, scale: float, layout: QuantLayout, dtype: FloatFormat
) -> Value:
    if not dtype.holds(FLOAT32) and -layout.format.element.lowest * scale > dtype.max:
        return g.shared((y, dtype), lambda: saturated(g, y, dtype))
    return g.cast(y, dtype.dtype)


def _dequantized_weight(
    g: NodeEmitter, stored: Initializers, key: str, layout: QuantLayout, transposed: bool
) -> Value:
    g.require(13)
    fmt, shape = layout.format, tuple(stored.entries[key]["shape"])
    if transposed:
        shape, layout = shape[::-1], replace(layout, axes=tuple(1 - a for a in layout.axes))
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

    elements = stored.typed(key, fmt.element.dtype, held, transposed=transposed)
    scales = stored.typed(first, scale_dtype, scale_shape, transposed=transposed)
    if second:
        scales = g.emit("DequantizeLinear", scales, stored.plain(second[0]))
    if scale_shape and "axis" not in given:
        # DequantizeLinear has channels along one axis only.
        return g.emit("Mul", g.emit("DequantizeLinear", elements, g.scalar(1, _FLOAT)), scales)
    y = g.emit("DequantizeLinear", elements, scales, **given)
    return y if held == shape else g.emit("Reshape", y, g.integers(*shape))
