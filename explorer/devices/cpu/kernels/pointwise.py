"""A formula, its rounding and its statistics, in one pass over float32 tensors.

One kernel serves every formula and format, so there is little to compile. It takes a chunk at a
time through each step, while the chunk is in the first-level cache.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from explorer.devices.cpu.kernels.compiling import (
    at,
    helper,
    inlined,
    kernel,
    prefetch,
    reinterpret,
)
from explorer.devices.cpu.kernels.formulas import (
    ADD,
    AFFINE_BY_CHANNEL,
    COPY,
    MULTIPLY,
    affine_by_channel,
    apply,
)
from explorer.devices.cpu.kernels.instructions import (
    Doubles,
    Flags,
    Floats,
    Instruction,
    Ints,
    Longs,
    Output,
    Singles,
)
from explorer.devices.cpu.kernels.lanes import (
    WIDTH,
    counted,
    doubles,
    fused,
    larger,
    largest,
    load,
    reinterpreted,
    smaller,
    splat,
    store,
    total,
    where,
)
from explorer.devices.cpu.kernels.rounding import compare_chunk, round_chunk

CHUNK = 1024
OPERANDS = 4
ROW = 24  # Doubles for a part's statistics, far enough apart to share no cache line.
_MAGNITUDE, _INFINITY = 2**31 - 1, 0x7F800000
_SLOT = CHUNK + 8 * WIDTH  # A chunk and room to overrun it. Slots then differ in their cache sets.


@inlined
def _copy(source: Any, target: Any, count: int) -> None:
    for line in range(count // WIDTH):
        store(at(target, line * WIDTH), load(at(source, line * WIDTH)))
    for index in range(count // WIDTH * WIDTH, count):
        target[index] = source[index]


@helper
def _read(values: Any, axes: Any, start: int, count: int, spare: Any) -> Any:
    """Return a pointer to a chunk of an operand, which is copied to ``spare`` unless adjacent.

    ``axes`` holds their number, then each one's length and stride, as ``merged_axes`` gives them.
    """
    run, step, done = axes[1], axes[2], 0
    if step == 1 and axes[0] == 1 and run > 1:
        return at(values, start)
    outer, inner = start // run, start % run
    offset = runs_left = 0
    while done < count:
        # Runs can be short, so the divisions are done only when the second axis starts over.
        if runs_left:
            offset, runs_left = offset + axes[4], runs_left - 1
        elif axes[0] > 1:
            offset, rest, runs_left = 0, outer, axes[3] - 1 - outer % axes[3]
            for axis in range(1, axes[0]):
                offset += rest % axes[2 * axis + 1] * axes[2 * axis + 2]
                rest //= axes[2 * axis + 1]
        source, target = at(values, offset + inner * step), at(spare, done)
        length = min(run - inner, count - done)
        if step == 1 and length == count:
            return source
        if step == 1:
            _copy(source, target, length)
        elif step:
            for index in range(length):
                target[index] = source[index * step]
        else:
            # What this writes past the run's end, the next run replaces.
            repeated = splat(source[0])
            for line in range((length + WIDTH - 1) // WIDTH):
                store(at(target, line * WIDTH), repeated)
        done, outer, inner = done + length, outer + 1, 0
    return spare


@helper
def _round_ordinary(
    code: int,
    x: Any,
    operands: Any,
    unrounded: Any,
    y: Any,
    reference: Any,
    compares: bool,
    count: int,
    limits: Any,
    floor: Any,
    row: Any,
) -> bool:
    """Round and measure whole Lanes, unless a value that is no mask is huge or not finite.

    The values are ``x``, or by the ``code`` its sum or product with the second operand.
    ``unrounded`` gets them, since ``y`` may replace ``x``. This loop has the most arithmetic, so
    the next chunk's memory is fetched behind it.
    """
    exponent, normal, shift, vanishing = limits[0], limits[1], limits[2], limits[4]
    of_masks, has_masks = (limits[5], limits[6], limits[7], limits[10], limits[11]), floor < 0
    sizes = zeros = splat(np.int32(0))
    errors = norms = splat(0.0)
    for line in range(count // WIDTH):
        i = line * WIDTH
        prefetch(at(operands[0], i + CHUNK))
        prefetch(at(operands[1], i + CHUNK))
        prefetch(at(y, i + CHUNK))
        given = load(at(x, i))
        if code == ADD:
            given = given + load(at(operands[1], i))
        elif code == MULTIPLY:
            given = given * load(at(operands[1], i))
        store(at(unrounded, i), given)
        value, bits = given, reinterpreted(given)
        size = bits & _MAGNITUDE
        if exponent:  # Float32 has nothing to round.
            # Adding a number whose last bit is the format's makes the FPU do the rounding.
            shifter = reinterpreted(larger(bits & exponent, normal) + shift)
            rounded = reinterpreted((reinterpreted(size) + shifter) - shifter)
            value = reinterpreted(rounded ^ bits ^ size)
            # The sum wraps round for all but zero, so one comparison finds what vanishes.
            zeros = zeros + counted(size + _MAGNITUDE < vanishing)
        if has_masks:
            if exponent:
                value = where(given <= floor, _rounded_mask(size, of_masks), value)
            size = where(given <= floor, 0, size)
        sizes = larger(sizes, size)
        store(at(y, i), value)
        if compares:
            prefetch(at(reference, i + CHUNK))
            expected = load(at(reference, i))
            if has_masks:
                value = where(expected <= floor, 0, value)
                expected = where(expected <= floor, 0, expected)
            wanted = doubles(expected)
            error = doubles(value) - wanted
            errors, norms = fused(error, error, errors), fused(wanted, wanted, norms)
    absmax, squared_error = largest(sizes), total(errors)
    if absmax > limits[3] or not squared_error < math.inf:
        return False
    row[0] = max(row[0], reinterpret(absmax))
    row[2] += total(zeros)
    row[6] += squared_error
    row[7] += total(norms)
    return True


@inlined
def _rounded_mask(size: Any, limits: Any) -> Any:
    """Round negative values that are far from subnormal, as ``round_chunk`` does."""
    below_half, last_kept, kept, most, beyond = limits
    rounded = (size + below_half + smaller(size & last_kept, 1)) & kept
    rounded = where(size < _INFINITY, where(rounded > most, beyond, rounded), size)
    return reinterpreted(rounded | ~_MAGNITUDE)


@Instruction
def evaluate(
    part: int,
    scratch: Singles,
    y: Output,
    first: Floats,
    second: Floats,
    third: Floats,
    fourth: Floats,
    reference: Floats,
    keep: Flags,
    stretch: int,
    rows: Doubles,
    limits: Ints,
    layout: Longs,
    constant: float,
    floor: float,
    writes: int,
    rounds: int,
) -> None:
    """Fill ``y``, which may be an operand, and a row of statistics for each part.

    ``keep`` has a flag for each ``stretch`` of values, and a stretch of 0 compares nothing.
    ``layout`` holds the formula's code, the size, a part's span, the number of operands, the words
    for each, and then their axes.
    """
    code, size, span, count_of_operands, words = (
        layout[0],
        layout[1],
        layout[2],
        layout[3],
        layout[4],
    )
    factor, lowest = np.float32(reinterpret(constant)), np.float32(reinterpret(floor))
    operands, axes = (first, second, third, fourth), at(layout, 5)
    result, row = at(scratch, OPERANDS * _SLOT), at(rows, part * ROW)
    start, end = part * span, min((part + 1) * span, size)
    while start < end:
        stop, compares = min(start + CHUNK, end), False
        if stretch:
            flag = start // stretch
            compares, edge = keep[flag] != 0, (flag + 1) * stretch
            while edge < stop and keep[edge // stretch] == keep[flag]:
                edge += stretch
            stop = min(stop, edge)
        count, target = stop - start, at(y, start) if writes else at(result, _SLOT)

        a = b = c = d = _read(first, axes, start, count, scratch)
        for slot in range(1, 1 if code == AFFINE_BY_CHANNEL else count_of_operands):
            d = _read(
                operands[slot], at(axes, slot * words), start, count, at(scratch, slot * _SLOT)
            )
            b, c = d if slot == 1 else b, d if slot == 2 else c
        done, expected = count // WIDTH * WIDTH, at(reference, start)
        x, left = result, COPY
        if code == AFFINE_BY_CHANNEL:
            affine_by_channel(a, operands, at(axes, words), start, result, count)
        elif rounds and done == count and (code == ADD) | (code == MULTIPLY) | (code == COPY):
            x, left = a, code
        else:
            apply(code, a, b, c, d, factor, result, count)
        if not rounds or not _round_ordinary(
            left, x, (a, b), result, target, expected, compares, done, limits, lowest, row
        ):
            done = 0
        if rounds and done < count:
            rest = carray(at(result, done), count - done)
            round_chunk(rest, carray(at(limits, 5), 9), lowest, row)
            if compares:
                compare_chunk(rest, at(expected, done), lowest, 1.0, row)
        _copy(at(result, done), at(target, done), count - done)
        start = stop


@Instruction
def place(
    part: int, scratch: Singles, y: Output, x: Floats, layout: Longs, run: int, pitch: int
) -> None:
    """Copy the values of ``x`` in their order, to runs that start ``pitch`` apart."""
    size, span = layout[1], layout[2]
    for start in range(part * span, min((part + 1) * span, size), CHUNK):
        count = min(CHUNK, (part + 1) * span - start, size - start)
        values, done = _read(x, at(layout, 5), start, count, scratch), 0
        outer, inner = divmod(start, run)
        while done < count:
            length = min(run - inner, count - done)
            _copy(at(values, done), at(y, outer * pitch + inner), length)
            done, outer, inner = done + length, outer + 1, 0


@kernel
def add_up(parts: Any, row: Any) -> None:
    """Join the statistics of a tensor's parts, in their order."""
    for part in range(len(parts)):
        row[0] = max(row[0], parts[part, 0])
        for column in range(1, row.size):
            row[column] += parts[part, column]
    row[8] = 1
