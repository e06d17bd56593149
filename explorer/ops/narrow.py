"""Tensors that a file gives in 8-bit floats, or in fewer than 8 bits.

No device computes in these types. A run holds their values in int8, uint8 or float32, and never
rounds them further. As weights they stay packed, so that they are counted and exported as small
as they came.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.ops.helpers import NARROW_DTYPES, onnx_dtype
from explorer.ops.registry import op

_UPCASTS = {
    dtype: np.dtype("f4" if "float" in dtype.name else "u1" if "uint" in dtype.name else "i1")
    for dtype in NARROW_DTYPES.values()
}


def upcast_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _UPCASTS.get(dtype, dtype)


def upcast(x: Array) -> Array:
    """Return a narrow array in int8, uint8 or float32, and any other as it is."""
    return x.astype(_UPCASTS[x.dtype]) if x.dtype in _UPCASTS else x


def cast_narrow(x: Array, dtype: np.dtype[Any], *, saturate: bool) -> Array:
    """Cast to a narrow type as ONNX does, and upcast the result. ml_dtypes needs the host."""
    values = device_of(x).download(x)
    if upcast_dtype(dtype).kind != "f":
        return upcast(values.astype(dtype))
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    if saturate:
        largest = float(limits_of(dtype).max)
        values = values.clip(-largest, largest)
    return upcast(np.asarray(values).astype(dtype))


def limits_of(dtype: np.dtype[Any]) -> Any:
    describe: Any = ml_dtypes.finfo if upcast_dtype(dtype).kind == "f" else ml_dtypes.iinfo
    return describe(dtype)


def bits_of(dtype: np.dtype[Any]) -> int:
    return int(limits_of(dtype).bits)


def pack_codes(x: np.ndarray) -> np.ndarray:
    """Return the bytes of a narrow array as ONNX stores them: the first value in the low bits."""
    bits = bits_of(x.dtype)
    codes = x.reshape(-1).view(np.uint8) & np.uint8(2**bits - 1)
    codes = np.pad(codes, (0, -codes.size % (8 // bits))).reshape(-1, 8 // bits)
    return np.bitwise_or.reduce(codes << np.arange(0, 8, bits, dtype=np.uint8), 1)


@op("UnpackCodes", returns=(lambda given: onnx_dtype(given["to"]),))
def unpack_codes(packed: Array, *, to: int, shape: list[int]) -> Array:
    """Undo ``pack_codes``. This operator is the engine's own, and not ONNX's."""
    xp, dtype = namespace(packed), onnx_dtype(to)
    bits = bits_of(dtype)
    table = device_of(packed).upload(upcast(np.arange(2**bits, dtype=np.uint8).view(dtype)))
    codes = (packed[:, None] >> xp.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return table[codes.reshape(-1)[: math.prod(shape)]].reshape(shape)
