"""A formula, its rounding and its statistics, in one pass over float32 tensors.

One kernel serves every formula and format, so there is little to compile. It takes a chunk at a
time through each step, while the chunk is in the first-level cache.
"""

import math
from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import at, helper, kernel, prefetch, reinterpret
from explorer.devices.cpu.kernels.formulas import (
    ADD,
    AFFINE_BY_CHANNEL,
    COPY,
    affine_by_channel,
    apply,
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
    splat,
    store,
    total,
)
from explorer.devices.cpu.kernels.rounding import compare_chunk, round_chunk
from explorer.devices.cpu.kernels.work_counter import claim

CHUNK = 1024
PART = 32 * CHUNK
OPERANDS = 4
_MAGNITUDE = 2**31 - 1
_SLOT = CHUNK + 8 * WIDTH  # A chunk and room to overrun it. Slots then differ in their cache sets.
_SPARE = (OPERANDS + 2) * _SLOT + WIDTH


@helper
def _read(values: Any, axes: Any, start: int, count: int, spare: Any) -> Any:
    """Return a pointer to a chunk of an operand, which is copied to ``spare`` if it repeats.

    ``axes`` holds their number, then each one's length and stride, as ``merged_axes`` gives them.
    """
    run, step, done = axes[1], axes[2], 0
    if step and axes[0] == 1 and run > 1:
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
        if step and length == count:
            return source
        if step:
            for index in range(length):
                target[index] = source[index]
        else:
            # What this writes past the run's end, the next run replaces.
            repeated = splat(source[0])
            for line in range((length + WIDTH - 1) // WIDTH):
                store(at(target, line * WIDTH), repeated)
        done, outer, inner = done + length, outer + 1, 0
    return spare


@helper
def _round_ordinary(
    x: Any,
    adds: bool,
    unrounded: Any,
    y: Any,
    reference: Any,
    compares: bool,
    count: int,
    limits: Any,
    floor: Any,
    row: Any,
    operands: Any,
) -> bool:
    """Round and measure whole Lanes, unless a value is huge, masked or not finite.

    The values are ``x``, or with ``adds`` its sum with the second operand. ``unrounded`` gets
    them, since ``y`` may replace ``x``. This loop has the most arithmetic, so the next chunk's
    memory is fetched behind it.
    """
    exponent, normal, shift, vanishing = limits[0], limits[1], limits[2], limits[4]
    sizes = zeros = splat(np.int32(0))
    errors = norms = splat(0.0)
    for line in range(count // WIDTH):
        i = line * WIDTH
        prefetch(at(operands[0], i + CHUNK))
        prefetch(at(operands[1], i + CHUNK))
        prefetch(at(y, i + CHUNK))
        value = load(at(x, i)) + load(at(operands[1], i)) if adds else load(at(x, i))
        store(at(unrounded, i), value)
        bits = reinterpreted(value)
        size = bits & _MAGNITUDE
        # Adding a number whose last bit is the format's makes the FPU do the rounding.
        shifter = reinterpreted(larger(bits & exponent, normal) + shift)
        rounded = reinterpreted((reinterpreted(size) + shifter) - shifter)
        store(at(y, i), reinterpreted(rounded ^ bits ^ size))
        sizes = larger(sizes, size)
        # The sum wraps round for all but zero, so one comparison finds what vanishes.
        zeros = zeros + counted(size + _MAGNITUDE < vanishing)
        if compares:
            prefetch(at(reference, i + CHUNK))
            expected = doubles(load(at(reference, i)))
            error = doubles(load(at(y, i))) - expected
            errors, norms = fused(error, error, errors), fused(expected, expected, norms)
    absmax, norm = largest(sizes), total(norms)
    if absmax > limits[3] or not norm < math.inf:
        return False
    if -reinterpret(absmax) <= floor or -math.sqrt(norm) <= floor:
        return False
    row[0] = max(row[0], reinterpret(absmax))
    row[2] += total(zeros)
    row[6] += total(errors)
    row[7] += norm
    return True


@kernel
def evaluate(
    code: int,
    operands: Any,
    axes: Any,
    constant: Any,
    size: int,
    y: Any,
    rounds: bool,
    quick_limits: Any,
    limits: Any,
    reference: Any,
    keep: Any,
    floor: Any,
    rows: Any,
    counter: Any,
) -> None:
    """Fill ``y``, which may be an operand, and a row for each PART.

    An empty ``y`` gets nothing, and an empty reference is none.
    """
    constant, floor, scratch = np.float32(constant), np.float32(floor), np.empty(_SPARE, np.float32)
    span, aligned = size // keep.size, -(np.int64(scratch.ctypes.data) // 4) % WIDTH
    last_slot = aligned + OPERANDS * _SLOT
    part = claim(counter)
    start = part * PART
    while part >= 0:
        # Inside the loop, or numba would free ``scratch`` before it.
        spare, result = at(scratch, aligned), at(scratch, last_slot)
        row, end = at(rows, part * rows.shape[1]), min((part + 1) * PART, size)
        stop, flag = min(start + CHUNK, end), start // span
        compares, edge = keep[flag] and reference.size > 0, (flag + 1) * span
        while edge < stop and keep[edge // span] == keep[flag]:
            edge += span
        stop = min(stop, edge)
        count, target = stop - start, at(y, start) if y.size else at(result, _SLOT)

        a = b = c = d = _read(at(operands[0], 0), at(axes, 0), start, count, at(spare, 0))
        for slot in range(1, 1 if code == AFFINE_BY_CHANNEL else len(axes)):
            own = at(axes, slot * axes.shape[1])
            d = _read(at(operands[slot], 0), own, start, count, at(spare, slot * _SLOT))
            b, c = d if slot == 1 else b, d if slot == 2 else c
        done, expected = count // WIDTH * WIDTH, at(reference, start)
        x, adds = a, code == ADD
        if code == AFFINE_BY_CHANNEL:
            affine_by_channel(a, operands, axes[1, 1], start, result, count)
            x = result
        elif not (rounds and done == count and (code == ADD) | (code == COPY)):
            apply(code, a, b, c, d, constant, result, count)
            x, adds = result, False
        if not rounds or not _round_ordinary(
            x,
            adds,
            result,
            target,
            expected,
            compares,
            done,
            at(quick_limits, 0),
            floor,
            row,
            (a, b),
        ):
            done = 0
        if rounds and done < count:
            rest = scratch[last_slot + done : last_slot + count]
            round_chunk(rest, limits, floor, row)
            if compares:
                compare_chunk(rest, reference[start + done : stop], floor, 1.0, row)
        for i in range(done, count):
            target[i] = result[i]
        start = stop
        if start == end:
            part = claim(counter)
            start = part * PART


@kernel
def add_up(parts: Any, row: Any) -> None:
    """Join the statistics of a tensor's parts, in their order."""
    for part in range(len(parts)):
        row[0] = max(row[0], parts[part, 0])
        for column in range(1, row.size):
            row[column] += parts[part, column]
    row[8] = 1
