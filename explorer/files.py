"""Reading and writing files, with errors that name the path and writes that lose nothing."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from explorer.errors import CorruptFileError, FileAccessError, InputError, MissingFileError

PathLike = str | os.PathLike[str]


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
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch file, which takes the place of ``path`` only if the block succeeds."""
    # Following links replaces the file that the user means, and keeps the link.
    target = Path(os.path.realpath(as_path(path)))
    if not os.path.isdir(target.parent):
        raise MissingFileError(f"Cannot write {path}: there is no folder {target.parent}.")
    scratch = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        scratch.touch(exist_ok=False)
        mode = scratch.stat().st_mode
        yield scratch
        with scratch.open("rb+") as stream:
            os.fsync(stream.fileno())
        if target.is_file():
            shutil.copymode(target, scratch)
        else:
            scratch.chmod(mode)
        os.replace(scratch, target)
    except FileAccessError:
        raise
    except OSError as error:
        raise FileAccessError(
            f"Cannot write {path}: {error.strerror or error}. Nothing was changed."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_atomically(path: PathLike, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)
