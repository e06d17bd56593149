"""The atomic counter by which threads divide a kernel's parts, without going back to Python.

It holds the number of parts, how many have been claimed, and how many workers have finished.
"""

import math
from typing import Any

from numba import types
from numba.extending import intrinsic

from explorer.devices.cpu.kernels.compiling import at, helper, inlined, kernel

_PARTS, _CLAIMED, _FINISHED = range(3)
MOST_SPINS = 200_000  # A millisecond or two in all.


@intrinsic
def atomic_add(_context: Any, cell: Any, amount: Any) -> Any:
    """Add to a cell, and return what it held."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", *arguments, "acq_rel")

    return types.int64(cell, types.int64), generate


@intrinsic
def atomic_load(_context: Any, cell: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8)

    return types.int64(cell), generate


@helper
def claim(counter: Any) -> int:
    """Claim the next part and return its index, or -1 if none is left."""
    part = atomic_add(at(counter, _CLAIMED), 1)
    return part if part < counter[_PARTS] else -1


@inlined
def pause(delay: float) -> float:
    """Take one of a chain of slow steps. They leave the core to its other thread, on any CPU."""
    return math.sqrt(delay + 1)


@helper
def spin_until(cell: Any, wanted: int) -> bool:
    """Spin briefly, and return whether a cell reached ``wanted``. Sleeping would take longer."""
    delay = 2.0
    for _ in range(MOST_SPINS):
        if atomic_load(cell) >= wanted:
            break
        delay = pause(delay)
    return atomic_load(cell) >= wanted and delay > 0


@kernel
def await_workers(counter: Any, count: int) -> bool:
    """Spin until ``count`` workers have finished, or for a moment at most."""
    return spin_until(at(counter, _FINISHED), count)


@kernel
def finish(counter: Any, upcoming: Any, spins: bool) -> bool:
    """Count this worker as finished, and with ``spins`` wait briefly for the next job."""
    atomic_add(at(counter, _FINISHED), 1)
    return spins and spin_until(at(upcoming, _CLAIMED), 1)
