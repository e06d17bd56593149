"""Matrix products, which must round once and keep the forms that runtimes fuse."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.lowering import LoweringContext, is_16_bit, lowers
from explorer.targets.onnx.schemas import Inexpressible

_GEMM_OF_ANY_RANK = 29  # The opset.


@lowers("SwapAxes")
def _(g: NodeEmitter, context: LoweringContext, x: Value, *, axes: Sequence[int]) -> Value:
    return _swapped(g, context, x, axes)


def _swapped(g: NodeEmitter, context: LoweringContext, x: Value, axes: Sequence[int]) -> Value:
    if context.rank is None:
        raise Inexpressible("a swap of axes that no batch has reached")
    order, (first, second) = list(range(context.rank)), axes
    order[first], order[second] = order[second], order[first]
    return g.emit("Transpose", x, perm=order)


@lowers("MatMul")
def _(g: NodeEmitter, context: LoweringContext, a: Value, b: Value) -> Value:
    if b.array is not None and b.array.ndim == 2 and _crashes_as_matmul(g, a):
        return _by_rows(g, a, b)
    return g.emit("MatMul", a, b)


@lowers("Gemm")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    a: Value,
    b: Value,
    c: Value | None = None,
    **given: Any,
) -> Value:
    """Write a Gemm. The engine's takes a first operand of any rank, unlike older opsets'."""
    # PyTorch's Linear becomes such a Gemm at any opset, but never within a region.
    is_from_old_file = context.node.within and context.node.opset < _GEMM_OF_ANY_RANK
    if context.rank == 2 or is_from_old_file:
        return g.emit("Gemm", a, b, c, **given)
    if given.pop("transA", 0) and context.rank != 1:
        a = _swapped(g, context, a, (-1, -2))
    is_scaled = given.get("alpha", 1) != 1 or given.get("beta", 1) != 1
    rounds_twice = c is not None and is_16_bit(a)
    if not (is_scaled or rounds_twice or _crashes_as_matmul(g, a)):
        y = g.emit("MatMul", a, _transposed(g, b) if given.get("transB") else b)
        return y if c is None else g.emit("Add", y, c)
    if c is None or (c.array is not None and c.array.ndim < 2):
        return _by_rows(g, a, b, c, **given)
    y = _by_rows(g, g.widened(a), g.widened(b), **given)
    return g.emit("Add", y, g.emit("Mul", g.widened(c), g.scalar(given.get("beta", 1), y.dtype)))


def _transposed(g: NodeEmitter, matrix: Value) -> Value:
    return g.shared((matrix, "transposed"), lambda: g.emit("Transpose", matrix, perm=[1, 0]))


def _by_rows(g: NodeEmitter, a: Value, *others: Value | None, **given: Any) -> Value:
    rows = g.emit("Gemm", g.emit("Flatten", a, axis=-1), *others, **given)
    leading = g.emit("Slice", g.emit("Shape", a), g.integers(0), g.integers(-1))
    last = g.emit("Gather", g.emit("Shape", rows), g.integers(1))
    return g.emit("Reshape", rows, g.emit("Concat", leading, last, axis=0))


def _crashes_as_matmul(g: NodeEmitter, a: Value) -> bool:
    """Whether ``a`` is float16 with a transposed batch, which crashes ONNX Runtime 1.32."""
    maker = g.makers.get(a.name)
    if a.dtype != np.float16 or maker is None or maker.op_type != "Transpose":
        return False
    return any(len(perm.ints) > 2 and perm.ints[0] != 0 for perm in maker.attribute)
