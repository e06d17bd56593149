"""Small pieces that several families of operators share."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from explorer.devices import Array, namespace
from explorer.devices.fusion import Formula
from explorer.errors import UnsupportedError
from explorer.ops.registry import Operator, op

MOST_VALUES = 2**31  # In a tensor whose size a few numbers of the model decide.

# Values of TensorProto.DataType.
ONNX_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(dtype)
    for code, dtype in {
        1: np.float32,
        2: np.uint8,
        3: np.int8,
        4: np.uint16,
        5: np.int16,
        6: np.int32,
        7: np.int64,
        9: np.bool_,
        10: np.float16,
        11: np.float64,
        12: np.uint32,
        13: np.uint64,
        16: ml_dtypes.bfloat16,
    }.items()
}
ONNX_CODES = {dtype: code for code, dtype in ONNX_DTYPES.items()}
# Types that no device computes in. See narrow.py for how they are stored.
NARROW_DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(dtype)
    for code, dtype in {
        17: ml_dtypes.float8_e4m3fn,
        18: ml_dtypes.float8_e4m3fnuz,
        19: ml_dtypes.float8_e5m2,
        20: ml_dtypes.float8_e5m2fnuz,
        21: ml_dtypes.uint4,
        22: ml_dtypes.int4,
        23: ml_dtypes.float4_e2m1fn,
        24: ml_dtypes.float8_e8m0fnu,  # Only as stored scales: nothing is cast to it.
        25: ml_dtypes.uint2,
        26: ml_dtypes.int2,
    }.items()
}


def onnx_dtype(code: int) -> np.dtype[Any]:
    if code in NARROW_DTYPES:
        return NARROW_DTYPES[code]
    if code not in ONNX_DTYPES:
        raise UnsupportedError(f"ONNX's data type {code} is not supported")
    return ONNX_DTYPES[code]


def ints(values: Any) -> tuple[int, ...]:
    """Return sizes or axes as a tuple, whether an attribute or an input gave them."""
    return tuple(map(int, np.ravel(values).tolist()))


def checked_shape(sizes: Any) -> tuple[int, ...]:
    """Return the shape of a tensor that is about to be made, unless it is past the limit."""
    shape = tuple(map(int, sizes)) if isinstance(sizes, tuple | list) else ints(sizes)
    if min(shape, default=0) >= 0 and math.prod(shape) > MOST_VALUES:
        raise UnsupportedError(
            f"it would make a tensor of shape {shape}, and the limit is {MOST_VALUES:,} values"
        )
    return shape


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def check_range(indices: Array, length: int) -> None:
    """Raise for an index that is out of range, which CuPy would silently wrap."""
    if indices.size:
        for index in (int(indices.min()), int(indices.max())):
            if not -length <= index < length:
                raise IndexError(f"index {index} is out of range for a table of {length} rows")


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """Return the subscript that applies ``index`` to a non-negative ``axis``."""
    return (slice(None),) * axis + (index,)


def per_channel(values: Array, rank: int) -> Array:
    """Shape a vector so that it broadcasts along axis 1."""
    return values.reshape(-1, *[1] * (rank - 2))


def all_but_channels(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank))


def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Sum a gradient over the axes along which a tensor of ``shape`` was broadcast."""
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + axis for axis, size in enumerate(shape) if size == 1))
    return gradient.sum(axes).reshape(shape)


def pointwise(
    name: str,
    function: Callable[[ModuleType, Array], Array],
    slope: Callable[[ModuleType, Array, Array], Array],
    formula: str | None = None,
) -> None:
    """Register ``y = function(xp, x)``, whose derivative is ``slope(xp, x, y)``."""
    operator = op(name)(lambda x: function(namespace(x), x))
    operator.gradient(lambda dy, y, x: (dy * slope(namespace(x), x, y),))
    if formula:
        fuse_as(operator, formula)


def fuse_as(operator: Operator, formula: str) -> None:
    """Register that an operator is one of the devices' formulas, of its inputs in order."""
    operator.fusion(lambda *operands: Formula.of(formula, *operands))


def with_bias(product: Array, bias: Array) -> Formula:
    """Return a fresh product plus a bias, if there is one, which must not widen its shape."""
    if bias is None:
        return Formula.of("copy", product, spare=True)
    total = Formula.of("add", product, bias, spare=True)
    if total.shape != product.shape:
        raise ValueError(f"a bias of shape {bias.shape} does not fit a result of {product.shape}")
    return total
