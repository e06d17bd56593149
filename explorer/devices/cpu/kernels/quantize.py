"""Scaled rounding on the CPU, for tensors laid out as ``(outer, length, inner)``.

Each loop runs over adjacent memory: along a block if ``inner`` is 1, and across blocks if not.
"""

from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import (
    as_type_of,
    at,
    inlined,
    kernel,
    prefetch,
    reinterpret,
)
from explorer.devices.cpu.kernels.instructions import (
    Doubles,
    Floats,
    Instruction,
    Ints,
    Output,
    Singles,
)
from explorer.devices.cpu.kernels.lanes import (
    WIDTH,
    counted,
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

_UNSIGNED, _INFINITY = np.int32(0x7FFFFFFF), np.int32(0x7F800000)
_AHEAD = 1024  # Values, which are fetched while those before them are rounded.
_LARGEST = np.finfo(np.float32).max


@inlined
def _finite_size(value: Any) -> Any:
    size = as_type_of(_UNSIGNED, reinterpret(value) & _UNSIGNED)
    return size if size < _INFINITY else np.int32(0)


@inlined
def _finite_sizes(values: Any) -> Any:
    sizes = reinterpreted(values) & _UNSIGNED
    return where(sizes < _INFINITY, sizes, 0)


@kernel
def block_absmax(x: Any, block: int, sizes: Any) -> None:
    """Fill ``sizes``, which are zeros, with the bits of each block's largest finite magnitude."""
    outer, length, inner = x.shape
    for row in range(outer):
        for part in range(sizes.shape[1]):
            count = min(block, length - part * block)
            values = at(x, (row * length + part * block) * inner)
            found = at(sizes, (row * sizes.shape[1] + part) * inner)
            if inner == 1:
                lanes = splat(np.int32(0))
                for line in range(count // WIDTH):
                    lanes = larger(lanes, _finite_sizes(load(at(values, line * WIDTH))))
                found[0] = largest(lanes)
                for index in range(count // WIDTH * WIDTH, count):
                    found[0] = max(found[0], _finite_size(values[index]))
                continue
            for position in range(count):
                across = at(values, position * inner)
                for index in range(inner):
                    found[index] = max(found[index], _finite_size(across[index]))


@inlined
def _quantized(
    values: Any, scales: Any, zeros: Any, element: Any, rescale: bool
) -> tuple[Any, Any]:
    """Return the results, and which of them were clipped."""
    smallest_normal, to_shifter, lowest, highest, zero = element
    scaled = values / scales
    limit = where(scaled < 0, zeros - lowest, highest - zeros)
    size = smaller(highest + highest - lowest, reinterpreted(reinterpreted(scaled) & _UNSIGNED))
    power = reinterpreted(reinterpreted(size) & _INFINITY)
    # Adding a number whose last bit is the element's makes the FPU do the rounding.
    shifter = larger(power, smallest_normal) * to_shifter
    rounded = (size + shifter) - shifter
    kept, signs = smaller(limit, rounded), reinterpreted(scaled)
    if rescale:
        kept = smaller(_LARGEST, kept * reinterpreted(reinterpreted(scales) & _UNSIGNED))
        signs = reinterpreted(values)
    return reinterpreted(reinterpreted(kept) | signs & ~_UNSIGNED) + zero, rounded > limit


@inlined
def _in_dtype(values: Any, dtype: Any) -> Any:
    """Round values that are not infinite, and saturate, as ``rounding.round_chunk`` does."""
    below_half, last_kept, kept, normal, shifter, most = dtype
    size = reinterpreted(values) & _UNSIGNED
    rounded = (size + below_half + smaller(size & last_kept, 1)) & kept
    subnormal = reinterpreted((reinterpreted(size) + reinterpret(shifter)) - reinterpret(shifter))
    rounded = smaller(where(size < normal, subnormal, rounded), most)
    return where(size > _INFINITY, values, reinterpreted(rounded ^ size ^ reinterpreted(values)))


@Instruction
def quantize(
    part: int,
    scratch: Singles,
    y: Output,
    x: Floats,
    outer: int,
    length: int,
    inner: int,
    scales: Singles,
    zeros: Singles,
    has_zeros: int,
    block: int,
    element: Singles,
    rescale: int,
    limits: Ints,
    found: Doubles,
    each: int,
) -> None:
    """Fill ``y``, with results that are rounded once more, to the dtype that ``limits`` describe.

    A part is ``each`` places along the first two axes. Its pair in ``found`` gets the largest
    finite magnitude and the count clipped.
    """
    described = element[0], element[1], element[2], element[3], element[4]
    dtype = limits[0], limits[1], limits[2], limits[3], limits[4], limits[5]
    # No bit is dropped, and no exponent either.
    is_float32, nothing = limits[1] == 0 and limits[3] == 0, splat(np.float32(0))
    place, stop = part * each, min((part + 1) * each, outer * length)
    position, sizes = place % length, splat(np.int32(0))
    own = (place // length * ((length - 1) // block + 1) + position // block) * inner
    block_end, clips = min((position // block + 1) * block, length), sizes
    while place < stop:
        places = min(block_end - position, stop - place) if inner == 1 else 1
        count = places * inner
        for start in range(0, count, WIDTH):
            source, target = at(x, place * inner + start), at(y, place * inner + start)
            prefetch(at(source, _AHEAD))
            prefetch(at(target, _AHEAD))
            first, rest = own + (start if inner > 1 else 0), count - start
            across, points = at(scales, first), at(zeros if has_zeros else scales, first)
            if rest < WIDTH:
                for lane in range(WIDTH):
                    scratch[lane] = source[lane] if lane < rest else 0
                    other = lane if lane < min(rest, inner) else 0
                    scratch[WIDTH + lane], scratch[2 * WIDTH + lane] = across[other], points[other]
                source, across, points = at(scratch, 0), at(scratch, WIDTH), at(scratch, 2 * WIDTH)
            values, divisors = load(source), load(across) if inner > 1 else splat(across[0])
            shifts = nothing
            if has_zeros:
                shifts = load(points) if inner > 1 else splat(points[0])
            results, clipped = _quantized(values, divisors, shifts, described, rescale > 0)
            results = results if is_float32 else _in_dtype(results, dtype)
            sizes, clips = larger(sizes, _finite_sizes(values)), clips + counted(clipped)
            store(target if rest >= WIDTH else at(scratch, 0), results)
            for lane in range(rest if rest < WIDTH else 0):
                target[lane] = scratch[lane]
        place, position = place + places, position + places
        if position == block_end:
            position = position if position < length else 0
            own, block_end = own + inner, min(position + block, length)
    found[2 * part], found[2 * part + 1] = reinterpret(largest(sizes)), total(clips)
