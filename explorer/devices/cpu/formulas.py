"""Handing a Formula to the CPU's kernels, in parts that any thread may take."""

import functools
import math

import numpy as np

from explorer.devices.base import StatsRequest
from explorer.devices.cpu import buffers
from explorer.devices.cpu.kernels import formulas, pointwise, rows
from explorer.devices.cpu.kernels.compiling import flattened, readable
from explorer.devices.cpu.parallel import parallel_kernel
from explorer.devices.fusion import POINTWISE, Formula, Pair, merged_axes
from explorer.devices.statistics import COLUMNS
from explorer.formats.floats import FLOAT32, FloatFormat

_NOTHING, _KEEP_ALL = readable(np.empty(0, np.float32)), readable(np.ones(1, bool))
_NOWHERE = np.empty(0, np.float32)


def evaluate(
    formula: Formula, fmt: FloatFormat, limits: np.ndarray, probe: StatsRequest | None
) -> np.ndarray:
    """Return a formula's values in a format of at most 32 bits. A reference must be float32."""
    if formula.name not in POINTWISE:
        formula = Formula("copy", (_over_rows(formula),), formula.shape, spare=True)
    first, spare = formula.operands[0], formula.spare
    fits = first.shape == formula.shape and first.flags.carray
    if formula.name == "copy" and fits and fmt is FLOAT32:
        if probe:
            _run(formula, _NOWHERE, fmt, limits, probe)
        return first
    y = first if spare and fits else buffers.empty(formula.shape)
    _run(formula, y.ravel(), fmt, limits, probe)
    return y


def measure(x: np.ndarray, fmt: FloatFormat, limits: np.ndarray, probe: StatsRequest) -> None:
    _run(Formula("copy", (x,), x.shape), _NOWHERE, fmt, limits, probe)


def _run(
    formula: Formula,
    y: np.ndarray,
    fmt: FloatFormat,
    limits: np.ndarray,
    probe: StatsRequest | None,
) -> None:
    flat, shapes = [_NOTHING] * pointwise.OPERANDS, []
    for slot, x in enumerate(formula.operands):
        x = x if x.flags.c_contiguous else _without_repeats(x)
        flat[slot] = flattened(x)
        shapes.append(x.shape)
    reference, keep, floor = (probe.reference, probe.keep, probe.floor) if probe else [None] * 3
    shape, size = formula.shape, formula.size
    parts = math.ceil(size / pointwise.PART)
    found = np.zeros((parts, 2 * len(COLUMNS)))  # Far enough apart to share no cache line.
    run = functools.partial(
        pointwise.evaluate,
        _code(formula.name, shape, *shapes),
        tuple(flat),
        _axes(shape, *shapes),
        float(formula.constant),
        size,
        y,
        fmt is not FLOAT32 or probe is not None,
        _quick_limits(fmt),
        limits,
        _NOTHING if reference is None else flattened(reference),
        _KEEP_ALL if keep is None else flattened(keep),
        math.nan if floor is None else float(floor),
        found,
    )
    parallel_kernel(run, parts)
    if probe:
        pointwise.add_up(found, probe.row)


@functools.lru_cache(maxsize=4096)
def _code(name: str, shape: tuple[int, ...], *operands: tuple[int, ...]) -> int:
    if name == "affine" and math.prod(shape[2:]) > 1:
        per_channel = (shape[1], *[1] * (len(shape) - 2))
        if set(operands[1:]) == {per_channel}:
            return formulas.AFFINE_BY_CHANNEL
    return list(POINTWISE).index(name)


def _over_rows(formula: Formula) -> np.ndarray:
    x, *others = map(readable, formula.operands)
    x = x.reshape(-1, x.shape[-1])
    y = buffers.empty(x.shape)
    if formula.name == "softmax":
        run = functools.partial(rows.softmax, x, y)
    else:
        scale, bias = (*others, _NOTHING)[:2]
        run = functools.partial(rows.layer_norm, x, scale, bias, np.float32(formula.constant), y)
    each = max(pointwise.PART // x.shape[1], 1)
    parallel_kernel(functools.partial(run, each), math.ceil(len(x) / each))
    return y.reshape(formula.shape)


def _without_repeats(x: np.ndarray) -> np.ndarray:
    """Undo an Expand, which the kernel does again without a copy."""
    return x[tuple(slice(None if step else 1) for step in x.strides)]


@functools.lru_cache(maxsize=4096)
def _axes(shape: tuple[int, ...], *operands: tuple[int, ...]) -> np.ndarray:
    table = np.zeros((len(operands), 2 * len(shape) + 3), np.int64)
    for row, own in zip(table, operands, strict=True):
        steps = tuple(math.prod(own[axis + 1 :]) for axis in range(len(own)))
        axes: tuple[Pair, ...] = merged_axes(shape, own, steps)
        row[: 2 * len(axes) + 1] = len(axes), *np.ravel(axes)
    return table


@functools.cache
def _quick_limits(fmt: FloatFormat) -> np.ndarray:
    """Describe ``fmt`` to the rounding of ordinary values, in the bit patterns of float32.

    They are a mask for the exponent, the smallest normal number, what to add to the exponent so
    that the last bit is the format's, the largest ordinary magnitude, and the largest that rounds
    to zero, with its sign set.
    """
    dropped = FLOAT32.mantissa_bits - fmt.mantissa_bits
    ordinary, vanishing = min(fmt.max, 2.0**100), -fmt.smallest_subnormal / 2
    limits = np.array([math.inf, fmt.smallest_normal, 0, ordinary, vanishing], "f4").view("i4")
    limits[2] = dropped << FLOAT32.mantissa_bits
    if fmt is FLOAT32:
        limits[:2] = 0
    elif not dropped:
        limits[3] = -1  # Adding a number cannot round to it, so no value is ordinary.
    return limits
