"""Weights of 2, 4 or 8 bits, with a scale for each block. They stay packed in the graph."""

import numpy as np
import onnx

from explorer.importers.onnx.contrib.expansion import Expander, expands

_INT8_ACCURACY = 4
_LONGEST_INT8_BLOCK = 256  # ONNX Runtime splits a longer one.
_TWO_BIT_KERNELS = (32, 64, 128)  # With other blocks of 2 bits, it computes in floats.
_WIDENED = {"int4": np.int8, "uint4": np.uint8, "uint8": np.uint8}


def _unpacked(g: Expander, packed: str, bits: int, *, centred: bool = False) -> str:
    """Widen the last axis, low bits first. ``centred`` takes away the middle code."""
    if bits not in (2, 4, 8):
        raise g.refusal(f"with {bits} bits")
    if g.dtype(packed) != np.uint8:
        raise g.refusal(f"with codes packed in {g.dtype(packed)}")
    if bits == 8 and not centred:
        return packed
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1
    table = (codes - 2 ** (bits - 1)).astype(np.int8) if centred else codes.astype(np.uint8)
    return g.regrouped(g.emit("Gather", g.constant(table), g.cast(packed, np.int32)), 2, -1)


def _through_int8(g: Expander, x: str, width: int, block_size: int) -> str:
    """Round each block of a row to 127 steps of its largest magnitude."""
    sizes = g.emit("Abs", x)
    if spare := -width % block_size:
        sizes = g.emit("Pad", sizes, g.integers(0, spare), None, g.integers(-1))
    blocks = g.regrouped(sizes, 1, -(-width // block_size), block_size)
    largest = g.emit("ReduceMax", blocks, g.integers(-1), keepdims=0)
    scales = g.emit("Div", largest, g.scalar(127, x))
    blocked = {"axis": -1, "block_size": block_size}
    codes = g.emit("QuantizeLinear", x, scales, output_dtype=onnx.TensorProto.INT8, **blocked)
    return g.emit("DequantizeLinear", codes, scales, **blocked)


@expands("MatMulNBits")
def _(
    g: Expander,
    a: str,
    b: str,
    scales: str,
    zeros: str | None = None,
    g_idx: str | None = None,
    bias: str | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> str:
    g.refuse_any(g_idx=g_idx, weight_prepacked=weight_prepacked)
    if min(K, N, block_size) < 1:
        raise g.refusal(f"with K={K}, N={N} and block_size={block_size}")
    if not 0 <= accuracy_level <= _INT8_ACCURACY:
        raise g.refusal(f"with accuracy_level {accuracy_level}")
    count = -(-K // block_size)
    codes = _unpacked(g, g.reshaped(b, N, count * block_size * bits // 8), bits, centred=not zeros)
    if zeros and g.dtype(zeros) != np.uint8:
        steps = g.emit("DequantizeLinear", g.reshaped(codes, N, count, -1), g.scalar(1, scales))
        steps = g.emit("Sub", steps, g.reshaped(zeros, N, count, 1))
        weight = g.emit("Mul", steps, g.reshaped(scales, N, count, 1))
        weight = g.shortened(g.reshaped(weight, N, -1), g.integers(K))
        # ONNX Runtime has no integer kernel for these zero points, at any accuracy_level.
        return g.emit("Gemm", a, weight, bias, transB=1)
    if zeros:
        zeros = g.shortened(_unpacked(g, g.reshaped(zeros, N, -1), bits), g.integers(count))
    codes = g.shortened(codes, g.integers(K)) if K % block_size else codes
    scales = g.reshaped(scales, N, count)
    weight = g.emit("DequantizeLinear", codes, scales, zeros, axis=1, block_size=block_size)
    if accuracy_level == _INT8_ACCURACY and (bits > 2 or block_size in _TWO_BIT_KERNELS):
        a = _through_int8(g, a, K, min(block_size, _LONGEST_INT8_BLOCK))
    return g.emit("Gemm", a, weight, bias, transB=1)


@expands("GatherBlockQuantized")
def _(
    g: Expander,
    data: str,
    indices: str,
    scales: str,
    zeros: str | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> str:
    """Pick the codes and their scales first, so that the table is never held in floats."""
    kind = g.dtype(data).name
    if kind not in _WIDENED or (kind != "uint8" and bits != 4):
        raise g.refusal(f"with {kind} data of {bits} bits")
    if block_size < 1:
        raise g.refusal(f"with block_size {block_size}")
    if min(gather_axis, quantize_axis) < 0:
        if not (rank := g.ranks.of(data) or g.ranks.of(scales)):
            raise g.refusal("with a negative axis, on data of unknown shape")
        gather_axis, quantize_axis = gather_axis % rank, quantize_axis % rank
    if kind == "uint8" and (gather_axis or not quantize_axis):
        raise g.refusal(f"with uint8 data, axes {gather_axis} and {quantize_axis}")
    data, zeros = g.cast(data, _WIDENED[kind]), zeros and g.cast(zeros, _WIDENED[kind])
    rows = blocks = g.cast(g.reshaped(indices, -1), np.int64)
    if gather_axis == quantize_axis:
        places = g.emit("Mod", rows, g.length(data, gather_axis))
        blocks, block_size = g.emit("Div", places, g.integers(block_size)), 1
    codes = g.emit("Gather", data, rows, axis=gather_axis)
    scales = g.emit("Gather", scales, blocks, axis=gather_axis)
    zeros = zeros and g.emit("Gather", zeros, blocks, axis=gather_axis)
    if kind == "uint8":
        codes = _unpacked(g, codes, bits, centred=not zeros)
        zeros = zeros and g.shortened(_unpacked(g, zeros, bits), g.length(scales, -1))
    y = g.emit("DequantizeLinear", codes, scales, zeros, axis=quantize_axis, block_size=block_size)
    before, after = g.emit("Shape", y, end=gather_axis), g.emit("Shape", y, start=gather_axis + 1)
    return g.emit("Reshape", y, g.emit("Concat", before, g.emit("Shape", indices), after, axis=0))
