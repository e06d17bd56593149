"""The loops of fitting a weight. They are on the CPU for every device, so all make one file."""

import functools
import math

import numpy as np

from explorer.devices.cpu.kernels import fitting as kernels
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.parallel import parallel_kernel
from explorer.devices.cpu.products import matmul, slices
from explorer.devices.cpu.scaling import described
from explorer.formats.elements import Element
from explorer.formats.quantized import QuantFormat

_PART = 2**13  # Values.
_SHORT = 64  # In a longer block the extreme is rarer, and clipping far more of it can pay.
_TILE = 64
_NOTHING = np.empty((0, 0), np.float32)


def search_scales(
    rows: np.ndarray, importance: np.ndarray | None, block: int, fmt: QuantFormat
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the zero point with the least weighted error for each row's blocks."""
    shape = len(rows), math.ceil(rows.shape[1] / block)
    scales, zeros = np.empty(shape, np.float32), np.empty(shape, np.float32)
    if importance is None:
        importance = np.ones((1, rows.shape[1]), np.float32)
    info, element = np.finfo(fmt.scale.dtype), fmt.element
    is_half = info.bits < 32
    stored = (
        info.smallest_normal,
        2.0 ** (23 - info.nmant) if is_half else 0,
        info.smallest_subnormal if is_half else info.smallest_normal,
        info.max,
    )
    each = max(_PART // rows.shape[1], 1)
    run = functools.partial(
        kernels.search_scales,
        readable(rows),
        readable(importance if importance.strides[0] else importance[:1]),
        block,
        _divisors(element, block > _SHORT),
        (np.float32(element.lowest), np.float32(element.max)),
        tuple(map(np.float32, stored)),
        scales,
        zeros,
        each,
    )
    parallel_kernel(run, math.ceil(len(rows) / each))
    return scales, zeros


@functools.cache
def _divisors(element: Element, is_long: bool) -> np.ndarray:
    """Return the codes that a block's extreme may become, or the steps that its range may span."""
    top = element.max
    if element.is_unsigned:
        near = top + np.arange(-5, 11) / 5
        far = (top + 2) * np.geomspace(1.03, 1 + 12 / element.bits**1.3, 16)
    else:  # A negative scale gives the extreme the one code that the positive side lacks.
        near = np.r_[-(top + 1 + np.arange(-4, 7) / 4), top + np.array([0, -0.35, 0.35, 0.7, 1.1])]
        far = -(top + 2.5) * np.geomspace(1.03, 1 + 12 / element.bits**1.3, 16)
    return np.array(np.r_[near, far] if is_long else near, np.float32)


def try_grids(
    blocks: np.ndarray,
    importance: np.ndarray,
    steps: np.ndarray,
    offsets: np.ndarray,
    element: Element,
    rounds: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each block's best step and offset, and which of its 16 candidates led to them.

    After each round but the last, a candidate is fitted to its codes by least squares.
    """
    found, chosen = np.empty((2, len(blocks)), np.float32), np.empty(len(blocks), np.int64)
    each = max(_PART // blocks.shape[1], 1)
    run = functools.partial(
        kernels.try_grids,
        *(readable(x.astype(np.float32, copy=False)) for x in (blocks, importance, steps, offsets)),
        (np.float32(element.lowest), np.float32(element.max)),
        np.array(element.table, np.float32),
        rounds,
        found,
        chosen,
        each,
    )
    parallel_kernel(run, math.ceil(len(blocks) / each))
    return found[0], found[1], chosen


def cholesky(matrix: np.ndarray) -> np.ndarray | None:
    """Return the lower factor of a float32 matrix, or None unless it is positive definite.

    NumPy's own works in float64, and SciPy's holds the interpreter's lock. So NumPy gets only the
    blocks on the diagonal, and products do the rest.
    """
    lower = np.zeros_like(matrix)
    for part in slices(len(matrix), _TILE):
        done, size = slice(part.start), part.stop - part.start
        column = matrix[part.start :, part] - lower[part.start :, done] @ lower[part, done].T
        try:
            lower[part, part] = block = np.linalg.cholesky(column[:size])
        except np.linalg.LinAlgError:
            return None
        lower[part.stop :, part] = column[size:] @ np.linalg.inv(block).T
    return lower


def round_with_feedback(
    weights: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    across: np.ndarray,
    down: np.ndarray | None,
    element: Element,
) -> np.ndarray:
    """Return codes for a float32 matrix of (inputs, outputs), which is overwritten.

    Each value makes up for the errors of earlier rows by the strictly upper triangle ``across``,
    and for those of earlier columns by ``down``. Products carry them from tile to tile.
    """
    count, width = weights.shape
    codes, limits = np.empty_like(weights), described(element)
    columns = slices(width, width if down is None else _TILE)
    tiles = [_NOTHING if down is None else down[each, each].copy() for each in columns]
    no_zeros = np.zeros((_TILE, width), np.float32)
    for rows in slices(count, _TILE):
        done, targets, own = slice(rows.start), codes[rows], across[rows, rows].copy()
        np.add(weights[rows], matmul(across[done, rows].T, weights[done]), targets)
        residuals = np.empty_like(targets)
        given = targets, weights[rows], scales[rows], no_zeros if zeros is None else zeros[rows]
        for part, tile in zip(columns, tiles, strict=True):
            if down is None:
                carried = np.zeros_like(targets)
            else:
                carried = residuals[:, : part.start] @ down[: part.start, part]
            kernels.round_tile(
                *given, own, tile, carried, limits, element.nearest_by_halves, part.start, residuals
            )
    return codes
