"""Rounding and measuring on the GPU, of an array or of a Formula, in one kernel."""

import functools
import math
import threading
from typing import Any

import cupy
import numpy as np

from explorer.devices.base import Array, StatsRequest
from explorer.devices.cuda.launch import (
    KINDS,
    MAX_BLOCKS,
    THREADS,
    WARP,
    address,
    compiled,
    contiguous,
    index_type,
    launch,
    record,
    source,
)
from explorer.devices.fusion import CODES, POINTWISE, Formula, merged_axes
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FloatFormat

_STRUCTS = {
    FLOAT64.dtype: "Double",
    FLOAT32.dtype: "Single",
    FLOAT16.dtype: "Half",
    BFLOAT16.dtype: "Brain",
}
_VALUES_PER_THREAD = 16  # Enough to pay for the block's reduction.
_MAX_RANK = 6
_LONGEST_FOR_A_WARP = 2048
_OPERAND = f"Pqq{2 * _MAX_RANK}q"
_ABSENT = record(_OPERAND, *[0] * (3 + 2 * _MAX_RANK))


def round_into(
    y: Array, x: Array, fmt: FloatFormat, saturate: bool, probe: StatsRequest | None, scale: float
) -> None:
    """Round and measure ``x``: a contiguous array, or a Formula if ``fmt`` has at most 32 bits."""
    probe = probe or StatsRequest(None)
    reference = None if probe.reference is None else contiguous(probe.reference)
    request = record(
        "PqdqPPPqddP",
        address(y),
        y.size,
        fmt.max,
        saturate,
        *map(address, (probe.row, reference, probe.keep)),
        y.size if probe.keep is None else y.size // probe.keep.size,
        math.nan if probe.floor is None else probe.floor,
        scale,
        address(_workspace(*_current_stream())),
    )
    reference_dtype = FLOAT32.dtype if reference is None else reference.dtype
    types = x.dtype, reference_dtype, fmt, index_type(y.size)
    threads = math.ceil(y.size / _VALUES_PER_THREAD)
    if not isinstance(x, Formula):
        launch(_kernel("round.cu", "round_and_measure", *types), threads, request, x)
        return

    name, variant, length = "pointwise", CODES.get(x.name), 1
    if variant is None:
        name, length = x.name, x.shape[-1]
        variant = WARP if length <= _LONGEST_FOR_A_WARP else THREADS
        threads = min(threads, y.size // length * variant)
    # The arrays are held until the launch, since some are copies.
    arrays, operands = zip(*(_operand(each, x.shape) for each in x.operands), strict=True)
    launch(
        _kernel("formulas.cu", name, *types),
        threads,
        request,
        *(*operands, *[_ABSENT] * (4 - len(arrays))),
        np.float32(x.constant),
        np.int64(variant),
        np.int64(length),
    )


def _operand(x: Array, shape: tuple[int, ...]) -> tuple[Array, np.ndarray]:
    axes = merged_axes(shape, x.shape, tuple(step // x.itemsize for step in x.strides))
    if len(axes) > _MAX_RANK:
        return _operand(cupy.broadcast_to(x, shape).copy(order="C"), shape)
    numbers = [number for axis in axes for number in axis] + [0, 0] * (_MAX_RANK - len(axes))
    return x, record(_OPERAND, address(x), KINDS[x.dtype], len(axes), *numbers)


def _current_stream() -> tuple[int, int, int]:
    """Return a key for this stream. Per-thread default streams all share one pointer."""
    stream = cupy.cuda.get_current_stream().ptr
    thread = threading.get_ident() if stream == cupy.cuda.Stream.ptds.ptr else 0
    return cupy.cuda.runtime.getDevice(), stream, thread


@functools.cache
def _workspace(_device: int, _stream: int, _thread: int) -> Array:
    """Return the scratch memory of reductions, which the kernels of one stream can share."""
    return cupy.zeros(2 * MAX_BLOCKS + 1, np.float64)


@functools.cache
def _kernel(
    file: str,
    name: str,
    given: np.dtype[Any],
    reference: np.dtype[Any],
    target: FloatFormat,
    index: str,
) -> Any:
    wide = FLOAT64.dtype if FLOAT64.dtype in (given, target.dtype) else FLOAT32.dtype
    roles = {"Source": given, "Reference": reference, "Target": target.dtype, "Wide": wide}
    types = "".join(f"typedef {_STRUCTS[dtype]} {role};\n" for role, dtype in roles.items())
    numbers = {
        "THREADS": THREADS,
        "MAX_BLOCKS": MAX_BLOCKS,
        "MAX_RANK": _MAX_RANK,
        "MANTISSA": target.mantissa_bits,
        "BIAS": 2 ** (target.exponent_bits - 1) - 1,
    }
    sizes = ", ".join(f"{name} = {number}" for name, number in numbers.items())
    cases = "".join(f"case {CODES[key]}: y = {text}; break;\n" for key, text in POINTWISE.items())
    code = source("meter.cuh", file).replace("TYPES", f"{index}{types}enum {{ {sizes} }};")
    return compiled(code.replace("CASES", cases), name)
