"""Letting Python run ahead of the CPU's kernels, as it does on a GPU.

Work is done when its call returns, unless it is asked for ``later`` within ``queued``. Its result
may then go only to other instructions, or to ``wait``.
"""

import math
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from explorer.devices.cpu import buffers

if TYPE_CHECKING:
    from explorer.devices.cpu.instruction_queue import InstructionQueue, Partition
    from explorer.devices.cpu.kernels.instructions import Instruction

Outcome = TypeVar("Outcome")

_MOST_GROUPS = 4096  # A queue keeps them all, since a thread may still be reading any.


class _Thread(threading.local):
    queue: "InstructionQueue | None" = None
    window = 0  # How many bytes of arrays the queue may keep alive.


_own = _Thread()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(_own).clear())


def queued(work: Callable[[], Outcome], allowed: bool = True) -> Outcome:
    """Call ``work``, and allow it work for later or forbid that. An error drops what is left.

    It is no context manager, since an interrupt can keep one from being left.
    """
    flush()
    before = _own.window
    try:
        _own.window = buffers.idle_limit() // 2 if allowed else 0
        outcome = work()
        flush()
    except BaseException:
        _drop()
        raise
    finally:
        _own.window = before
    return outcome


def launch(
    instruction: "Instruction",
    parts: int,
    *arguments: Any,
    partition: "Partition | None" = None,
    fewest: int = 4,
    then: Callable[[], object] | None = None,
    later: bool = False,
) -> None:
    """Run an instruction, with at most one thread for every ``fewest`` parts, and call ``then``."""
    if (queue := _own.queue) is None:
        # numba takes a moment to import, and small models never need it.
        from explorer.devices.cpu.instruction_queue import InstructionQueue

        queue = _own.queue = InstructionQueue()
    try:
        is_done = queue.add(instruction, parts, list(arguments), partition, parts // fewest)
    except BaseException:
        _drop()
        raise
    if then:
        then() if is_done else queue.callbacks.append(then)
    if not is_done and (not later or queue.bytes > _own.window):
        flush()


def empty(shape: tuple[int, ...]) -> np.ndarray:
    """Return memory for an instruction's output, after freeing what the queue holds if need be."""
    if (queue := _own.queue) and queue.bytes + 4 * math.prod(shape) > _own.window:
        flush()
    return buffers.empty(shape)


def wait(*arrays: Any) -> None:
    """Return once the values of some arrays can be read."""
    if (queue := _own.queue) and queue.bytes and any(map(queue.writes, arrays)):
        flush()


def when_done(array: Any, callback: Callable[[], object]) -> None:
    """Call a function once an array's values are there, and never if that work is dropped."""
    if (queue := _own.queue) and queue.writes(array):
        queue.callbacks.append(callback)
    else:
        callback()


def flush() -> None:
    if not (queue := _own.queue) or not queue.bytes:
        return
    try:
        queue.finish()
    except BaseException:
        _drop()
        raise
    if queue.length > _MOST_GROUPS:
        _drop()


def _drop() -> None:
    """Give the queue up. It keeps its arrays alive for as long as a thread works on it."""
    queue, _own.queue = _own.queue, None
    if queue:
        queue.close()
