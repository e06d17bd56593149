"""Host memory for large tensors, reused from one operator to the next.

A page that comes fresh from the system costs more to touch than a kernel spends on filling it.
"""

import atexit
import collections
import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Iterator

import numpy as np

from explorer.devices.cpu.memory import free_bytes

_LINE = 64  # Vectors that straddle two lines of the cache take twice as long.
SMALLEST = 2**17  # The C library reuses smaller blocks well enough.
MOST_IDLE, _IDLE_SHARE = 2**28, 1 / 16  # In bytes, and of the free memory.

# By size, each block with the time of its return, the oldest first. A block can return at any
# moment, where a lock would deadlock, so whoever pops a block owns it.
_idle: dict[int, collections.deque[tuple[int, memoryview]]] = {}
_clock = itertools.count()
_lent: dict[int, tuple[weakref.ref[np.ndarray], memoryview, int]] = {}
_limits: list[int] = []


def empty(shape: tuple[int, ...], dtype: type | np.dtype = np.float32) -> np.ndarray:
    """Like ``np.empty``. The memory is used again once the array and all its views are gone."""
    count = math.prod(shape)
    needed = count * np.dtype(dtype).itemsize
    if needed < SMALLEST:
        return np.empty(shape, dtype)
    step = 1 << (needed.bit_length() - 4)  # Nearly equal sizes can then share blocks.
    size = -(-needed // step) * step
    try:
        block = _idle[size].pop()[1]  # The latest is the most likely to be in the cache still.
    except LookupError:
        raw = np.empty(size + _LINE, np.uint8)
        block = raw[-raw.ctypes.data % _LINE :][:size].data
    # Views refer to this array, and not to the block, since a memoryview lies between them.
    lease = np.frombuffer(block, dtype, count)
    watch = weakref.ref(lease, _give_back)
    _lent[id(watch)] = watch, block, idle_limit()
    return lease.reshape(shape)


@contextlib.contextmanager
def idle_within(size: int) -> Iterator[None]:
    """Let no more than ``size`` bytes wait to be used again, for what is allocated meanwhile."""
    _trim(size)
    _limits.append(size)
    try:
        yield
    finally:
        _limits.remove(size)


def _give_back(watch: weakref.ref[np.ndarray]) -> None:
    _, block, limit = _lent.pop(id(watch))
    if (size := len(block)) <= limit:
        if size not in _idle:
            _idle[size] = collections.deque()
        _idle[size].append((next(_clock), block))
        _trim(limit)


def _trim(limit: int) -> None:
    buckets, excess = _idle.copy(), -limit
    for size, blocks in buckets.items():
        excess += size * len(blocks)
    while excess > 0:
        try:
            _, size = min((blocks[0][0], size) for size, blocks in buckets.items() if blocks)
            buckets[size].popleft()
        except (IndexError, ValueError):  # Another thread has taken them.
            return
        excess -= size


def idle_limit() -> int:
    return min([_most_idle(), *_limits])


@functools.cache
def _most_idle() -> int:
    return min(MOST_IDLE, int(free_bytes() * _IDLE_SHARE))


# An array may outlive this module's names, as the interpreter is taken down.
atexit.register(_lent.clear)
