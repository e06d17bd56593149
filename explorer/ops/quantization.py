"""The operators of models that another tool has quantised. They run as the file has them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from explorer.devices import Array, namespace
from explorer.errors import UnsupportedError
from explorer.formats.floats import format_of
from explorer.ops.convolution import convolve
from explorer.ops.helpers import along, onnx_dtype, per_channel, positive_axis
from explorer.ops.narrow import cast_narrow, limits_of, upcast_dtype
from explorer.ops.products import matmul
from explorer.ops.registry import op

_UINT8 = 2  # In TensorProto.DataType.


def _broadcastable(values: Array, x: Array, axis: int, block_size: int) -> Array:
    """Shape scales or zero points for ``x``: one for all, for each slice, or for each block."""
    if values.size == 1:
        return values.reshape(())
    axis = positive_axis(axis, x.ndim)
    if not block_size:
        if values.shape != (x.shape[axis],):
            raise ValueError(f"axis {axis} needs {x.shape[axis]} scales, not {values.shape}")
        return values.reshape(-1, *[1] * (x.ndim - axis - 1))
    return namespace(x).repeat(values, block_size, axis)[along(axis, slice(0, x.shape[axis]))]


def _codes(scaled: Array, zero: Array, dtype: np.dtype[Any]) -> Array:
    """Round to nearest even, shift and saturate. NaN gives the lowest code, as in ONNX Runtime."""
    xp, limits = namespace(scaled), limits_of(dtype)
    shifted = xp.rint(scaled) if zero is None else xp.rint(scaled) + zero.astype(scaled.dtype)
    return xp.fmin(xp.fmax(shifted, int(limits.min)), int(limits.max)).astype(upcast_dtype(dtype))


def _quantized_dtype(given: Mapping[str, Any]) -> np.dtype[Any]:
    return onnx_dtype(given.get("output_dtype") or _UINT8)


@op("QuantizeLinear", returns=(_quantized_dtype,), decides=True)
def quantize(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    """Return the codes of ``x``. The importer sets ``output_dtype`` from the zero point."""
    dtype = onnx_dtype(output_dtype or _UINT8)
    if precision and ((fmt := format_of(onnx_dtype(precision))) is None or fmt.bits < 32):
        raise UnsupportedError("a division in 16 bits is not supported")
    x = x if x.dtype.kind == "f" else x.astype(np.float32)
    scaled = x / _broadcastable(scale, x, axis, block_size).astype(x.dtype, copy=False)
    zero = None if zero is None else _broadcastable(zero, x, axis, block_size)
    if upcast_dtype(dtype).kind != "f":
        return _codes(scaled, zero, dtype)
    return cast_narrow(scaled if zero is None else scaled + zero, dtype, saturate=bool(saturate))


def _dequantized_dtype(given: Mapping[str, Any]) -> np.dtype[Any] | int:
    return onnx_dtype(given["output_dtype"]) if given.get("output_dtype") else 1


@op("DequantizeLinear", returns=(_dequantized_dtype,))
def dequantize(
    x: Array,
    scale: Array,
    zero: Array = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    x = x.astype(scale.dtype)
    if zero is not None:
        x -= _broadcastable(zero, x, axis, block_size).astype(scale.dtype)
    return x * _broadcastable(scale, x, axis, block_size)


@dequantize.gradient
def _(
    dy: Array, y: Array, x: Array, scale: Array, zero: Array = None, *, axis: int, block_size: int
) -> tuple[Array, ...]:
    xp = namespace(dy)
    steps = dequantize(x, xp.ones_like(scale), zero, axis=axis, block_size=block_size)
    owners = _broadcastable(xp.arange(scale.size).reshape(scale.shape), x, axis, block_size)
    dscale = xp.zeros(scale.size, scale.dtype)
    xp.add.at(dscale, xp.broadcast_to(owners, x.shape), dy * steps)
    return None, dscale.reshape(scale.shape)


@op("DynamicQuantizeLinear", returns=(np.uint8, 0, np.uint8), decides=True)
def quantize_dynamically(x: Array) -> tuple[Array, ...]:
    xp, dtype = namespace(x), np.dtype(np.uint8)
    low, high = xp.minimum(x.min(), 0), xp.maximum(x.max(), 0)
    scale = xp.where(high == low, 1, (high - low) / 255).astype(x.dtype)
    zero = _codes(-low / scale, None, dtype)
    return _codes(x / scale, zero, dtype), scale, zero


def _centred(x: Array, zero: Array) -> Array:
    """Subtract the zero point in float64, where sums of 8-bit products are exact and quick."""
    return x.astype(np.float64) if zero is None else x.astype(np.float64) - zero


def _by_row(values: Array) -> Array:
    values = _single(values)
    return values[:, None] if values is not None and values.ndim == 1 and values.size else values


def _single(values: Array) -> Array:
    return values.reshape(()) if values is not None and values.size == 1 else values


def _int32(total: Array) -> Array:
    return total.astype(np.int64).astype(np.int32)


@op("MatMulInteger", returns=(np.int32,))
def integer_matmul(a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    return _int32(matmul(_centred(a, _by_row(a_zero)), _centred(b, _single(b_zero))))


@op("ConvInteger", returns=(np.int32,))
def integer_convolution(
    x: Array, weight: Array, x_zero: Array = None, weight_zero: Array = None, **geometry: Any
) -> Array:
    if weight_zero is not None:
        weight_zero = weight_zero.reshape(-1, *[1] * (weight.ndim - 1))
    centred = _centred(x, _single(x_zero)), _centred(weight, weight_zero)
    return _int32(convolve(*centred, **geometry))


def _requantized(total: Array, factor: Array, zero: Array) -> Array:
    if zero.dtype.kind == "f":
        raise UnsupportedError("a float8 result is not supported")
    return _codes(total.astype(factor.dtype) * factor, _single(zero), zero.dtype)


# These take integers and give integers, so they are no layers, and no plan rounds their scales.
@op("QLinearMatMul", returns=(7,), indices=(1, 4, 6))
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    if "f" in (a.dtype.kind, b.dtype.kind):
        raise UnsupportedError("float8 operands are not supported")
    factor = _by_row(a_scale) * _single(b_scale) / _single(y_scale)
    return _requantized(integer_matmul(a, b, a_zero, b_zero), factor, y_zero)


@op("QLinearConv", returns=(7,), indices=(1, 4, 6))
def quantized_convolution(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weight: Array,
    weight_scale: Array,
    weight_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array = None,
    **geometry: Any,
) -> Array:
    total = integer_convolution(x, weight, x_zero, weight_zero, **geometry)
    if bias is not None:
        total += per_channel(bias, x.ndim)
    return _requantized(total, per_channel(x_scale * weight_scale / y_scale, x.ndim), y_zero)
