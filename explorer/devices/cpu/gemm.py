"""Handing float32 products and convolutions to the CPU's own kernel.

It needs no copy of a convolution's columns, and no return to Python between tasks.
"""

import functools
import math

import numpy as np

from explorer.devices.cpu import buffers
from explorer.devices.cpu.kernels import products, windows
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.kernels.products import Division, Geometry
from explorer.devices.cpu.kernels.registers import TILE_COLUMNS, TILE_ROWS, VECTOR
from explorer.devices.cpu.parallel import parallel_kernel, thread_count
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
        b = np.ascontiguousarray(b)
    (*batch, m, k), n = a.shape, b.shape[-1]
    a_steps, b_steps = (tuple(step // 4 for step in x.strides) for x in (a, b))
    y = buffers.empty((*batch, m, n))
    shape = Geometry(m, n, a_steps[-2], a_steps[-1], b_steps[-1], n, 1, 0, 0, 0)
    y_steps = tuple(step // 4 for step in y.strides[:-2])
    offsets = _offsets(tuple(batch), a_steps[:-2], b_steps[:-2], y_steps)
    _multiply(a, b, y, offsets, _starts(k, b_steps[-2], (0,)), shape)
    return y


def convolve(x: np.ndarray, weight: np.ndarray, window: Window2d, group: int) -> np.ndarray:
    (samples, channels), (height, width) = x.shape[:2], window.output
    x, weight, size = readable(x), readable(weight), height * width
    if window.is_identity:
        width, height, pitch, taps = size, 1, 0, (0,)
    else:
        staging = windows.staging(window)
        planes, each = (
            buffers.empty((samples * channels, staging.size)),
            _STAGED_PART // staging.size + 1,
        )
        run = functools.partial(windows.stage, x, staging.sizes, staging.corners, planes, each)
        parallel_kernel(run, math.ceil(len(planes) / each))
        x, pitch, taps = planes, int(staging.sizes[5]), tuple(staging.taps.tolist())
    y = buffers.empty((samples, len(weight), *window.output))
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
    task, parts = _division(len(offsets), shape.m, len(starts), shape.n, thread_count())
    addresses = a.ctypes.data, b.ctypes.data, y.ctypes.data
    run = functools.partial(products.multiply, addresses, offsets, starts, shape, task)
    parallel_kernel(run, parts, fewest=max(_TASK * parts // (y.size * len(starts)), 1))


@functools.lru_cache(maxsize=1024)
def _division(count: int, m: int, k: int, n: int, threads: int) -> tuple[Division, int]:
    """Return the size of a task, and their number. Tasks of the same columns each copy them."""
    depth = math.ceil(k / math.ceil(k / _DEPTH))
    panels, tiles = math.ceil(n / TILE_COLUMNS), math.ceil(m / TILE_ROWS)
    wanted = math.ceil(threads * _TASKS_PER_THREAD / count) if threads > 1 else 1
    room = _PANELS if m > _FEW_ROWS else _PANELS // 2  # Few rows gain little from a wide task.
    widest = room // (max(depth, _DEPTH // 4) * TILE_COLUMNS)
    across = max(math.ceil(panels / widest), min(wanted // 2, math.ceil(panels / 2)))
    columns = math.ceil(panels / across) * TILE_COLUMNS
    across = math.ceil(n / columns)
    rows = math.ceil(tiles / math.ceil(wanted / across)) * TILE_ROWS
    return Division(rows, columns, depth), count * across * math.ceil(m / rows)


@functools.lru_cache(maxsize=256)
def _offsets(batch: Shape, *steps: Shape) -> np.ndarray:
    places = np.indices(batch).reshape(len(batch), math.prod(batch)).T
    return np.ascontiguousarray(places @ np.array(steps, np.int64).T, np.int64)


@functools.lru_cache(maxsize=256)
def _starts(count: int, step: int, within: Shape) -> np.ndarray:
    return np.add.outer(np.arange(count, dtype=np.int64) * step, within).ravel()
