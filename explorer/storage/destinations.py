"""Where an output goes, and what it may replace there."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from explorer.errors import ExplorerError, FileAccessError, MissingFileError
from explorer.storage.files import PathLike, as_path, read_bytes, replacing, writing_errors

_START_BYTES = 2**12


@dataclass(frozen=True)
class Kind:
    """A kind of output, such as a plan."""

    name: str  # To follow "is not": "a saved plan".
    recognises: Callable[[Path], bool]  # By content. A file that it cannot read is not one.
    is_model: bool = False  # Nothing else can take a source's place, even with `overwrite`.


def starting_with(pattern: bytes) -> Callable[[Path], bool]:
    """Return a test of whether a file's first bytes match a regular expression."""
    return lambda path: bool(re.match(pattern, read_bytes(path, _START_BYTES)))


@dataclass(frozen=True)
class Destination:
    """A path to write. Without ``overwrite`` it may hold only an earlier output of its kind."""

    path: PathLike
    kind: Kind
    overwrite: bool = False
    sources: Collection[PathLike] = ()  # The files of the model and its data.
    makes_folder: bool = False  # Whether its folder is part of the output, and need not exist.

    def check(self) -> None:
        """Raise if it may not be written. Call this before long work; writing checks again."""
        self.occupant()

    def occupant(self) -> str | None:
        """Say what writing would replace, if anything, and raise if that is not allowed."""
        path = as_path(self.path)
        if self.lacks_folder:
            if _status(path.parent):
                raise FileAccessError(f"Cannot write the folder {path.parent}: it is a file.")
            return None
        status = _status(path)
        if status is None or not status.st_size:
            return None
        if any(_is_file(source, status) for source in self.sources):
            found = f"{path} is one of the files that the model or its data was loaded from."
            if not self.kind.is_model:
                raise FileAccessError(f"{found} Choose another name.")
        elif self._is_own(path):
            return f"{path} is {self.kind.name}."
        else:
            found = f"{path} exists, and is not {self.kind.name}."
        if self.overwrite:
            return found
        raise FileAccessError(
            f"{found} Choose another name, or replace it with overwrite=True (--overwrite on the "
            "command line)."
        )

    @property
    def lacks_folder(self) -> bool:
        return self.makes_folder and not os.path.isdir(as_path(self.path).parent)

    def write(self, content: bytes) -> None:
        with writing(self) as (scratch,):
            scratch.write_bytes(content)

    def _is_own(self, path: Path) -> bool:
        try:
            return self.kind.recognises(path)
        except ExplorerError:
            return False


@contextlib.contextmanager
def writing(*destinations: Destination) -> Iterator[list[Path]]:
    """Yield a scratch file for each destination, and put them in place if the block succeeds."""
    for destination in destinations:
        destination.check()
    with contextlib.ExitStack() as stack:
        for each in destinations:
            if each.lacks_folder:
                stack.enter_context(_new_folder(as_path(each.path).parent))
        yield [stack.enter_context(replacing(each.path)) for each in destinations]
        # A file may have appeared meanwhile.
        for destination in destinations:
            destination.check()


@contextlib.contextmanager
def _new_folder(path: Path) -> Iterator[None]:
    with writing_errors(path):
        path.mkdir()
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            path.rmdir()
        raise


def _status(path: Path) -> os.stat_result | None:
    """Return None if nothing is at ``path``, and raise if no regular file can be written there."""
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise MissingFileError(f"Cannot write {path}: there is no folder {folder}.")
    with writing_errors(path):
        status = None
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
    if status and not stat.S_ISREG(status.st_mode):
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, a socket or a device"
        raise FileAccessError(f"Cannot write {path}: it is {what}. Name a regular file.")
    if not os.access(folder, os.W_OK):
        raise FileAccessError(f"Cannot write {path}: the folder {folder} is read-only.")
    return status


def _is_file(path: PathLike, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(as_path(path).stat(), status)
    except OSError:
        return False
