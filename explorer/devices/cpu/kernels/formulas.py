"""The arithmetic of each pointwise formula, on one chunk. ``y`` has room to be overrun."""

import math
from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import at, helper
from explorer.devices.cpu.kernels.elementary import erf, exp
from explorer.devices.cpu.kernels.lanes import WIDE, WIDTH, load, load_wide, store
from explorer.devices.fusion import POINTWISE

(
    COPY, ADD, _SUBTRACT, MULTIPLY, _DIVIDE, _OVER_CONSTANT, _POWER, _AFFINE, _OVER_ROOT,
    _NEGATE, _ROOT, _RECIPROCAL, _RELU, _CLIP, _SIGMOID, _SWISH, _HARD_SWISH, _ERF, _GELU,
    _GELU_TANH,
) = range(len(POINTWISE))  # fmt: skip
AFFINE_BY_CHANNEL = len(POINTWISE)  # BatchNorm on images, without repeating its operands.
_ZERO, _HALF, _ONE = map(np.float32, (0, 0.5, 1))
_SIXTH, _ROOT_OF_HALF = map(np.float32, (1 / 6, math.sqrt(0.5)))
_GELU_SLOPE, _GELU_CUBIC = map(np.float32, (2 * math.sqrt(2 / math.pi), 0.044715))


@helper
def apply(code: int, a: Any, b: Any, c: Any, d: Any, constant: Any, y: Any, count: int) -> None:
    if code == ADD:
        for i in range(count):
            y[i] = a[i] + b[i]
    elif code == _SUBTRACT:
        for i in range(count):
            y[i] = a[i] - b[i]
    elif code == MULTIPLY:
        for i in range(count):
            y[i] = a[i] * b[i]
    elif code == _DIVIDE:
        for i in range(count):
            y[i] = a[i] / b[i]
    elif code == _OVER_CONSTANT:
        for i in range(count):
            y[i] = a[i] / constant
    elif code == _POWER:
        _power(a, b, y, count)
    elif code == _AFFINE:
        for i in range(count):
            y[i] = (a[i] - b[i]) * c[i] + d[i]
    elif code == _OVER_ROOT:
        for i in range(count):
            y[i] = a[i] / math.sqrt(b[i] + constant)
    elif code == _NEGATE:
        for i in range(count):
            y[i] = -a[i]
    elif code == _ROOT:
        for i in range(count):
            y[i] = math.sqrt(a[i])
    elif code == _RECIPROCAL:
        for i in range(count):
            y[i] = _ONE / a[i]
    elif code == _RELU:
        for i in range(count):
            y[i] = _ZERO if a[i] <= _ZERO else a[i]
    elif code == _CLIP:
        for i in range(count):
            value, low, high = a[i], b[i], c[i]
            value = low if (value < low) | (low != low) else value
            y[i] = high if (value > high) | (high != high) else value
    elif code == _HARD_SWISH:
        for i in range(count):
            gate = a[i] * _SIXTH + _HALF
            gate = _ZERO if gate < _ZERO else gate
            y[i] = a[i] * (_ONE if gate > _ONE else gate)
    elif code == COPY:
        for i in range(count):
            y[i] = a[i]
    else:
        _activate(code, a, constant, y, count)


@helper
def affine_by_channel(a: Any, operands: Any, axes: Any, start: int, y: Any, count: int) -> None:
    """Compute ``(a - b) * c + d``, with vectors ``b``, ``c`` and ``d`` that have these axes."""
    _, b, c, d = operands
    run, channels = axes[1], axes[3] if axes[0] > 1 else 1
    channel, inner, done = start // run % channels, start % run, 0
    while done < count:
        length, source, target = min(run - inner, count - done), at(a, done), at(y, done)
        mean, factor, bias = b[channel], c[channel], d[channel]
        for line in range(length // WIDTH):
            store(at(target, line * WIDTH), (load(at(source, line * WIDTH)) - mean) * factor + bias)
        for i in range(length // WIDTH * WIDTH, length):
            target[i] = (source[i] - mean) * factor + bias
        done, inner, channel = done + length, 0, channel + 1 if channel + 1 < channels else 0


@helper
def _power(a: Any, b: Any, y: Any, count: int) -> None:
    """Compute ``a ** b``, with a fast path for squares and cubes."""
    exponent, others = b[0], 0
    for i in range(count):
        others += b[i] != exponent
    if others or not (exponent == 2 or exponent == 3):
        for i in range(count):
            y[i] = a[i] ** b[i]
    else:
        for i in range(count):
            value = np.float64(a[i])
            y[i] = value * value * (value if exponent == 3 else 1.0)


@helper
def _activate(code: int, a: Any, constant: Any, y: Any, count: int) -> None:
    """Compute erf or a sigmoid of the scaled input, times that input for GELU and Swish."""
    if count % WIDE:  # Only ``y`` has room to be overrun.
        for i in range(count):
            y[i] = a[i]
        a = y
    lines = (count + WIDE - 1) // WIDE
    if (code == _ERF) | (code == _GELU):
        slope = _ONE if code == _ERF else _ROOT_OF_HALF
        for line in range(lines):
            x = load_wide(at(a, line * WIDE))
            gate = erf(x * slope)
            store(at(y, line * WIDE), gate if code == _ERF else x * (0.5 + 0.5 * gate))
    else:
        slope = _ONE if code == _SIGMOID else constant if code == _SWISH else _GELU_SLOPE
        for line in range(lines):
            x = load_wide(at(a, line * WIDE))
            curved = x + _GELU_CUBIC * x * x * x if code == _GELU_TANH else x
            gate = 1 / (1 + exp(-slope * curved))
            store(at(y, line * WIDE), gate if code == _SIGMOID else x * gate)
