"""Kernels that threads take from a queue, without going back to Python.

An instruction does one part of its work in each call. All its arguments are 64-bit words, so that
one loop can call any of them. It cannot raise, and so must not allocate.

The queue is a linked list of groups. A group is an array of words: a header, and a row for each
instruction, with its address and its arguments. A thread claims a part, and takes it through all of
the group's instructions while it is in the cache. A group starts once the one before it is done.
"""

import functools
import struct
import typing
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from explorer.devices.cpu.kernels.compiling import at, c_function, helper, kernel
from explorer.devices.cpu.kernels.work_counter import (
    MOST_SPINS,
    atomic_add,
    atomic_load,
    pause,
    spin_until,
)

READS, WRITES, TABLE = range(3)  # A table is an array that no other instruction writes.
# The types of arguments. An array is passed as a pointer to its first value, and None as null.
Floats = Annotated[Any, types.float32, READS]
Output = Annotated[Any, types.float32, WRITES]
Doubles = Annotated[Any, types.float64, TABLE]
Singles = Annotated[Any, types.float32, TABLE]
Longs = Annotated[Any, types.int64, TABLE]
Ints = Annotated[Any, types.int32, TABLE]
Flags = Annotated[Any, types.uint8, TABLE]
# A `float` arrives as the bits of a float64.

SCRATCH = 2**17 + 2**14  # The floats that each thread has to itself.
PARTS, CLAIMED, _DONE, _NEXT, _ROWS, _HEADER = range(6)
_ARGUMENTS = 21


class Instruction:
    """A decorator for ``function(part, scratch, *arguments)``, whose annotations are types."""

    def __init__(self, function: Any) -> None:
        self._function = function
        *self._hints, _ = typing.get_type_hints(function, include_extras=True).values()
        own = self._hints[2:]
        # The position of each array among the arguments, and what is done with it.
        self.arrays = [(i, x.__metadata__[1]) for i, x in enumerate(own) if x not in (int, float)]
        codes = "".join("d" if each is float else "q" for each in own)
        self._row = struct.Struct(f"q{codes}{8 * (_ARGUMENTS - len(own))}x")

    def row(self, arguments: list[Any]) -> bytes:
        return self._row.pack(self._compiled.address, *arguments)

    @functools.cached_property
    def _compiled(self) -> Any:
        kinds = (
            types.int64 if each in (int, float) else types.CPointer(each.__metadata__[0])
            for each in self._hints
        )
        return c_function(self._function, types.void(*kinds))


def header(parts: int, rows: int) -> bytes:
    return struct.pack(f"{_HEADER}q", parts, 0, 0, 0, rows)


@intrinsic
def words_at(_context: Any, place: Any) -> Any:
    """Return a pointer to the words at an address, or at another pointer."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        convert = builder.bitcast if isinstance(place, types.CPointer) else builder.inttoptr
        return convert(arguments[0], cgutils.intp_t.as_pointer())

    return types.CPointer(types.int64)(place), generate


@intrinsic
def _call(_context: Any, row: Any, part: Any, scratch: Any) -> Any:
    """Call a row's instruction. C's calling conventions let it ignore the words that it lacks."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        row, *first = arguments
        places = (builder.gep(row, [cgutils.intp_t(i)]) for i in range(1 + _ARGUMENTS))
        address, *rest = map(builder.load, places)
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in (*first, *rest)])
        builder.call(builder.inttoptr(address, kind.as_pointer()), [*first, *rest])

    return types.void(row, types.int64, scratch), generate


@helper
def _await_next(group: Any, stop: Any, seen: int) -> int:
    delay = 2.0
    for _ in range(MOST_SPINS):
        if atomic_load(at(group, _NEXT)) or atomic_load(stop) != seen:
            break
        delay = pause(delay)
    return atomic_load(at(group, _NEXT)) if delay > 0 else 0


@kernel
def run_groups(address: int, last: int, scratch: Any, stop: Any, seen: int) -> bool:
    """Run the groups from the one at an address on, and return True once ``last`` is done.

    It gives up where it has waited a moment for other threads, or for a further group. It does not
    wait for such a group once ``stop[0]`` is no longer ``seen``.
    """
    while address > 0:
        group = words_at(address)
        part = atomic_add(at(group, CLAIMED), 1)
        while part < group[PARTS]:
            for row in range(group[_ROWS]):
                _call(at(group, _HEADER + row * (1 + _ARGUMENTS)), part, at(scratch, 0))
            atomic_add(at(group, _DONE), 1)
            part = atomic_add(at(group, CLAIMED), 1)
        if not spin_until(at(group, _DONE), group[PARTS]):
            break
        if address == last:
            return True
        address = _await_next(group, at(stop, 0), seen)
    return False


@kernel
def link(address: int, following: int) -> None:
    """Publish the group after one. A negative address ends the queue."""
    atomic_add(at(words_at(address), _NEXT), following)
