"""Softmax, layer norm and the mean, of each row of a matrix while it is in the cache.

A part is ``span`` values, which are whole rows.
"""

import math
from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import at, helper, inlined, reinterpret
from explorer.devices.cpu.kernels.elementary import exp
from explorer.devices.cpu.kernels.instructions import Floats, Instruction, Output, Singles
from explorer.devices.cpu.kernels.lanes import (
    WIDE,
    WIDTH,
    doubles,
    fused,
    larger,
    largest,
    load,
    load_wide,
    splat,
    splat_wide,
    store,
    total,
)

_BLOCK = 2048  # Short rows go through each step together, so that its loop is long.


@inlined
def _peak(values: Any, length: int) -> Any:
    """Return the maximum. It may miss a NaN, which spoils the row's sum anyway."""
    whole, peaks = length // WIDTH * WIDTH, splat(values[0])
    for line in range(length // WIDTH):
        peaks = larger(peaks, load(at(values, line * WIDTH)))
    peak = largest(peaks)
    for index in range(whole, length):
        peak = values[index] if values[index] > peak else peak
    return peak


@inlined
def _sum(values: Any, length: int, centre: Any, squares: bool) -> Any:
    """Sum the values less ``centre``, or the squares of those, in float64."""
    even = odd = splat(0.0)
    for pair in range(length // (2 * WIDTH)):
        first = doubles(load(at(values, 2 * pair * WIDTH)) - centre)
        second = doubles(load(at(values, (2 * pair + 1) * WIDTH)) - centre)
        even = fused(first, first, even) if squares else even + first
        odd = fused(second, second, odd) if squares else odd + second
    found = total(even + odd)
    for index in range(length // (2 * WIDTH) * 2 * WIDTH, length):
        value = np.float64(values[index] - centre)
        found += value * value if squares else value
    return np.float32(found)


@Instruction
def softmax(
    part: int, scratch: Singles, y: Output, x: Floats, size: int, span: int, length: int
) -> None:
    step, stop = max(_BLOCK // length, 1) * length, min((part + 1) * span, size)
    store(scratch, splat_wide(np.float32(0)))
    for first in range(part * span, stop, step):
        starts = range(first, min(first + step, stop), length)
        for start in starts:
            source, target = at(x, start), at(y, start)
            peak = _peak(source, length)
            # In lanes, since the compiler's own loop is scalar if both are the same memory.
            for line in range(length // WIDTH):
                store(at(target, line * WIDTH), load(at(source, line * WIDTH)) - peak)
            for index in range(length // WIDTH * WIDTH, length):
                target[index] = source[index] - peak
        _exponentiate(at(y, first), len(starts) * length, scratch)
        for start in starts:
            target = at(y, start)
            factor = np.float32(1) / _sum(target, length, np.float32(0), False)
            for line in range(length // WIDTH):
                store(at(target, line * WIDTH), load(at(target, line * WIDTH)) * factor)
            for index in range(length // WIDTH * WIDTH, length):
                target[index] *= factor


@helper
def _exponentiate(values: Any, count: int, spare: Any) -> None:
    lines, rest = count // WIDE, at(values, count // WIDE * WIDE)
    for index in range(count % WIDE):
        spare[index] = rest[index]
    for line in range(lines + 1):
        place = at(values, line * WIDE) if line < lines else spare
        store(place, exp(load_wide(place)))
    for index in range(count % WIDE):
        rest[index] = spare[index]


@Instruction
def layer_norm(
    part: int,
    scratch: Singles,
    y: Output,
    x: Floats,
    size: int,
    span: int,
    length: int,
    epsilon: float,
    has_bias: int,
    scale: Floats,
    bias: Floats,
) -> None:
    """Normalise each row. Sums overflow as float32's do."""
    count, added = np.float32(length), np.float32(reinterpret(epsilon))
    for start in range(part * span, min((part + 1) * span, size), length):
        source, target = at(x, start), at(y, start)
        mean = _sum(source, length, np.float32(0), False) / count
        factor = np.float32(1) / math.sqrt(_sum(source, length, mean, True) / count + added)
        for line in range(length // WIDTH):
            i = line * WIDTH
            scaled = (load(at(source, i)) - mean) * factor * load(at(scale, i))
            store(at(target, i), scaled + load(at(bias, i)) if has_bias else scaled)
        for index in range(length // WIDTH * WIDTH, length):
            target[index] = (source[index] - mean) * factor * scale[index]
            if has_bias:
                target[index] += bias[index]


@Instruction
def mean(
    part: int, scratch: Singles, y: Output, x: Floats, size: int, span: int, length: int
) -> None:
    for start in range(part * span, min((part + 1) * span, size), length):
        y[start // length] = _sum(at(x, start), length, np.float32(0), False) / np.float32(length)
