"""Handing a Formula to the CPU's kernels, in parts that any thread may take."""

import functools
import math

import numpy as np

from explorer.devices.base import StatsRequest
from explorer.devices.cpu import queueing
from explorer.devices.cpu.copying import aligned, contiguous, layout_of, partition_of
from explorer.devices.cpu.kernels import formulas, pointwise, rows
from explorer.devices.cpu.kernels.rounding import limits_of
from explorer.devices.fusion import CODES, POINTWISE, Formula
from explorer.formats.floats import FLOAT32, FloatFormat

_KEEP_ALL = np.ones(1, bool)
_ABSENT = (None,) * pointwise.OPERANDS


def evaluate(
    formula: Formula, fmt: FloatFormat, saturate: bool, probe: StatsRequest | None, later: bool
) -> np.ndarray:
    """Return a formula's values in a format of at most 32 bits. A reference must be float32."""
    if formula.name not in POINTWISE:
        formula = Formula("copy", (_over_rows(formula),), formula.shape, spare=True)
    first = formula.operands[0]
    fits = first.shape == formula.shape and first.flags.carray
    if formula.name == "copy" and fits and fmt is FLOAT32:
        if probe:
            _run(formula, None, fmt, saturate, probe, later)
        if not later:
            queueing.wait(first)
        return first
    y = first if formula.spare and fits else queueing.empty(formula.shape)
    _run(formula, y, fmt, saturate, probe, later)
    return y


def measure(x: np.ndarray, fmt: FloatFormat, probe: StatsRequest) -> None:
    _run(Formula("copy", (x,), x.shape), None, fmt, True, probe, True)


def row_means(x: np.ndarray) -> np.ndarray:
    x, y = contiguous(x), queueing.empty((*x.shape[:-1], 1))
    parts, partition = partition_of(x.shape, whole_rows=True)
    queueing.launch(rows.mean, parts, y, x, *partition, x.shape[-1], later=True)
    return y


def _run(
    formula: Formula,
    y: np.ndarray | None,
    fmt: FloatFormat,
    saturate: bool,
    probe: StatsRequest | None,
    later: bool,
) -> None:
    shape, operands = formula.shape, [aligned(x) for x in formula.operands]
    code = CODES[formula.name]
    if formula.name == "affine" and _is_by_channel(shape, operands[1:]):
        code = formulas.AFFINE_BY_CHANNEL
    parts, partition = partition_of(shape)
    layout = layout_of(code, shape, *[(x.shape, x.strides) for x in operands])
    found, stretch = np.zeros((parts, pointwise.ROW)), 0
    reference, keep, floor = (probe.reference, probe.keep, probe.floor) if probe else [None] * 3
    if reference is not None:
        reference, keep = contiguous(reference), _KEEP_ALL if keep is None else keep.ravel()
        stretch = partition.size // keep.size
    queueing.launch(
        pointwise.evaluate,
        parts,
        y,
        *operands,
        *_ABSENT[len(operands) :],
        reference,
        keep,
        stretch,
        found,
        _limits(fmt, saturate),
        layout,
        formula.constant,
        math.nan if floor is None else floor,
        y is not None,
        fmt is not FLOAT32 or probe is not None,
        partition=partition,
        then=functools.partial(pointwise.add_up, found, probe.row) if probe else None,
        later=later,
    )


def _is_by_channel(shape: tuple[int, ...], operands: list[np.ndarray]) -> bool:
    wanted = (*shape[1:2], *[1] * (len(shape) - 2))
    is_each = all(x.shape == wanted and x.flags.c_contiguous for x in operands)
    return is_each and math.prod(shape[2:]) > 1


def _over_rows(formula: Formula) -> np.ndarray:
    x, *learned = map(contiguous, formula.operands)
    y = x if formula.spare and x.flags.writeable else queueing.empty(x.shape)
    parts, partition = partition_of(x.shape, whole_rows=True)
    kernel, given = rows.softmax, [y, x, *partition, x.shape[-1]]
    if formula.name == "layer_norm":
        kernel = rows.layer_norm
        given += [formula.constant, len(learned) > 1, *(*learned, None)[:2]]
    queueing.launch(kernel, parts, *given, partition=partition, later=True)
    return y


@functools.cache
def _limits(fmt: FloatFormat, saturate: bool) -> np.ndarray:
    """Describe ``fmt`` to the rounding of ordinary values, and then to that of any.

    The first five are bit patterns of float32: a mask for the exponent, the smallest normal number,
    what to add to the exponent so that the last bit is the format's, the largest ordinary
    magnitude, and the largest that rounds to zero, with its sign set.
    """
    dropped = FLOAT32.mantissa_bits - fmt.mantissa_bits
    ordinary, vanishing = min(fmt.max, 2.0**100), -fmt.smallest_subnormal / 2
    limits = np.array([math.inf, fmt.smallest_normal, 0, ordinary, vanishing], "f4").view("i4")
    limits[2] = dropped << FLOAT32.mantissa_bits
    if fmt is FLOAT32:
        limits[:2] = 0
    elif not dropped:
        limits[3] = -1  # Adding a number cannot round to it, so no value is ordinary.
    return np.r_[limits, limits_of(fmt, FLOAT32.dtype, saturate)]
