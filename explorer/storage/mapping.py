"""Weights that stay on disk, which the system pages in as they are read.

What is mapped is a private copy, never the user's file: writing into that would change the weights,
and reading beyond its truncated end would kill the process. The copy has no name, so nothing else
can open it, and the system frees it however the process ends.
"""

import contextlib
import ctypes
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import psutil

from explorer.errors import FileAccessError

SMALLEST_FILE = 2**24  # Mapping a smaller one saves too little.
SMALLEST_ARRAY = 2**16
_NEIGHBOURS = 2**21
_PIECE = 2**21  # Bytes that are copied at once.
_SPARE_DISK = 2**30  # Bytes that copies leave free.
_MOST_FILES = 64  # Each takes two descriptors, of which a process may have as few as 256.


class MappedFile(mmap.mmap):
    """A map of a file's copy, which has only the pieces that have been asked for."""

    _descriptor: int
    _folder: str
    _copied: set[int]  # The offsets of those pieces.
    _copying: threading.Lock

    @classmethod
    def of(cls, status: os.stat_result) -> "MappedFile | None":
        """Return the one map of a file as it now is, or None if it is better read."""
        key = (*_stamp(status), status.st_ctime_ns)
        if (known := _FILES.get(key)) is not None:
            return known
        if status.st_size < SMALLEST_FILE or len(_FILES) >= _MOST_FILES or os.name != "posix":
            return None
        try:
            with tempfile.TemporaryFile(dir=(folder := _folder_for_copies())) as copy:
                copy.truncate(status.st_size)
                file = cls(copy.fileno(), status.st_size, access=mmap.ACCESS_READ)
                file._descriptor = os.dup(copy.fileno())
        except (OSError, ValueError):  # Not every file system can map.
            return None
        weakref.finalize(file, os.close, file._descriptor)
        file._folder, file._copied, file._copying = folder, set(), threading.Lock()
        _FILES[key] = file
        return file

    def fill(self, source: BinaryIO, offset: int, size: int) -> bool:
        """Copy a range of the original, and return whether that could be done."""
        pieces = range(offset - offset % _PIECE, offset + size, _PIECE)
        with self._copying, contextlib.suppress(OSError):
            missing = [start for start in pieces if start not in self._copied]
            if missing and shutil.disk_usage(self._folder).free < size + _SPARE_DISK:
                return False
            for start in missing:
                _copy(source.fileno(), self._descriptor, start, min(start + _PIECE, len(self)))
                self._copied.add(start)
            return True
        return False


_FILES: weakref.WeakValueDictionary[tuple[int, ...], MappedFile] = weakref.WeakValueDictionary()


def _folder_for_copies() -> str:
    """Prefer ``/var/tmp``, since ``/tmp`` is often held in memory."""
    is_usable = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if is_usable else tempfile.gettempdir()


def _copy(source: int, target: int, start: int, stop: int) -> None:
    while start < stop:
        try:
            # Btrfs, XFS and ZFS share the blocks, and copy nothing.
            count = os.copy_file_range(source, target, stop - start, start, start)
        except (AttributeError, OSError):  # It needs Linux, and both files on one file system.
            count = os.pwrite(target, os.pread(source, stop - start, start), start)
        if not count:
            raise OSError("The file has been truncated.")
        start += count


class Content:
    """The bytes of an open file."""

    def __init__(self, stream: BinaryIO, path: Path, *, may_map: bool) -> None:
        status = os.fstat(stream.fileno())
        self.stream, self.size = stream, status.st_size
        self._path, self._stamp = path, _stamp(status)
        self._mapped = MappedFile.of(status) if may_map else None

    def maps(self, offset: int, size: int, alignment: int) -> bool:
        """Whether a span can be mapped. It must be large, and aligned as kernels need."""
        return self._mapped is not None and size >= SMALLEST_ARRAY and offset % alignment == 0

    def span(self, offset: int, size: int, alignment: int) -> np.ndarray:
        """Return bytes that can be viewed as values of ``alignment`` bytes each."""
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"it lacks bytes {offset:,} to {offset + size:,}")
        if self._mapped is not None and self.maps(offset, size, alignment):
            if self._mapped.fill(self.stream, offset, size):
                return np.frombuffer(self._mapped, np.uint8, size, offset)
            if 2 * size + _SPARE_DISK > psutil.virtual_memory().available:
                raise FileAccessError(
                    f"The weights of {self._path} fit neither in {_folder_for_copies()} nor in "
                    f"memory. Set TMPDIR to a folder with room for its {self.size:,} bytes."
                )
        content = np.empty(size, np.uint8)
        self.stream.seek(offset)
        if self.stream.readinto(content) != size:  # type: ignore[attr-defined]
            raise ValueError("it was truncated while it was read")
        return content

    def check_unchanged(self) -> None:
        if _stamp(os.fstat(self.stream.fileno())) != self._stamp:
            raise FileAccessError(f"{self._path} was written to while it was read. Load it again.")


@contextlib.contextmanager
def open_content(path: Path, *, may_map: bool = True) -> Iterator[Content]:
    """Open a file's bytes. Turn ``may_map`` off for what is read only once."""
    try:
        with path.open("rb") as stream:
            yield (content := Content(stream, path, may_map=may_map))
            content.check_unchanged()
    except FileAccessError:
        raise
    except OSError as error:
        raise FileAccessError(f"Cannot read {path}: {error.strerror}.") from error


def file_of(array: np.ndarray) -> MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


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
    """Return the array, or a copy in memory if it is mapped and so cannot be written to."""
    if file_of(array) is None:
        return array
    copy = array.copy()
    release(array)
    return copy


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
