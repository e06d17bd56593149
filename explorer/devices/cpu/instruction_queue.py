"""A thread's queue of instructions, which it and the pool's threads work through in order.

Instructions that cut their values into the same parts form a group, and so are fused: each part
goes through all of them while it is in the cache. That changes no bit of any result.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from explorer.devices.cpu import parallel
from explorer.devices.cpu.kernels import instructions
from explorer.devices.cpu.kernels.instructions import CLAIMED, PARTS, TABLE, WRITES, Instruction
from explorer.devices.cpu.kernels.registers import LINE

_NEVER = np.zeros(1, np.int64)
_NAP = 1e-4  # Seconds, for a thread that has long waited for another.


class Partition(NamedTuple):
    """Says that a part takes ``span`` adjacent values, of each contiguous array of this size."""

    size: int
    span: int


class _Scratch(threading.local):
    def __init__(self) -> None:
        floats = np.empty(instructions.SCRATCH + LINE, np.float32)
        self.floats = floats[-floats.ctypes.data // 4 % LINE :]


_scratch = _Scratch()


class _Group:
    """Instructions that have not been published. Arrays are known by the ids of their owners."""

    def __init__(self, parts: int, partition: Partition | None, threads: int) -> None:
        self.parts, self.partition, self.threads = parts, partition, threads
        self.rows: list[bytes] = []
        self.written: set[int] = set()
        self.scattered: set[int] = set()  # Where a part may touch the values of another.

    def joins(self, other: "_Group") -> bool:
        """Take the next instruction in, if no part of it depends on any other part."""
        written, scattered = self.written | other.written, self.scattered | other.scattered
        if self.partition != other.partition or not written.isdisjoint(scattered):
            return False
        self.rows += other.rows
        self.written, self.scattered = written, scattered
        return True

    def words(self) -> np.ndarray:
        header = instructions.header(self.parts, len(self.rows))
        return np.frombuffer(bytearray().join((header, *self.rows)), np.int64)


class InstructionQueue:
    def __init__(self) -> None:
        self.bytes = 0  # Of the arrays that it keeps alive. It is 0 only if all is done.
        self.callbacks: list[Callable[[], object]] = []
        self._held: dict[int, np.ndarray] = {}
        self._tables: list[np.ndarray] = []
        self._written: set[int] = set()
        self._open: _Group | None = None
        self._groups = [_Group(0, None, 0).words()]
        self._first = self._last = self._groups[0].ctypes.data
        self._helpers: list[None] = []  # One for each thread: a list can be changed atomically.
        self._is_closed = False

    @property
    def length(self) -> int:
        return len(self._groups)

    def writes(self, x: object) -> bool:
        return isinstance(x, np.ndarray) and id(_owner(x)) in self._written

    def add(
        self,
        instruction: Instruction,
        parts: int,
        arguments: list[Any],
        partition: Partition | None,
        threads: int,
    ) -> bool:
        """Append an instruction. If it is short and depends on none, do it, and return True."""
        group, owners, tables = _Group(parts, partition, threads), {}, []
        size = partition.size if partition else -1
        for position, role in instruction.arrays:
            x = arguments[position]
            arguments[position] = 0 if x is None else x.ctypes.data
            if role == TABLE:
                tables.append(x)
            elif x is not None:
                owner = _owner(x)
                owners[id(owner)] = owner
                if role == WRITES:
                    group.written.add(id(owner))
                if not (x.size == owner.size == size and x.flags.c_contiguous):
                    group.scattered.add(id(owner))
        group.rows.append(instruction.row(arguments))
        if parts == 1 and self._written.isdisjoint(owners) and group.written.isdisjoint(self._held):
            address = (words := group.words()).ctypes.data
            instructions.run_groups(address, address, _scratch.floats, _NEVER, 0)
            del words
            return True
        self.bytes += sum(x.nbytes for key, x in owners.items() if key not in self._held)
        self._held |= owners
        self._tables += tables
        self._written |= group.written
        if not (self._open and self._open.joins(group)):
            self._publish()
            self._open = group
        if not partition:
            self._publish()
        return False

    def finish(self) -> None:
        """Take part until all is done, and then call the callbacks."""
        self._publish()
        while not instructions.run_groups(self._first, self._last, _scratch.floats, _NEVER, 0):
            time.sleep(_NAP)
        callbacks, self.callbacks, self._first = self.callbacks, [], self._last
        self.bytes, self._held, self._tables, self._written = 0, {}, [], set()
        for callback in callbacks:
            callback()

    def close(self) -> None:
        """Let the pool's threads go, once they have done what is published."""
        self._is_closed = True
        instructions.link(self._groups[-1].ctypes.data, -1)

    def _publish(self) -> None:
        if (group := self._open) is None:
            return
        self._open = None
        self._groups.append(words := group.words())
        before, self._last = self._last, words.ctypes.data
        instructions.link(before, self._last)
        if group.threads > len(self._helpers) + 1:
            wanted = min(group.threads, parallel.thread_count()) - 1
            if (missing := wanted - len(self._helpers)) > 0:
                self._helpers += [None] * missing
                parallel.pool().start(self._help, missing, wanted)

    def _help(self, jobs: np.ndarray) -> None:
        """Take part in a thread of the pool, until there is nothing to claim."""
        try:
            while True:
                instructions.run_groups(self._first, 0, _scratch.floats, jobs, int(jobs[0]))
                if self._is_closed or (last := self._groups[-1])[CLAIMED] >= last[PARTS]:
                    break
                time.sleep(0)
        finally:
            self._helpers.pop()


def _owner(x: np.ndarray) -> np.ndarray:
    """Return the array of which ``x`` is a view."""
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x
