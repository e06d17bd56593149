"""Zip files, which are checked against their own size before anything is unpacked."""

import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from explorer.errors import CorruptFileError
from explorer.storage.mapping import Content

# Weights hardly compress, and images by a few times. Only a small file may be mostly zeros.
MAX_EXPANSION = 100
FREE_BYTES = 2**28
# A member's header ends with the lengths of two fields that follow it.
_HEADER = struct.Struct("<26xHH")


def allowed_bytes(path: Path) -> int:
    """Return how much memory the content of a file may take."""
    return max(FREE_BYTES, MAX_EXPANSION * path.stat().st_size)


def open_archive(path: Path) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(path)
    except Exception as error:  # zipfile passes on whatever a bad directory leads to.
        raise CorruptFileError(f"{path} is a truncated or corrupt zip file: {error}.") from error
    if problem := _problem(archive.infolist(), path):
        archive.close()
        raise CorruptFileError(f"{path} {problem}.")
    return archive


def mapped_member(
    content: Content, member: zipfile.ZipInfo, alignment: int, skip: int = 0
) -> np.ndarray | None:
    """Return a member's bytes after the first ``skip``, if they can stay in the file."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    lengths = _HEADER.unpack(content.span(member.header_offset, _HEADER.size, 1).tobytes())
    start = member.header_offset + _HEADER.size + sum(lengths)
    if not content.maps(start + skip, member.file_size - skip, alignment):
        return None
    whole = content.span(start, member.file_size, 1)
    if zlib.crc32(whole.data) != member.CRC:
        raise ValueError(f"the checksum of {member.filename} does not match")
    return whole[skip:]


def _problem(members: list[zipfile.ZipInfo], path: Path) -> str | None:
    size, unpacked = path.stat().st_size, sum(member.file_size for member in members)
    if sum(member.compress_size for member in members) > size:
        return f"is truncated or corrupt: its members claim more than its {size:,} bytes"
    if unpacked > allowed_bytes(path):
        return (
            f"would unpack from {size:,} to {unpacked:,} bytes, which is more than "
            f"{MAX_EXPANSION} times its size. If it is genuine, save it without compression"
        )
    if len({member.filename for member in members}) < len(members):
        return "has two members with one name"
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        return "is corrupt, or is compressed in a way that NumPy and PyTorch never use"
    return None
