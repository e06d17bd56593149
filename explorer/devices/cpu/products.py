"""Matrix products on the CPU: by our own kernel, or in tiles that one thread of BLAS computes."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from explorer.devices.cpu import buffers, queueing
from explorer.devices.cpu.parallel import parallel_for, pieces, serial_blas

TASK = 2**23  # Multiplications that pay for handing work to another thread.
# BLAS packs both operands of each tile anew, which costs little from these sizes on.
_ROWS, _COLUMNS = 256, 768
_THIN = 16  # Fewer rows or columns would not pay for the panels of our own kernel.

Tile = tuple[tuple[Any, ...], ...]  # The subscripts of both operands and of the result.


def matmul(a: np.ndarray, b: np.ndarray, later: bool = False) -> np.ndarray:
    if a.ndim > 2 and b.ndim == 2:
        if not a.flags.c_contiguous:
            queueing.wait(a)
        # One large product is much faster than NumPy's loop over the batch.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return matmul(rows, b, later).reshape(*a.shape[:-1], b.shape[1])
    if a.ndim < 2 or b.ndim < 2 or max(a.size * b.shape[-1], b.size * a.shape[-2]) <= TASK:
        queueing.wait(a, b)
        with serial_blas():
            return a @ b

    batch = a.shape[:-2]
    if batch != b.shape[:-2]:
        batch = np.broadcast_shapes(batch, b.shape[:-2])
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    (m, k), n = a.shape[-2:], b.shape[-1]
    if min(m, n) >= _THIN and all(x.dtype == np.float32 and x.flags.aligned for x in (a, b)):
        from explorer.devices.cpu import gemm  # numba takes a moment to import.

        if gemm.IS_QUICKER:
            y = gemm.matmul(a, b)
            if not later:
                queueing.wait(y)
            return y
    queueing.wait(a, b)
    y = buffers.empty((*batch, m, n), np.result_type(a, b))

    def multiply(tile: Tile) -> None:
        np.matmul(a[tile[0]], b[tile[1]], y[tile[2]])

    parallel_for(multiply, _tiles(batch, m, k, n))
    return y


def add_gram(rows: np.ndarray, total: np.ndarray) -> None:
    """Add the tiles of ``rows.T @ rows`` that are on or above the diagonal, for half the work."""
    count, width = rows.shape
    most = min(_ROWS * 2, math.ceil(width / 2)) if count * width**2 > 2 * TASK else width
    parts = slices(width, most)

    def add(tile: tuple[slice, slice]) -> None:
        total[tile] += rows[:, tile[0]].T @ rows[:, tile[1]]

    # Those on the diagonal take half as long, and so come last.
    parallel_for(add, [*itertools.combinations(parts, 2), *zip(parts, parts, strict=True)])


@functools.lru_cache(maxsize=1024)
def _tiles(batch: tuple[int, ...], m: int, k: int, n: int) -> list[Tile]:
    groups = _groups(batch, TASK // (m * k * n))
    down = math.ceil(m / max(_ROWS, TASK // (k * n)))
    across = math.ceil(n / max(_COLUMNS, TASK // (k * m)))
    while _is_uneven(len(groups) * down * across) and m * k * n >= 2 * TASK * down * across:
        if (down, across) == (m, n):
            break
        if m * across >= n * down:
            down += 1
        else:
            across += 1
    return [
        ((*group, ..., rows, slice(None)), (*group, ..., columns), (*group, ..., rows, columns))
        for group in groups
        for rows in slices(m, math.ceil(m / down))
        for columns in slices(n, math.ceil(n / across))
    ]


def _is_uneven(tasks: int) -> bool:
    """Whether so many equal tasks would leave a small machine's cores waiting."""
    return tasks < 4 or (tasks < 16 and tasks % 2 == 1)


def slices(length: int, most: int) -> list[slice]:
    return [slice(*piece) for piece in pieces(length, most)]


def _groups(batch: tuple[int, ...], most: int) -> list[tuple[Any, ...]]:
    """Return subscripts that cover a batch, each with at most ``most`` matrices, or with one."""
    if not batch:
        return [()]
    if (inner := math.prod(batch[1:])) <= most:
        return [(part,) for part in slices(batch[0], most // max(inner, 1))]
    return [(index, *rest) for index in range(batch[0]) for rest in _groups(batch[1:], most)]
