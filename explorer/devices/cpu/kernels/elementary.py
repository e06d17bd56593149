"""Functions of float32 Lanes, and an exponential of float64 ones.

The float32 coefficients are minimax fits, within two units in the last place.
"""

import math
from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import inlined
from explorer.devices.cpu.kernels.lanes import fused, larger, reinterpreted, smaller, where

LOWEST_EXPONENT = -700.0
_LOG2_E = math.log2(math.e)
_LN2_HIGH = 355 / 512  # Few bits, so that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = np.array([1 / math.factorial(degree) for degree in range(13)])
_MAGNITUDE = 2**31 - 1
_TO_INTEGER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's last bits.


@inlined
def exp(x: Any) -> Any:
    # A result of zero is chosen and not computed: underflow is slow, and masks are full of it.
    vanishes = x < -104
    x = smaller(89, where(vanishes, 0, x))
    shifted = fused(x, _LOG2_E, _TO_INTEGER)
    power = shifted - _TO_INTEGER
    rest = fused(power, -_LN2_LOW, fused(power, -_LN2_HIGH, x))
    y = fused(rest, 0.0013820743, 0.008368676)
    y = fused(y, rest, 0.041668266)
    y = fused(y, rest, 0.16666521)
    y = fused(y, rest, 0.49999994)
    y = fused(y, rest, 1)
    y = fused(y, rest, 1)
    # In two halves, so that each is a normal number even where the result is not.
    exponent = reinterpreted(shifted) << 22
    half = exponent & -(1 << 23)
    y = y * reinterpreted(half + (127 << 23))
    y = y * reinterpreted(exponent - half + exponent + (127 << 23))
    return where(vanishes, 0, y)


@inlined
def exp_of_doubles(x: Any) -> Any:
    """Return exp of values up to 0, by Taylor's series. It is never below 1e-304."""
    x = larger(LOWEST_EXPONENT, x)
    shifted = fused(x, _LOG2_E, 1.5 * 2**52)
    power = shifted - 1.5 * 2**52
    rest = fused(power, -_LN2_LOW, fused(power, -_LN2_HIGH, x))
    y = fused(rest, _TAYLOR[12], _TAYLOR[11])
    for degree in range(10, -1, -1):
        y = fused(y, rest, _TAYLOR[degree])
    return y * reinterpreted((reinterpreted(shifted) + 1023) << 52)


@inlined
def erf(x: Any) -> Any:
    size, square = reinterpreted(reinterpreted(x) & _MAGNITUDE), x * x
    near = fused(square, 7.806903e-05, -0.0007997853)
    near = fused(near, square, 0.005187162)
    near = fused(near, square, -0.026853347)
    near = fused(near, square, 0.11283579)
    near = fused(near, square, -0.37612626)
    near = fused(near, square, 0.12837917)
    near = fused(near, size, size)
    # From 1 to 4 the polynomial is log2(1 - erf), and beyond that erf rounds to 1.
    beyond = smaller(size, 4) - 1
    power = fused(beyond, 0.0001954663, -0.0023766863)
    power = fused(power, beyond, 0.0139460135)
    power = fused(power, beyond, -0.059698768)
    power = fused(power, beyond, -1.2164017)
    power = fused(power, beyond, -3.8072214)
    far = 1 - _two_to(fused(power, beyond, -2.6684167))
    sign = reinterpreted(x) & ~_MAGNITUDE
    return reinterpreted(reinterpreted(where(size > 1 - 2.0**-24, far, near)) | sign)


@inlined
def _two_to(power: Any) -> Any:
    """Return ``2 ** power``, less exactly than ``exp``. The result must be a normal number."""
    shifted = power + _TO_INTEGER
    rest = power - (shifted - _TO_INTEGER)
    y = fused(rest, 0.0013269406, 0.009671294)
    y = fused(y, rest, 0.055507112)
    y = fused(y, rest, 0.24022247)
    y = fused(y, rest, 0.693147)
    y = fused(y, rest, 1)
    return reinterpreted(reinterpreted(y) + (reinterpreted(shifted) << 23))
