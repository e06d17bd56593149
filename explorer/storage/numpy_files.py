"""``.npy`` and ``.npz`` files. A header is believed only if the bytes that it claims are there."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from explorer.errors import CorruptFileError
from explorer.storage.archives import mapped_member, open_archive
from explorer.storage.files import lfs_pointer, read_bytes
from explorer.storage.mapping import detached, open_content


def is_array_file(path: Path) -> bool:
    is_named_so = path.suffix.lower() in (".npy", ".npz")
    magics = (np.lib.format.MAGIC_PREFIX, b"PK\x03\x04", b"PK\x05\x06")
    return is_named_so or read_bytes(path, 6).startswith(magics)


def array_bytes(path: Path) -> int:
    """Return about how much memory the arrays of either kind of file take."""
    if not read_bytes(path, 2).startswith(b"PK"):
        return path.stat().st_size
    with open_archive(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of either kind of file. That of a ``.npy`` file is ``arr_0``."""
    start = read_bytes(path, 64)
    if start.startswith(b"PK"):
        return {name: detached(array) for name, array in read_npz(path).items()}
    if refusal := lfs_pointer(path, start):
        raise refusal
    with path.open("rb") as stream:
        return {"arr_0": _read_npy(stream, path.stat().st_size, str(path))}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with open_archive(path) as archive, open_content(path) as content:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise CorruptFileError(f"{path} is a zip file, but not a .npz file of arrays.")
            name = member.filename.removesuffix(".npy")
            try:
                stream = archive.open(member)
            except Exception as error:  # zipfile passes on whatever a bad header leads to.
                raise CorruptFileError(f"{name!r} in {path} is corrupt: {error}.") from error
            with stream:
                mapped = partial(mapped_member, content, member)
                arrays[name] = _read_npy(stream, member.file_size, f"{name!r} in {path}", mapped)
    return arrays


def _read_npy(
    stream: IO[bytes],
    size: int,
    subject: str,
    mapped: Callable[[int, int], np.ndarray | None] = lambda _alignment, _skip: None,
) -> np.ndarray:
    npy = np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):  # About headers from Python 2.
            is_first = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, in_columns, dtype = read_header(stream)
            if dtype.hasobject:
                raise ValueError("it holds Python objects, which are never unpickled")
            claimed, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
            if claimed != present or not dtype.itemsize:
                raise ValueError(f"shape {shape} needs {claimed:,} bytes, and it has {present:,}")
            if not in_columns and (values := mapped(dtype.itemsize, stream.tell())) is not None:
                return values.view(dtype).reshape(shape)
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)
    except MemoryError:
        raise
    except Exception as error:  # Whatever zlib or the header parser raises.
        raise CorruptFileError(
            f"{subject} is truncated, or is not a .npy or .npz file of numbers: {error}."
        ) from error
