"""Scaled rounding on the CPU, for tensors laid out as ``(outer, length, inner)``.

Each loop runs over adjacent memory: along a block if ``inner`` is 1, and across blocks if not.
"""

from typing import Any

import numpy as np

from explorer.devices.cpu.kernels.compiling import as_type_of, at, inlined, kernel, reinterpret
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
from explorer.devices.cpu.kernels.work_counter import claim

_UNSIGNED, _INFINITY = np.int32(0x7FFFFFFF), np.int32(0x7F800000)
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


@kernel
def quantize(
    x: Any,
    scales: Any,
    zeros: Any,
    block: int,
    element: Any,
    rescale: bool,
    limits: Any,
    y: Any,
    found: Any,
    each: int,
    counter: Any,
) -> None:
    """Fill ``y``, with results that are rounded once more, to the dtype that ``limits`` describe.

    A part is ``each`` places along the first two axes. Its row of ``found`` gets the largest finite
    magnitude and the count clipped. ``zeros`` is empty if there are no zero points.
    """
    outer, length, inner = x.shape
    dtype = limits[0], limits[1], limits[2], limits[3], limits[4], limits[5]
    # No bit is dropped, and no exponent either.
    spare, is_float32 = np.empty(3 * WIDTH, np.float32), limits[1] == 0 and limits[3] == 0
    has_zeros, nothing = zeros.size > 0, splat(np.float32(0))
    part = claim(counter)
    while part >= 0:
        place, stop = part * each, min((part + 1) * each, outer * length)
        position, sizes = place % length, splat(np.int32(0))
        own = (place // length * scales.shape[1] + position // block) * inner
        block_end, clips = min((position // block + 1) * block, length), sizes
        while place < stop:
            places = min(block_end - position, stop - place) if inner == 1 else 1
            count = places * inner
            for start in range(0, count, WIDTH):
                source, target = at(x, place * inner + start), at(y, place * inner + start)
                first, rest = own + (start if inner > 1 else 0), count - start
                across, points = at(scales, first), at(zeros if has_zeros else scales, first)
                if rest < WIDTH:
                    for lane in range(WIDTH):
                        spare[lane] = source[lane] if lane < rest else 0
                        other = lane if lane < min(rest, inner) else 0
                        spare[WIDTH + lane], spare[2 * WIDTH + lane] = across[other], points[other]
                    source, across, points = at(spare, 0), at(spare, WIDTH), at(spare, 2 * WIDTH)
                values, divisors = load(source), load(across) if inner > 1 else splat(across[0])
                shifts = nothing
                if has_zeros:
                    shifts = load(points) if inner > 1 else splat(points[0])
                results, clipped = _quantized(values, divisors, shifts, element, rescale)
                results = results if is_float32 else _in_dtype(results, dtype)
                sizes, clips = larger(sizes, _finite_sizes(values)), clips + counted(clipped)
                store(target if rest >= WIDTH else at(spare, 0), results)
                for lane in range(rest if rest < WIDTH else 0):
                    target[lane] = spare[lane]
            place, position = place + places, position + places
            if position == block_end:
                position = position if position < length else 0
                own, block_end = own + inner, min(position + block, length)
        found[part, 0], found[part, 1] = reinterpret(largest(sizes)), total(clips)
        part = claim(counter)
