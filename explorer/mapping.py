"""Weights that stay in their file, which the system pages in as they are read.

Replacing such a file by renaming another over it is safe, since the map keeps the old one. Writing
into it would change the weights, and reading beyond a truncated end kills the process, so whoever
reads a mapped array calls ``check`` first.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from explorer.errors import FileAccessError

SMALLEST_FILE = 2**24  # Mapping a smaller one saves too little to forbid writing into it.
SMALLEST_ARRAY = 2**16
_NEIGHBOURS = 2**21
_MOST_FILES = 64  # Each takes two descriptors, of which a process may have as few as 256.


class MappedFile(mmap.mmap):
    path: Path
    _descriptor: int
    _stamp: tuple[int, ...]

    @classmethod
    def of(cls, stream: BinaryIO, path: Path) -> "MappedFile | None":
        """Return the one map of a file, or None if it is better read."""
        status = os.fstat(stream.fileno())
        stamp = _stamp(status)
        if (known := _FILES.get(stamp)) is not None:
            return known
        # Windows would refuse to replace a mapped file.
        if status.st_size < SMALLEST_FILE or len(_FILES) >= _MOST_FILES or os.name != "posix":
            return None
        try:
            file = cls(stream.fileno(), status.st_size, access=mmap.ACCESS_READ)
            file.path, file._stamp, file._descriptor = path, stamp, os.dup(stream.fileno())
        except (OSError, ValueError):  # Not every file system can map.
            return None
        weakref.finalize(file, os.close, file._descriptor)
        _FILES[stamp] = file
        return file

    def check(self) -> None:
        with contextlib.suppress(OSError):  # Another machine has deleted it, on a shared disk.
            if _stamp(os.fstat(self._descriptor)) == self._stamp:
                return
        raise FileAccessError(
            f"{self.path} has been written to since the model was loaded, and the weights are "
            "read from it as they are needed. Load the model again; ex.plan can be assigned to "
            "the new one. To save over a file that is in use, write another and rename it."
        )


_FILES: weakref.WeakValueDictionary[tuple[int, ...], MappedFile] = weakref.WeakValueDictionary()


class Content:
    """The bytes of an open file."""

    def __init__(self, stream: BinaryIO, path: Path) -> None:
        self.stream, self.size = stream, os.fstat(stream.fileno()).st_size
        self._mapped = MappedFile.of(stream, path)

    def maps(self, offset: int, size: int, alignment: int) -> bool:
        """Kernels cannot read values that lie across their natural boundaries."""
        return self._mapped is not None and size >= SMALLEST_ARRAY and offset % alignment == 0

    def span(self, offset: int, size: int, alignment: int) -> np.ndarray:
        """Return bytes that can be viewed as values of ``alignment`` bytes each."""
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"it lacks bytes {offset:,} to {offset + size:,}")
        if self._mapped is not None and self.maps(offset, size, alignment):
            return np.frombuffer(self._mapped, np.uint8, size, offset)
        content = np.empty(size, np.uint8)
        self.stream.seek(offset)
        if self.stream.readinto(content) != size:  # type: ignore[attr-defined]
            raise ValueError("it was truncated while it was read")
        return content


@contextlib.contextmanager
def open_content(path: Path) -> Iterator[Content]:
    try:
        with path.open("rb") as stream:
            yield Content(stream, path.absolute())
    except FileAccessError:
        raise
    except OSError as error:
        raise FileAccessError(f"Cannot read {path}: {error.strerror}.") from error


def file_of(array: np.ndarray) -> MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def files_of(arrays: Iterable[np.ndarray]) -> list[MappedFile]:
    return list({id(file): file for file in map(file_of, arrays) if file is not None}.values())


def release(array: np.ndarray) -> None:
    """Give back a mapped array's pages, which the system reads again when it must."""
    if (file := file_of(array)) is not None:
        origin = np.frombuffer(file, np.uint8).ctypes.data
        start, stop = (each - origin for each in np.lib.array_utils.byte_bounds(array))
        # Reading one page brings in its neighbours too.
        start, stop = start - start % _NEIGHBOURS, stop + -stop % _NEIGHBOURS
        with contextlib.suppress(OSError, ValueError):
            file.madvise(mmap.MADV_DONTNEED, start, stop - start)


def release_heap() -> None:
    """Give back the free pages between live allocations, which glibc would keep for good."""
    if os.name == "posix" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def detached(array: np.ndarray) -> np.ndarray:
    """Return an array that no change to a file can reach."""
    if (file := file_of(array)) is None:
        return array
    file.check()
    copy = array.copy()
    release(array)
    return copy


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
