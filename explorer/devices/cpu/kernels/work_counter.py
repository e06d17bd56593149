"""How threads divide a kernel's parts among themselves, without going back to Python.

``turns`` holds the number of parts, how many have been claimed, and how many workers have left.
"""

import math
from typing import Any

from numba import types
from numba.extending import intrinsic

from explorer.devices.cpu.kernels.compiling import at, helper, kernel

_PARTS, _CLAIMED, _LEFT = range(3)
_PATIENCE = 200_000  # Looks at a counter, which take a millisecond or two in all.


@intrinsic
def _increment(_context: Any, cell: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], arguments[0].type.pointee(1), "acq_rel")

    return types.int64(cell), generate


@intrinsic
def _look(_context: Any, cell: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8)

    return types.int64(cell), generate


@helper
def claim(counter: Any) -> int:
    """Return the number of a part that no thread has, or -1 if none is left."""
    part = _increment(at(counter, _CLAIMED))
    return part if part < counter[_PARTS] else -1


@helper
def _reaches(cell: Any, wanted: int) -> bool:
    """Wait a moment for a counter. Sleeping and waking would take longer."""
    delay = 2.0
    for _ in range(_PATIENCE):
        if _look(cell) >= wanted:
            break
        # A chain of slow steps leaves the core to a thread that shares it, on any kind of CPU.
        delay = math.sqrt(delay + 1)
    return _look(cell) >= wanted and delay > 0


@kernel
def await_workers(counter: Any, count: int) -> bool:
    """Return once they have left, or after a moment."""
    return _reaches(at(counter, _LEFT), count)


@kernel
def leave(counter: Any, upcoming: Any, lingers: bool) -> bool:
    """Let the caller go on, and perhaps stay awake until the next job starts."""
    _increment(at(counter, _LEFT))
    return lingers and _reaches(at(upcoming, _CLAIMED), 1)
