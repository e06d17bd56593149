"""Handing float32 products and convolutions to the CPU's own kernel.

It needs no copy of a convolution's columns. The work is for ``later``, as ``queueing`` describes.
"""

import functools
import math

import numpy as np

from explorer.devices.cpu import queueing
from explorer.devices.cpu.copying import contiguous
from explorer.devices.cpu.kernels import products, windows
from explorer.devices.cpu.kernels.instructions import SCRATCH
from explorer.devices.cpu.kernels.products import Division, Geometry
from explorer.devices.cpu.kernels.registers import TILE_COLUMNS, TILE_ROWS, VECTOR
from explorer.devices.cpu.parallel import thread_count
from explorer.devices.fusion import Window2d

IS_QUICKER = VECTOR > 4  # Than BLAS. It has been timed only with AVX2 and AVX-512.
_DEPTH = 512  # A tile's rows of so many values stay in the first-level cache,
_PANELS = 2**13 * VECTOR  # and so many values of panels in the second.
_TASK = 2**20  # Multiplications that pay for another thread.
_TASKS_PER_THREAD, _FEW_ROWS = 4, 64
_STAGED_PART = 2**15  # Values.

Shape = tuple[int, ...]


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``a @ b`` for aligned float32 arrays with equal batch axes. Neither is empty."""
    if b.itemsize not in b.strides[-2:]:
        b = contiguous(b)
    (*batch, m, k), n = a.shape, b.shape[-1]
    a_steps, b_steps = (tuple(step // 4 for step in x.strides) for x in (a, b))
    y = queueing.empty((*batch, m, n))
    shape = Geometry(m, n, a_steps[-2], a_steps[-1], b_steps[-1], n, 1, 0, 0, 0)
    y_steps = tuple(step // 4 for step in y.strides[:-2])
    offsets = _offsets(tuple(batch), a_steps[:-2], b_steps[:-2], y_steps)
    _multiply(a, b, y, offsets, _starts(k, b_steps[-2], (0,)), shape)
    return y


def convolve(x: np.ndarray, weight: np.ndarray, window: Window2d, group: int) -> np.ndarray:
    (samples, channels), (height, width) = x.shape[:2], window.output
    x, weight, size = contiguous(x), contiguous(weight), height * width
    if window.is_identity:
        width, height, pitch, taps = size, 1, 0, (0,)
    else:
        staging = windows.staging(window)
        planes = queueing.empty((samples * channels, staging.size))
        each = _STAGED_PART // staging.size + 1
        given = planes, x, staging.sizes, staging.corners, len(staging.corners), len(planes), each
        queueing.launch(windows.stage, math.ceil(len(planes) / each), *given, later=True)
        x, pitch, taps = planes, int(staging.sizes[5]), tuple(staging.taps.tolist())
    y = queueing.empty((samples, len(weight), *window.output))
    filters, depth, plane = len(weight) // group, weight[0].size, x.size // (samples * channels)
    lines = width, height, pitch, channels * plane, len(weight) * size
    offsets = _offsets((group,), (filters * depth,), (weight.shape[1] * plane,), (filters * size,))
    shape = Geometry(filters, samples * size, depth, 1, 1, *lines)
    _multiply(weight, x, y, offsets, _starts(weight.shape[1], plane, taps), shape)
    return y


def _multiply(
    a: np.ndarray,
    b: np.ndarray,
    y: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    shape: Geometry,
) -> None:
    sizes, parts = _division(len(offsets), shape, len(starts), thread_count())
    given = y, a, b, offsets, starts, len(starts), sizes
    fewest = max(_TASK * parts // (y.size * len(starts)), 1)
    queueing.launch(products.multiply, parts, *given, fewest=fewest, later=True)


@functools.lru_cache(maxsize=1024)
def _division(count: int, shape: Geometry, k: int, threads: int) -> tuple[np.ndarray, int]:
    """Return the kernel's sizes, and the number of tasks. Each copies the columns that it takes."""
    m, n = shape.m, shape.n
    depth = math.ceil(k / math.ceil(k / _DEPTH))
    panels, tiles = math.ceil(n / TILE_COLUMNS), math.ceil(m / TILE_ROWS)
    wanted = math.ceil(threads * _TASKS_PER_THREAD / count) if threads > 1 else 1
    room = _PANELS if m > _FEW_ROWS else _PANELS // 2  # Few rows gain little from a wide task.
    widest = room // (max(depth, _DEPTH // 4) * TILE_COLUMNS)
    across = max(math.ceil(panels / widest), min(wanted // 2, math.ceil(panels / 2)))
    columns = math.ceil(panels / across) * TILE_COLUMNS
    across = math.ceil(n / columns)
    rows = math.ceil(tiles / math.ceil(wanted / across)) * TILE_ROWS
    assert (depth + 1) * (columns + TILE_ROWS) + (TILE_ROWS + 4) * TILE_COLUMNS <= SCRATCH
    sizes = np.array([*shape, *Division(rows, columns, depth)], np.int64)
    return sizes, count * across * math.ceil(m / rows)


@functools.lru_cache(maxsize=256)
def _offsets(batch: Shape, *steps: Shape) -> np.ndarray:
    places = np.indices(batch).reshape(len(batch), math.prod(batch)).T
    return np.ascontiguousarray(places @ np.array(steps, np.int64).T, np.int64)


@functools.lru_cache(maxsize=256)
def _starts(count: int, step: int, within: Shape) -> np.ndarray:
    return np.add.outer(np.arange(count, dtype=np.int64) * step, within).ravel()
