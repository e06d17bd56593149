"""The engine's operators as ONNX's, where the two differ or an opset matters."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.formats.floats import BFLOAT16, format_of
from explorer.graph.graph import Node
from explorer.importers.onnx.tensors import CODES
from explorer.ops.resize import BEFORE_OPSET_11
from explorer.targets.onnx import schemas
from explorer.targets.onnx.emitter import NodeEmitter, Value

Shapes = Mapping[str, tuple[int, ...]]
_FLOAT = CODES[np.dtype(np.float32)]
_OLD_SAMPLING = {"linear": "bilinear", "cubic": "bicubic"}
# ONNX does not say in which type these add up. Its reference evaluator uses that of the data, in
# which the sum of 4096 bfloat16 ones is 256, so their float32 sums are spelled out.
_LONG_SUMS = frozenset(
    """AveragePool CumSum GlobalAveragePool ReduceL1 ReduceLogSum ReduceLogSumExp ReduceMean
    ReduceSum ReduceSumSquare Softmax""".split()
)
# Values of attributes that came later than the attributes did.
_FIRST_OPSETS = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{
        (op, "reduction", reduction): opset
        for op in ("ScatterElements", "ScatterND")
        for reduction, opset in (("max", 18), ("min", 18), ("mean", 29))
    },
}


@dataclass(frozen=True)
class LoweringContext:
    """A node that is being written."""

    node: Node
    rank: int | None  # Of its first input, if a batch has reached it.
    near_float8: bool = False  # Whether the model has float8 inputs.

    @property
    def count(self) -> int:
        return len(self.node.outputs)


Lowering = Callable[..., Value | Sequence[Value]]
_LOWERINGS: dict[str, Lowering] = {}


def lowers(*ops: str) -> Callable[[Lowering], Lowering]:
    """Register ``lowering(g, context, *inputs, **attributes)``."""

    def register(lowering: Lowering) -> Lowering:
        _LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register


def lower(g: NodeEmitter, context: LoweringContext, inputs: Sequence[Value | None]) -> list[Value]:
    """Write a node. Its float outputs may come back wider than they are to be rounded."""
    operands, attributes = _with_attributes_as_inputs(g, context.node, inputs)
    for name, value in attributes.items():
        if isinstance(value, str):
            g.require(_FIRST_OPSETS.get((context.node.op, name, value), 0))
    if context.node.op in _LONG_SUMS and (x := operands[0]) and x.dtype == BFLOAT16.dtype:
        operands[0] = g.widened(x)
    outputs = _LOWERINGS.get(context.node.op, _as_it_is)(g, context, *operands, **attributes)
    return [outputs] if isinstance(outputs, Value) else list(outputs)


def _with_attributes_as_inputs(
    g: NodeEmitter, node: Node, inputs: Sequence[Value | None]
) -> tuple[list[Value | None], dict[str, Any]]:
    """Turn into inputs the axes, bounds and sizes that old opsets gave as attributes."""
    operands, attributes = list(inputs), dict(node.attributes)
    if attributes:
        operator = node.operator
        parameters = inspect.signature(operator.signature_of or operator.forward).parameters
        for slot, (name, parameter) in enumerate(parameters.items()):
            if name in attributes and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                operands += [None] * (slot + 1 - len(operands))
                value, first = np.array(attributes.pop(name)), operands[0]
                if first and operator.reads_values(slot):
                    operands[slot] = g.scalar(value.item(), first.dtype)
                else:
                    value = value.astype(np.float32 if name == "scales" else np.int64)
                    operands[slot] = g.constant(value.reshape(-1) if name == "k" else value)
    return operands, attributes


def _as_it_is(
    g: NodeEmitter, context: LoweringContext, *inputs: Value | None, **attributes: Any
) -> list[Value]:
    return g.emit_all(context.node.op, context.count, *inputs, **attributes)


def is_16_bit(x: Value) -> bool:
    fmt = format_of(x.dtype)
    return fmt is not None and fmt.bits == 16


@lowers("Softmax", "LogSoftmax", "Hardmax")
def _(g: NodeEmitter, context: LoweringContext, x: Value, **given: Any) -> Value:
    """Before opset 13, these flatten their input at the axis."""
    op = context.node.op
    if context.node.opset >= 13:
        return g.emit(op, x, **given)
    axis = given.get("axis", 1)
    if g.opset < 13:
        return g.add(op, [x], [x.dtype], {"axis": axis})[0]
    if axis == -1 or axis + 1 == context.rank:
        return g.emit(op, x, axis=-1)
    return g.emit("Reshape", g.emit(op, g.emit("Flatten", x, axis=axis)), g.emit("Shape", x))


@lowers("BatchNormalization")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    x: Value,
    scale: Value,
    *others: Value,
    unit_scale: int = 0,
    spatial: int = 1,
    **given: Any,
) -> list[Value]:
    if unit_scale and scale.array is not None:
        scale = g.constant(np.ones_like(scale.array))
    elif unit_scale:
        scale = g.emit("ConstantOfShape", g.emit("Shape", scale), value=np.ones(1, scale.dtype))
    # Before opset 14, onnx.reference mixes the batch's statistics into the stored ones.
    g.require(14 if scale.dtype == x.dtype else 15)
    count = 3 if given.get("training_mode") else 1
    return g.emit_all("BatchNormalization", count, x, scale, *others, **given)[: context.count]


@lowers("LayerNormalization")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    stash_type: int = 1,
    **given: Any,
) -> list[Value]:
    if x.dtype != np.float64:
        return g.emit_all("LayerNormalization", context.count, x, scale, bias, **given)
    # The operator standardises in float32 at most.
    axis = given.get("axis", -1)
    if axis >= 0 and context.rank is None:
        raise schemas.Inexpressible("a LayerNormalization in float64 that no batch has reached")
    axes = g.integers(*range(axis, 0 if axis < 0 else context.rank or 0))
    mean = g.emit("ReduceMean", x, axes)
    centred = g.emit("Sub", x, mean)
    variance = g.emit("ReduceMean", g.emit("Mul", centred, centred), axes)
    spread = g.emit("Sqrt", g.emit("Add", variance, g.scalar(given.get("epsilon", 1e-5), x.dtype)))
    y = g.emit("Mul", g.emit("Div", centred, spread), scale)
    outputs = [y if bias is None else g.emit("Add", y, bias), mean]
    return (
        [*outputs, g.emit("Reciprocal", spread)] if context.count > 2 else outputs[: context.count]
    )


@lowers("RMSNormalization", "GroupNormalization")
def _(
    g: NodeEmitter, context: LoweringContext, x: Value, *others: Value, **given: Any
) -> list[Value]:
    stash_type = CODES[x.dtype] if x.dtype == np.float64 else _FLOAT
    return _as_it_is(g, context, x, *others, **given | {"stash_type": stash_type})


@lowers("MeanVarianceNormalization")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    x: Value,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
) -> Value:
    """Spell it out: ONNX's own definition is valid only in float32, and not at every opset."""
    x, over = g.widened(x), g.integers(*axes) if axes else None
    centred = g.emit("Sub", x, g.emit("ReduceMean", x, over))
    spread = g.emit("Sqrt", g.emit("ReduceMean", g.emit("Mul", centred, centred), over))
    return g.emit("Div", centred, g.emit("Add", spread, g.scalar(epsilon, x.dtype)))


@lowers("Attention")
def _(
    g: NodeEmitter, context: LoweringContext, query: Value, *others: Value | None, **given: Any
) -> list[Value]:
    g.require(min(context.node.opset, 24))  # From then on, a mask may be shorter than the keys.
    given["softmax_precision"] = _FLOAT if is_16_bit(query) else None
    return _as_it_is(g, context, query, *others, **given)


@lowers("Relu", "Clip")
def _(g: NodeEmitter, context: LoweringContext, x: Value, *bounds: Value | None) -> Value:
    """Use Max and Min near float8, where ONNX Runtime's optimiser drops these or fails."""
    if not context.near_float8 or format_of(x.dtype) is None:
        return g.emit(context.node.op, x, *bounds)
    if context.node.op == "Relu":
        bounds = (g.scalar(0, x.dtype),)
    for op, bound in zip(("Max", "Min"), bounds, strict=False):
        x = g.emit(op, x, bound) if bound else x
    return x


@lowers("Range")
def _(g: NodeEmitter, context: LoweringContext, *bounds: Value, stash_type: int = 1) -> Value:
    return g.emit("Range", *map(g.widened, bounds))


@lowers("Mod")
def _(g: NodeEmitter, context: LoweringContext, a: Value, b: Value, *, fmod: int = 0) -> Value:
    if fmod or format_of(a.dtype) is None:
        return g.emit("Mod", a, b, fmod=fmod)
    # Floats take the sign of the divisor only from opset 28.
    a, b = g.widened(a), g.widened(b)
    rest, zero = g.emit("Mod", a, b, fmod=1), g.scalar(0, a.dtype)
    opposed = g.emit("Less", g.emit("Mul", g.emit("Sign", rest), g.emit("Sign", b)), zero)
    return g.emit("Where", opposed, g.emit("Add", rest, b), rest)


@lowers("Squeeze")
def _(g: NodeEmitter, context: LoweringContext, x: Value, axes: Value | None = None) -> Value:
    """Leave out an empty list of axes, on which runtimes disagree."""
    is_empty = axes is not None and axes.array is not None and not axes.array.size
    return g.emit("Squeeze", x, None if is_empty else axes)


@lowers("Split")
def _(
    g: NodeEmitter, context: LoweringContext, x: Value, split: Value | None = None, **given: Any
) -> list[Value]:
    if split is None and g.opset >= 18:
        given["num_outputs"] = context.count
    return _as_it_is(g, context, x, split, **given)


@lowers("AveragePool", "MaxPool", "LpPool")
def _(g: NodeEmitter, context: LoweringContext, x: Value, **given: Any) -> list[Value]:
    """Opset 22 is the first to drop a last window that would start after the data."""
    if given.get("ceil_mode") and context.node.opset >= 22:
        kernel = given["kernel_shape"]
        ends = (given.get("pads") or [0] * 2 * len(kernel))[len(kernel) :]
        strides = given.get("strides") or [1] * len(kernel)
        if any(step > size - pad for size, step, pad in zip(kernel, strides, ends, strict=True)):
            g.require(22)
    return _as_it_is(g, context, x, **given)


@lowers("Upsample", "Resize")
def _(
    g: NodeEmitter, context: LoweringContext, x: Value, *geometry: Value | None, **given: Any
) -> Value:
    if context.node.op == "Upsample" or context.node.opset < 11:
        geometry, given = (g.constant(np.empty(0, np.float32)), *geometry), BEFORE_OPSET_11 | given
    if g.opset >= 13:
        # Opset 11 wanted an empty tensor for what is absent.
        geometry = tuple(v if v and (v.array is None or v.array.size) else None for v in geometry)
    return g.emit("Resize", x, *geometry, **given)


@lowers("Scatter", "ScatterElements", "ScatterND")
def _(g: NodeEmitter, context: LoweringContext, *inputs: Value, **given: Any) -> Value:
    """Reduce in float32, as a run does. In 16 bits, ONNX Runtime loads that and then fails."""
    if given.get("reduction", "none") != "none":
        inputs = tuple(map(g.widened, inputs))
    return g.emit(
        "ScatterND" if context.node.op == "ScatterND" else "ScatterElements", *inputs, **given
    )


@lowers("OneHot")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    indices: Value,
    depth: Value,
    values: Value,
    **given: Any,
) -> Value:
    if context.node.opset < 11:
        # A negative index gave a row that is all off, as one beyond the depth still does.
        indices = g.cast(indices, np.int64)
        is_negative = g.emit("Less", indices, g.scalar(0, np.int64))
        indices = g.emit("Where", is_negative, g.scalar(2**62, np.int64), indices)
    return g.emit("OneHot", indices, depth, values, **given)


@lowers("RoiAlign")
def _(g: NodeEmitter, context: LoweringContext, *inputs: Value, **given: Any) -> Value:
    if context.node.opset < 16:
        given["coordinate_transformation_mode"] = "output_half_pixel"
    return g.emit("RoiAlign", *inputs, **given)


@lowers("DFT")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    **given: Any,
) -> Value:
    if axis is None and context.node.opset < 20:
        axis = g.scalar(1, np.int64)
    return g.emit("DFT", x, length, axis, **given)


@lowers("GridSample")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    x: Value,
    grid: Value,
    mode: str = "linear",
    **given: Any,
) -> Value:
    mode = mode.removeprefix("bi")
    if context.rank != 4:
        g.require(min(context.node.opset, 20))
    mode = _OLD_SAMPLING.get(mode, mode) if g.opset < 20 else mode
    return g.emit("GridSample", x, grid, mode=mode, **given)


@lowers("QuantizeLinear")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    **given: Any,
) -> Value:
    """Widen the operands: ONNX divides in the type of the scale, and a run in float32."""
    given.pop("precision", None)
    dtype = context.node.operator.output_dtype(0, (), given)
    if zero is not None:
        given.pop("output_dtype", None)
    x, scale = g.widened(x), g.widened(scale)
    return g.add("QuantizeLinear", [x, scale, zero], [dtype], given)[0]


@lowers("DequantizeLinear")
def _(
    g: NodeEmitter, context: LoweringContext, x: Value, scale: Value, *zero: Value, **given: Any
) -> Value:
    """Its output has the format of its scale, unless that is a power of two."""
    if format_of(scale.dtype):
        given.pop("output_dtype", None)
    elif given.get("output_dtype") != _FLOAT:
        given["output_dtype"] = _FLOAT
    return g.emit("DequantizeLinear", x, scale, *zero, **given)
