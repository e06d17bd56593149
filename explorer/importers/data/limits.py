"""How much input data is read, since all of it is held in memory."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from explorer.devices.cpu.memory import free_bytes
from explorer.errors import InputError

MAX_BATCHES = 100_000  # An iterator may never end.
MAX_BYTES = 4 << 30
MAX_CHARACTERS = 5_000_000  # Of one text. A tokenizer takes over 100 bytes for each.
FEW_BYTES = 2**26  # Not worth asking the system how much memory is free.
_ADVICE = "Pass fewer or smaller samples: a few hundred usually tell as much."

Batch = TypeVar("Batch")


def max_bytes() -> int:
    """Return the most that inputs may take, leaving room for their copy and the model."""
    return min(MAX_BYTES, free_bytes() // 4)


def check_bytes(size: int, subject: str, limit: int) -> None:
    if size > limit:
        raise InputError(
            f"{subject} would take {size / 2**20:,.0f} MiB or more, and the limit is "
            f"{limit / 2**20:,.0f} MiB. {_ADVICE}"
        )


def collected(batches: Iterable[Batch], count: int = 0) -> list[Batch]:
    """List batches, up to the limits. If their ``count`` is known, too many are refused early."""
    held: list[Batch] = []
    size, limit = 0, max_bytes()
    _check_count(count)
    for batch in batches:
        held.append(batch)
        size += bytes_of(batch)
        _check_count(len(held))
        # Later batches may be smaller, so only half of the forecast counts.
        check_bytes(max(size, size * count // len(held) // 2), "The inputs", limit)
    return held


def bytes_of(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(bytes_of, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(bytes_of, value)) + 8 * len(value)
    if hasattr(value, "getbands"):  # A PIL image.
        return 4 * value.width * value.height
    return len(value) if isinstance(value, str) else getattr(value, "nbytes", 0)


@contextlib.contextmanager
def within_memory(subject: str) -> Iterator[None]:
    """Explain a MemoryError, which a limit on the process can cause below our own limits."""
    try:
        yield
    except MemoryError as error:
        # A notebook keeps the last error, and with it what had been read.
        traceback.clear_frames(error.__traceback__)
        raise InputError(f"There is not enough memory for {subject}. {_ADVICE}") from None


def _check_count(count: int) -> None:
    if count > MAX_BATCHES:
        raise InputError(f"The inputs make more than {MAX_BATCHES:,} batches. {_ADVICE}")
