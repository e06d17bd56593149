"""Reading a pickle as plain data. Nothing that it names is imported or called.

Python's own unpickler can be restricted too, but it still allocates what a corrupt length asks
for, and overflows its stack on hashing a deeply nested key.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

MAX_STEPS = 2_000_000  # A tensor takes about 35.
_MAX_OPEN = 1000  # Containers that are being filled at one time.


@dataclass(frozen=True)
class Name:
    """A class or function, such as ``collections.OrderedDict``."""

    path: str


@dataclass(eq=False, repr=False)
class Pickled:
    """An object, as the recipe by which unpickling would make it."""

    function: Any
    arguments: Any
    items: dict[Any, Any] = field(default_factory=dict)  # If it is a kind of dict.

    @property
    def name(self) -> str:
        return self.function.path if isinstance(self.function, Name) else "an object"


@dataclass(eq=False, repr=False)
class Reference:
    """Data that is stored outside the pickle."""

    key: Any


_LITERALS = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING "
    "UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 "
    "NONE".split()
)
_TUPLE_LENGTHS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def read_pickle(stream: Any, references: list[Reference] | None = None) -> Any:
    """Read one pickle from bytes or a stream, and add its references to ``references``.

    Raises ValueError if it is not valid.
    """
    machine = _Machine([] if references is None else references)
    for count, (opcode, argument, position) in enumerate(pickletools.genops(stream)):
        if count > MAX_STEPS:
            raise ValueError(f"its pickle has more than {MAX_STEPS:,} steps")
        try:
            if opcode.name == "STOP":
                return machine.stack.pop()
            machine.step(opcode.name, argument)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"its pickle makes no sense at byte {position}") from error
    raise ValueError("its pickle has no end")


def items_of(value: Any) -> dict[Any, Any]:
    """Return the entries of any kind of dict, and none for anything else."""
    if isinstance(value, Pickled):
        return value.items
    return value if isinstance(value, dict) else {}


class _Machine:
    def __init__(self, references: list[Reference]) -> None:
        self._references = references
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                if len(self._outer) >= _MAX_OPEN:
                    raise ValueError(f"its pickle is nested more than {_MAX_OPEN} deep")
                self._outer.append(self.stack)
                self.stack = []
            case "SETITEM" | "SETITEMS":
                flat = self._take(2) if opcode == "SETITEM" else self._marked()
                items_of(self.stack[-1]).update(_entries(flat))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                added = self._take(1) if opcode == "APPEND" else self._marked()
                if isinstance(self.stack[-1], list):
                    self.stack[-1] += added
            case "BUILD" | "POP":  # An object's attributes hold no weights that we read.
                self.stack.pop()
            case "POP_MARK":
                self._marked()
            case "PROTO" | "FRAME":
                pass
            case _:
                value = self._value(opcode, argument)
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _TUPLE_LENGTHS:
            return tuple(self._take(_TUPLE_LENGTHS[opcode]))
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "TUPLE" | "FROZENSET":
                return tuple(self._marked())
            case "LIST":
                return self._marked()
            case "DICT":
                return _entries(self._marked())
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "GLOBAL":
                return Name(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Name(".".join(self._take(2)))
            case "BINPERSID":
                self._references.append(Reference(self.stack.pop()))
                return self._references[-1]
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return _call(*self._take(3 if opcode == "NEWOBJ_EX" else 2)[:2])
        raise ValueError(f"its pickle uses {opcode}, which PyTorch does not write")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items


def _call(function: Any, arguments: Any) -> Pickled:
    call = Pickled(function, arguments)
    # Python 2 passed the entries as an argument. Emptying it keeps a reused one from costing twice.
    if call.name == "collections.OrderedDict" and arguments:
        call.items = _entries([each for pair in arguments[0] for each in (pair[0], pair[1])])
        arguments[0].clear()
    return call


def _entries(flat: list[Any]) -> dict[Any, Any]:
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return {key: value for key, value in pairs if isinstance(key, str)}
