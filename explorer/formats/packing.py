"""Values of any width, packed into bytes. The first value takes the lowest bits."""

from collections.abc import Callable

import numpy as np

from explorer.formats.elements import Element
from explorer.formats.floats import FloatFormat

_CHUNK = 1 << 18  # Values at a time; a multiple of 8, so that each chunk ends on a byte.


def pack_elements(codes: np.ndarray, element: Element) -> np.ndarray:
    """Return codes as a file holds them. Nibbles keep their shape, if its last axis is even."""
    if element.bits >= 8:
        return codes
    packed = _pack(codes.reshape(-1), element.bits, lambda chunk: chunk.view(np.uint8))
    *leading, last = codes.shape or (1,)
    return packed.reshape(*leading, last // 2) if element.bits == 4 and not last % 2 else packed


def unpack_elements(packed: np.ndarray, count: int, element: Element) -> np.ndarray:
    if element.bits >= 8:
        return packed

    def decode(codes: np.ndarray) -> np.ndarray:
        if element.is_unsigned or not element.is_integer:
            return codes.view(element.dtype)
        spare = 8 - element.bits  # Shifting up and down again extends the sign.
        return (codes << spare).view(np.int8) >> spare

    return _unpack(packed.reshape(-1), count, element.bits, element.dtype, decode)


def pack_floats(values: np.ndarray, fmt: FloatFormat) -> np.ndarray:
    """Return the IEEE codes of values that ``fmt`` holds exactly."""
    return _pack(values.reshape(-1), fmt.bits, lambda x: _codes(x.astype(np.float64), fmt))


def unpack_floats(packed: np.ndarray, count: int, fmt: FloatFormat) -> np.ndarray:
    return _unpack(packed, count, fmt.bits, fmt.dtype, lambda x: _values(x.astype("<u8"), fmt))


def _pack(values: np.ndarray, bits: int, encode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    parts = [np.empty(0, np.uint8)]
    for start in range(0, values.size, _CHUNK):
        codes = encode(values[start : start + _CHUNK]).astype(_holder(bits))
        each = np.unpackbits(codes.view(np.uint8).reshape(len(codes), -1), 1, bits, "little")
        parts.append(np.packbits(each, bitorder="little"))
    return np.concatenate(parts)


def _unpack(
    packed: np.ndarray,
    count: int,
    bits: int,
    dtype: np.dtype,
    decode: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    values, holder = np.empty(count, dtype), _holder(bits)
    for start in range(0, count, _CHUNK):
        size = min(_CHUNK, count - start)
        each = np.zeros((size, 8 * holder.itemsize), np.uint8)
        found = np.unpackbits(packed[start * bits // 8 :], count=size * bits, bitorder="little")
        each[:, :bits] = found.reshape(size, -1)
        values[start : start + size] = decode(np.packbits(each, bitorder="little").view(holder))
    return values


def _holder(bits: int) -> np.dtype:
    return np.dtype("u1" if bits <= 8 else "<u8")


def _codes(values: np.ndarray, fmt: FloatFormat) -> np.ndarray:
    bias, top = 2 ** (fmt.exponent_bits - 1) - 1, 2**fmt.exponent_bits - 1
    finite = np.isfinite(values)
    sizes = np.where(finite, abs(values), 0)
    exponents = np.frexp(np.maximum(sizes, fmt.smallest_normal))[1].astype(np.int64) - 1
    # The leading one carries into the exponent's field.
    digits = np.ldexp(sizes, fmt.mantissa_bits - exponents).astype(np.int64)
    codes = (exponents + bias - 1 << fmt.mantissa_bits) + digits
    special = top << fmt.mantissa_bits | np.isnan(values).astype(np.int64) << fmt.mantissa_bits - 1
    signs = np.signbit(values).astype(np.uint64) << np.uint64(fmt.bits - 1)
    return np.asarray(np.where(finite, codes, special).astype(np.uint64) | signs)


def _values(codes: np.ndarray, fmt: FloatFormat) -> np.ndarray:
    bias, top, one = (
        2 ** (fmt.exponent_bits - 1) - 1,
        2**fmt.exponent_bits - 1,
        1 << fmt.mantissa_bits,
    )
    fields, digits = (codes >> fmt.mantissa_bits & top).astype(np.int64), codes & one - 1
    exponents = fields.clip(1, top - 1) - bias - fmt.mantissa_bits
    sizes = np.ldexp(digits.astype(np.float64) + one * (fields > 0), exponents)
    sizes = np.where(fields == top, np.where(digits, np.nan, np.inf), sizes)
    return np.where(codes >> fmt.bits - 1, -sizes, sizes)
