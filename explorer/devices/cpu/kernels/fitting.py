"""Fitting weights on the CPU: the search for scales, and rounding that passes its errors on.

cuda/fitting.cu has the same searches, step for step, so that both find the same scales.
"""

from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import (
    as_type_of,
    at,
    helper,
    inlined,
    kernel,
    multiply_add,
    reinterpret,
)
from explorer.devices.cpu.kernels.lanes import (
    WIDE,
    larger,
    load_wide,
    reinterpreted,
    smaller,
    splat_wide,
    store,
    where,
)
from explorer.devices.cpu.kernels.work_counter import claim

_EXPONENT, _UNSIGNED = np.int32(0x7F800000), np.int32(0x7FFFFFFF)
_WHOLE = np.float32(1.5 * 2**23)  # Adding it and taking it away rounds to a whole number.
_ZERO, _ONE, _HALF = np.float32(0), np.float32(1), np.float32(0.5)
_LARGEST = np.finfo(np.float32).max


@inlined
def _storable(scales: Any, stored: Any) -> Any:
    """Round scales to the type in which they are stored, and keep them from zero and infinity."""
    smallest_normal, to_shifter, smallest, most = stored
    size = smaller(most, larger(smallest, reinterpreted(reinterpreted(scales) & _UNSIGNED)))
    shifter = larger(reinterpreted(reinterpreted(size) & _EXPONENT), smallest_normal) * to_shifter
    return reinterpreted(
        reinterpreted((size + shifter) - shifter) | reinterpreted(scales) & ~_UNSIGNED
    )


@inlined
def _tried(values: Any, weights: Any, count: int, steps: Any, low: Any, high: Any) -> Any:
    """Return each lane's weighted squared error, and the step that would suit its codes best."""
    inverse, errors = _ONE / steps, splat_wide(_ZERO)
    products, squares = errors, errors
    for index in range(count):
        value, weight = values[index], weights[index]
        codes = (smaller(high, larger(low, inverse * value)) + _WHOLE) - _WHOLE
        error, weighted = codes * steps - value, codes * weight
        errors = errors + error * error * weight
        products, squares = products + weighted * value, squares + weighted * codes
    return errors, where(squares > 0, products / squares, steps)


@kernel
def search_scales(
    x: Any,
    importance: Any,
    block: int,
    divisors: Any,
    limits: Any,
    stored: Any,
    scales: Any,
    zeros: Any,
    each: int,
    counter: Any,
) -> None:
    """Fill ``scales`` and ``zeros`` for the blocks of each row. A part is ``each`` rows.

    Each lane tries a block's extreme value, or with zero points its range, over one divisor, and
    then the least-squares scale for the codes that this gave.
    """
    lowest, highest = limits
    values, found = np.empty(block, np.float32), np.empty(3 * WIDE, np.float32)
    part = claim(counter)
    while part >= 0:
        for row in range(part * each, min((part + 1) * each, len(x))):
            for place in range(scales.shape[1]):
                count = min(block, x.shape[1] - place * block)
                given = at(x, row * x.shape[1] + place * block)
                weights = at(importance, row % len(importance) * x.shape[1] + place * block)
                below = above = _ZERO
                for index in range(count):
                    values[index] = given[index] if abs(given[index]) <= _LARGEST else _ZERO
                    below, above = min(below, values[index]), max(above, values[index])
                scales[row, place], zeros[row, place] = _ONE, _ZERO
                if below == above:
                    continue
                # In units of a power of two near the largest value, no square leaves the range.
                unit = max(_power_in(max(above, -below)), np.float32(2.0**-100))
                for index in range(count):
                    values[index] *= _ONE / unit
                below, above, least = below / unit, above / unit, np.float32(np.inf)
                extent = above - below if lowest == 0 else below if -below > above else above
                for start in range(0, len(divisors), WIDE):
                    steps, points = extent / load_wide(at(divisors, start)), splat_wide(_ZERO)
                    if lowest == 0:
                        points = _HALF * highest - _HALF * (above + below) / steps
                        points = (smaller(highest, larger(_ZERO, points)) + _WHOLE) - _WHOLE
                    errors, best = splat_wide(np.float32(np.inf)), steps
                    for _ in range(2):
                        steps = _storable(steps * unit, stored) / unit
                        new, better = _tried(
                            values, weights, count, steps, lowest - points, highest - points
                        )
                        best, errors = where(new < errors, steps, best), smaller(new, errors)
                        steps = better
                    store(at(found, 0), errors)
                    store(at(found, WIDE), best)
                    store(at(found, 2 * WIDE), points)
                    for lane in range(WIDE):
                        if found[lane] < least:
                            least, scales[row, place] = found[lane], found[WIDE + lane] * unit
                            zeros[row, place] = found[2 * WIDE + lane]
        part = claim(counter)


@inlined
def _elements(scaled: Any, limits: Any, table: Any) -> Any:
    if not table.size:
        return (smaller(limits[1], larger(limits[0], scaled)) + _WHOLE) - _WHOLE
    codes = splat_wide(table[0])
    for index in range(1, table.size):
        codes = where(
            scaled > _HALF * (table[index - 1] + table[index]), splat_wide(table[index]), codes
        )
    return codes


@kernel
def try_grids(
    x: Any,
    importance: Any,
    starts: Any,
    shifts: Any,
    limits: Any,
    table: Any,
    rounds: int,
    found: Any,
    chosen: Any,
    each: int,
    counter: Any,
) -> None:
    """Each lane tries one step and offset for a block. Only unsigned elements have offsets."""
    size, lanes, none = x.shape[1], np.empty(3 * WIDE, np.float32), splat_wide(_ZERO)
    part = claim(counter)
    while part >= 0:
        for row in range(part * each, min((part + 1) * each, len(x))):
            values, weights = at(x, row * size), at(importance, row * size)
            steps, offsets = load_wide(at(starts, row * WIDE)), load_wide(at(shifts, row * WIDE))
            least, best_steps, best_offsets = splat_wide(np.float32(np.inf)), steps, offsets
            for _ in range(rounds):
                inverse = where(steps * steps > 0, _ONE / steps, none)
                errors, sums, squares, products, total, mean = none, none, none, none, _ZERO, _ZERO
                for index in range(size):
                    value, weight = values[index], weights[index]
                    codes = _elements((value - offsets) * inverse, limits, table)
                    error, weighted = codes * steps + offsets - value, codes * weight
                    errors, sums = errors + error * error * weight, sums + weighted
                    products, squares = products + weighted * value, squares + weighted * codes
                    total, mean = total + weight, mean + weight * value
                best_steps = where(errors < least, steps, best_steps)
                best_offsets = where(errors < least, offsets, best_offsets)
                least = where(errors < least, errors, least)
                if limits[0] == 0 and total > 0:
                    spread = squares - sums * sums / total
                    steps = where(spread > 0, (products - sums * mean / total) / spread, steps)
                    offsets = (mean - steps * sums) / total
                else:
                    steps = where(squares > 0, products / squares, steps)
            store(at(lanes, 0), least)
            store(at(lanes, WIDE), best_steps)
            store(at(lanes, 2 * WIDE), best_offsets)
            chosen[row] = lane = lanes[:WIDE].argmin()
            found[0, row], found[1, row] = lanes[WIDE + lane], lanes[2 * WIDE + lane]
        part = claim(counter)


@inlined
def _power_in(size: Any) -> Any:
    return reinterpret(as_type_of(_EXPONENT, reinterpret(size) & _EXPONENT))


@inlined
def _nearest(scaled: Any, zero: Any, element: Any) -> Any:
    """Return the nearest element, less its zero point."""
    smallest_normal, to_shifter, lowest, highest, _ = element
    scaled = min(max(scaled, lowest - zero), highest - zero)
    shifter = max(_power_in(scaled), smallest_normal) * to_shifter * np.float32(1.5)
    return (scaled + shifter) - shifter


@helper
def _add_multiple(target: Any, factor: Any, source: Any, count: int) -> None:
    for index in range(count):
        target[index] = multiply_add(factor, source[index], target[index])


@kernel
def round_tile(
    targets: Any,
    weights: Any,
    scales: Any,
    zeros: Any,
    residuals: Any,
    across: Any,
    down: Any,
    carried: Any,
    element: Any,
    table: Any,
    first: int,
) -> None:
    """Round a Tile's columns from ``first`` on. Any ``table`` has the nearest element by halves."""
    (rows, width), count = targets.shape, carried.shape[1]
    for row in range(rows):
        place, extra = row * width + first, at(carried, row * count)
        target, weight, left = at(targets, place), at(weights, place), at(residuals, place)
        scale, zero = at(scales, place), at(zeros, place)
        for earlier in range(row):
            _add_multiple(target, across[earlier, row], at(weights, earlier * width + first), count)
        for column in range(count):
            scaled = (target[column] + extra[column]) / scale[column]
            if table.size:
                code = table[int(2 * (min(element[3], max(element[2], scaled)) - element[2]))]
            else:
                code = _nearest(scaled, zero[column], element)
            value = code * scale[column]
            left[column] = rest = target[column] - value
            target[column], weight[column] = code + zero[column], weight[column] - value
            if down.size:
                _add_multiple(extra, rest, at(down, column * count), count)
