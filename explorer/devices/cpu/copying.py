"""Reading float32 arrays of any strides on the CPU, and copying them on its threads.

The copies are made for ``later``, as ``queueing`` describes.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from explorer.devices.cpu import queueing
from explorer.devices.cpu.instruction_queue import Partition
from explorer.devices.cpu.kernels import formulas, pointwise
from explorer.devices.cpu.kernels.registers import LINE
from explorer.devices.fusion import merged_axes

Shape = tuple[int, ...]

PART = 2**15  # Values. A few such parts stay in the second-level cache.


@functools.lru_cache(maxsize=4096)
def partition_of(shape: Shape, *, whole_rows: bool = False) -> tuple[int, Partition]:
    """Cut a tensor into parts by its shape alone. Whole rows let a softmax share them."""
    size, row = math.prod(shape), shape[-1] if shape else 1
    unit = math.lcm(row, LINE)
    if unit > PART:
        unit = row if row <= PART or whole_rows else LINE
    span = max(PART // unit, 1) * unit
    return math.ceil(size / span), Partition(size, span)


@functools.lru_cache(maxsize=4096)
def layout_of(code: int, shape: Shape, *operands: tuple[Shape, Shape]) -> np.ndarray:
    """Return what ``pointwise.evaluate`` needs to know of operands with some shapes and strides."""
    table = np.zeros((len(operands), 2 * len(shape) + 3), np.int64)
    for row, (own, strides) in zip(table, operands, strict=True):
        axes = merged_axes(shape, own, tuple(step // 4 for step in strides))
        row[: 2 * len(axes) + 1] = len(axes), *np.ravel(axes)
    return np.array([code, *partition_of(shape)[1], *table.shape, *table.ravel()], np.int64)


def aligned(x: np.ndarray) -> np.ndarray:
    """Return an array that a kernel can read. A mapped file may hold a weight at any offset."""
    return x if x.flags.aligned and isinstance(x, np.ndarray) else np.array(x)


def contiguous(x: np.ndarray) -> np.ndarray:
    if (x := aligned(x)).flags.c_contiguous:
        return x
    _place(x, y := queueing.empty(x.shape), x.size, x.size)
    return y


def reshaped(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        return contiguous(x).reshape(shape)


def joined(pieces: Sequence[np.ndarray], axis: int) -> np.ndarray:
    """Concatenate arrays whose shapes agree, along an axis that is not negative."""
    first, start = pieces[0].shape, 0
    y = queueing.empty((*first[:axis], sum(x.shape[axis] for x in pieces), *first[axis + 1 :]))
    for x in pieces:
        run = math.prod(x.shape[axis:])
        _place(aligned(x), y.reshape(-1)[start:], run, math.prod(y.shape[axis:]))
        start += run
    return y


def _place(x: np.ndarray, y: np.ndarray, run: int, pitch: int) -> None:
    parts, partition = partition_of(x.shape)
    given = y, x, layout_of(formulas.COPY, x.shape, (x.shape, x.strides)), run, pitch
    queueing.launch(pointwise.place, parts, *given, partition=partition, later=True)
