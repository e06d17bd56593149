"""Values of any width, packed into bytes. The first value takes the lowest bits."""

import numpy as np

from explorer.formats.floats import FloatFormat

_CHUNK = 1 << 18  # Values at a time; a multiple of 8, so that each chunk ends on a byte.


def pack_nibbles(elements: np.ndarray) -> np.ndarray:
    """Halve the last axis if it is even. If not, the result is flat."""
    codes = elements.reshape(-1).view(np.uint8) & 0xF
    packed = codes[::2].copy()
    packed[: codes.size // 2] |= codes[1::2] << 4
    *leading, last = elements.shape
    return packed if last % 2 else packed.reshape(*leading, last // 2)


def unpack_nibbles(packed: np.ndarray, count: int, dtype: np.dtype) -> np.ndarray:
    flat = packed.reshape(-1)
    return np.stack([flat & 0xF, flat >> 4], axis=1).reshape(-1)[:count].view(dtype)


def pack_floats(values: np.ndarray, fmt: FloatFormat) -> np.ndarray:
    """Return the IEEE codes of values that ``fmt`` holds exactly."""
    flat, parts = values.reshape(-1), [np.empty(0, np.uint8)]
    for start in range(0, flat.size, _CHUNK):
        codes = _codes(flat[start : start + _CHUNK].astype(np.float64), fmt).astype("<u8")
        bits = np.unpackbits(codes.view(np.uint8).reshape(-1, 8), 1, fmt.bits, "little")
        parts.append(np.packbits(bits, bitorder="little"))
    return np.concatenate(parts)


def unpack_floats(packed: np.ndarray, count: int, fmt: FloatFormat) -> np.ndarray:
    values = np.empty(count, fmt.dtype)
    for start in range(0, count, _CHUNK):
        size = min(_CHUNK, count - start)
        rest = packed[start * fmt.bits // 8 :]
        bits = np.zeros((size, 64), np.uint8)
        bits[:, : fmt.bits] = np.unpackbits(rest, count=size * fmt.bits, bitorder="little").reshape(
            size, -1
        )
        values[start : start + size] = _values(
            np.packbits(bits, bitorder="little").view("<u8"), fmt
        )
    return values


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
