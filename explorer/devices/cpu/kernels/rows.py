"""Softmax and layer norm, of each row of a matrix while it is in the cache.

A part is ``each`` rows.
"""

import math
from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import at, helper, inlined, kernel
from explorer.devices.cpu.kernels.elementary import exp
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
    store,
    total,
)
from explorer.devices.cpu.kernels.work_counter import claim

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


@kernel
def softmax(x: Any, y: Any, each: int, counter: Any) -> None:
    length = x.shape[1]
    step = max(_BLOCK // length, 1)
    spare = np.zeros(WIDE, np.float32)
    part = claim(counter)
    while part >= 0:
        first, stop = part * each, min((part + 1) * each, len(y))
        for start in range(first, stop, step):
            rows = range(start, min(start + step, stop))
            for row in rows:
                source, target = at(x, row * length), at(y, row * length)
                peak = _peak(source, length)
                for index in range(length):
                    target[index] = source[index] - peak
            _exponentiate(at(y, start * length), len(rows) * length, at(spare, 0))
            for row in rows:
                target = at(y, row * length)
                factor = np.float32(1) / _sum(target, length, np.float32(0), False)
                for index in range(length):
                    target[index] *= factor
        part = claim(counter)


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


@kernel
def layer_norm(
    x: Any, scale: Any, bias: Any, epsilon: Any, y: Any, each: int, counter: Any
) -> None:
    """Normalise each row. An empty ``bias`` means none. Sums overflow as float32's do."""
    length = x.shape[1]
    count = np.float32(length)
    part = claim(counter)
    while part >= 0:
        first, stop = part * each, min((part + 1) * each, len(y))
        for row in range(first, stop):
            source, target = at(x, row * length), at(y, row * length)
            mean = _sum(source, length, np.float32(0), False) / count
            factor = np.float32(1) / math.sqrt(_sum(source, length, mean, True) / count + epsilon)
            for index in range(length):
                target[index] = (source[index] - mean) * factor * scale[index]
            for index in range(bias.size):
                target[index] += bias[index]
        part = claim(counter)
