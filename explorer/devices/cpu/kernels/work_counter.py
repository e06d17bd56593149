"""The atomic counter by which threads divide a kernel's parts, without going back to Python.

It holds the number of parts, how many have been claimed, and how many workers have finished.
"""

import math
from typing import Any

from numba import types
from numba.extending import intrinsic

from explorer.devices.cpu.kernels.compiling import at, helper, kernel

_PARTS, _CLAIMED, _FINISHED = range(3)
_MOST_SPINS = 200_000  # A millisecond or two in all.


@intrinsic
def _increment(_context: Any, cell: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], arguments[0].type.pointee(1), "acq_rel")

    return types.int64(cell), generate


@intrinsic
def _load(_context: Any, cell: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8)

    return types.int64(cell), generate


@helper
def claim(counter: Any) -> int:
    """Claim the next part and return its index, or -1 if none is left."""
    part = _increment(at(counter, _CLAIMED))
    return part if part < counter[_PARTS] else -1


@helper
def _spin_until(cell: Any, wanted: int) -> bool:
    """Spin briefly, and return whether a cell reached ``wanted``. Sleeping would take longer."""
    delay = 2.0
    for _ in range(_MOST_SPINS):
        if _load(cell) >= wanted:
            break
        # A chain of slow steps leaves the core to a thread that shares it, on any kind of CPU.
        delay = math.sqrt(delay + 1)
    return _load(cell) >= wanted and delay > 0


@kernel
def await_workers(counter: Any, count: int) -> bool:
    """Spin until ``count`` workers have finished, or for a moment at most."""
    return _spin_until(at(counter, _FINISHED), count)


@kernel
def finish(counter: Any, upcoming: Any, spins: bool) -> bool:
    """Count this worker as finished, and with ``spins`` wait briefly for the next job."""
    _increment(at(counter, _FINISHED))
    return spins and _spin_until(at(upcoming, _CLAIMED), 1)
