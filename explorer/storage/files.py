"""Reading and writing files, with errors that name the path and writes that lose nothing."""

import contextlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from explorer.errors import CorruptFileError, FileAccessError, InputError, MissingFileError

PathLike = str | os.PathLike[str]

_CONTENT, _LOCK = "content", "lock"  # In a scratch folder.
_LONGEST_WRITE = 24 * 3600  # Seconds.


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a file, but got {type(path).__name__}.")
    if "\0" in os.fspath(path):
        raise InputError(f"The path {path!r} has a null character.")
    return Path(os.path.expanduser(path))


def existing_file(path: PathLike) -> Path:
    file = as_path(path)
    if os.path.isdir(file):
        raise FileAccessError(f"{file} is a folder. Name a file in it.")
    if not os.path.exists(file):
        where = "" if file.is_absolute() else f" in {Path.cwd()}"
        raise MissingFileError(f"There is no file {file}{where}.")
    return file


def read_bytes(path: PathLike, count: int = -1) -> bytes:
    """Return a file's content, or its first ``count`` bytes."""
    file = existing_file(path)
    try:
        with file.open("rb") as stream:
            return stream.read(count)
    except OSError as error:
        raise FileAccessError(f"Cannot read {file}: {error.strerror}.") from error


def lfs_pointer(path: Path, start: bytes) -> CorruptFileError | None:
    """Return the error for a file that begins with ``start``, if Git left it in another's place."""
    if start.startswith(b"version https://git-lfs"):
        return CorruptFileError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    return None


@contextlib.contextmanager
def writing_errors(path: PathLike) -> Iterator[None]:
    """Turn the system's errors into one that names the file being written."""
    try:
        yield
    except FileAccessError:
        raise
    except OSError as error:
        raise FileAccessError(
            f"Cannot write {path}: {error.strerror or error}. Nothing was changed."
        ) from error


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch file, which takes the place of ``path`` only if the block succeeds.

    It lies in a folder of its own, in which the block may put other temporary files. Whatever is at
    ``path`` is replaced, so a path that a user chose goes through ``destinations``.
    """
    # Following links replaces the file that the user means, and keeps the link.
    target = Path(os.path.realpath(as_path(path)))
    with writing_errors(path), _scratch_folder(target.parent) as folder:
        scratch = folder / _CONTENT
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        with scratch.open("rb+") as stream:
            os.fsync(stream.fileno())
        with contextlib.suppress(PermissionError):  # Not every file system has modes.
            scratch.chmod(target.stat().st_mode if target.is_file() else mode)
        os.replace(scratch, target)


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder, and remove those that killed writers left beside it."""
    for other in parent.glob(f".{'[0-9a-f]' * 16}.partial"):
        with contextlib.suppress(OSError):
            if _is_abandoned(other):
                shutil.rmtree(other) if other.is_dir() else other.unlink()
    folder = parent / f".{secrets.token_hex(8)}.partial"
    folder.mkdir()
    try:
        with (folder / _LOCK).open("wb") as lock:
            # It is marked only once it is held, so that no one finds it marked and free.
            with contextlib.suppress(OSError):
                _lock(lock)
                os.write(lock.fileno(), b"held")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(scratch: Path) -> bool:
    """Whether its writer died: its lock is free or, if it has none, it is old."""
    if (scratch / _LOCK).is_file() and (scratch / _LOCK).stat().st_size:
        with (scratch / _LOCK).open("rb+") as lock, contextlib.suppress(BlockingIOError):
            _lock(lock)
            return True
        return False
    return time.time() - scratch.stat().st_mtime > _LONGEST_WRITE


def _lock(stream: BinaryIO) -> None:
    if sys.platform == "win32":
        raise OSError("Windows has no flock.")
    import fcntl

    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
