"""Rounding and statistics of any float32 or float64 values, in one pass over memory.

The loops have no branches and use no half-precision instructions, so they vectorise on any CPU.
"""

import functools
import math
from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import (
    add_product,
    as_type_of,
    helper,
    kernel,
    reinterpret,
)
from explorer.formats.floats import FloatFormat

_CHUNK = 4096  # Values that stay in the first-level cache from rounding to comparing.


@functools.cache
def limits_of(fmt: FloatFormat, dtype: np.dtype[Any], saturate: bool) -> np.ndarray:
    """Describe ``fmt`` to the kernel, in the bit patterns of ``dtype``."""
    integer = np.dtype(f"i{dtype.itemsize}").type
    info = np.finfo(dtype)
    dropped = info.nmant - fmt.mantissa_bits

    def bits(value: float) -> Any:
        return dtype.type(value).view(integer)

    # Where both have the same exponents, dropping bits rounds the subnormals too.
    same_range = fmt.exponent_bits == info.nexp
    return np.array(
        [
            integer((1 << dropped) // 2 - 1 if dropped else 0),
            integer(1 << dropped if dropped else 0),
            integer(-1 << dropped),
            bits(0 if same_range else fmt.smallest_normal),
            bits(0 if same_range else fmt.smallest_subnormal * 2.0**info.nmant),
            bits(fmt.max),
            bits(fmt.max if saturate else math.inf),
            bits(math.inf),
            integer(np.iinfo(integer).max),
        ]
    )


@helper
def round_chunk(values: Any, limits: Any, floor: Any, row: Any) -> None:
    below_half, last_kept, kept, normal, shifter, largest, beyond, infinity, unsigned = limits
    zero = as_type_of(kept, 0)
    absmax = overflows = underflows = infinities = nans = zero
    for index in range(values.size):
        value = values[index]
        bits = reinterpret(value)
        size = as_type_of(zero, bits & unsigned)
        odd = as_type_of(zero, size & last_kept) != zero
        rounded = as_type_of(zero, (size + below_half + odd) & kept)
        # Adding a number whose last bit is the smallest subnormal makes the FPU do the rounding.
        subnormal = (reinterpret(size) + reinterpret(shifter)) - reinterpret(shifter)
        rounded = reinterpret(subnormal) if size < normal else rounded
        finite = size < infinity
        overflow = finite & (rounded > largest)
        rounded = beyond if overflow else rounded
        rounded = rounded if finite else size
        values[index] = reinterpret(as_type_of(zero, rounded | (bits ^ size)))

        counted = not value <= floor
        absmax = max(absmax, size if counted & finite else zero)
        overflows = as_type_of(zero, overflows + (counted & overflow))
        underflows = as_type_of(zero, underflows + ((rounded == zero) & (size != zero)))
        infinities = as_type_of(zero, infinities + (counted & (size == infinity)))
        nans = as_type_of(zero, nans + (size > infinity))
    row[0] = max(row[0], reinterpret(absmax))
    row[1] += overflows
    row[2] += underflows
    row[3] += infinities
    row[4] += nans


@helper
def compare_chunk(values: Any, reference: Any, floor: Any, factor: float, row: Any) -> None:
    broken = squared_error = squared_reference = 0.0
    for index in range(values.size):
        value: Any = np.float64(values[index])
        expected: Any = np.float64(reference[index])
        counted = (abs(expected) < math.inf) & (not expected <= floor)
        finite = abs(value) < math.inf
        broken = add_product(broken, 1.0 if counted & (not finite) else 0.0, 1)
        expected = expected * factor if counted else 0.0
        value = value * factor if counted & finite else expected
        squared_error = add_product(squared_error, value - expected, value - expected)
        squared_reference = add_product(squared_reference, expected, expected)
    row[5] += broken
    row[6] += squared_error
    row[7] += squared_reference


@kernel
def round_and_measure(
    values: Any, limits: Any, reference: Any, keep: Any, floor: Any, scale: float, row: Any
) -> None:
    """Round ``values`` in place and fill ``row``. An empty ``reference`` means none."""
    span = values.size // max(keep.size, 1)
    for part in range(keep.size):
        end = (part + 1) * span
        for start in range(part * span, end, _CHUNK):
            stop = min(start + _CHUNK, end)
            round_chunk(values[start:stop], limits, floor, row)
            if reference.size and keep[part]:
                compare_chunk(values[start:stop], reference[start:stop], floor, 1 / scale, row)
    row[8] = scale
