"""The digest by which a GGUF file is known as our export, unchanged.

A mark would not do: llama.cpp's tools copy all metadata into the files that they make.
"""

import hashlib
import re
from pathlib import Path
from typing import BinaryIO

from explorer.storage.mapping import open_content
from explorer.storage.safetensors import OWN_PREFIX

MAGIC = b"GGUF"
DIGEST_KEY, DRIFT_KEY = f"{OWN_PREFIX}sha256", f"{OWN_PREFIX}drift"
BLANK = "0" * 64  # The digest's value while it is computed. It must be among the first metadata.

# Between a key and its string are the value's type and length.
_FIELD = re.compile(re.escape(DIGEST_KEY.encode()) + rb".{12}([0-9a-f]{64})", re.DOTALL)
_START_BYTES, _PIECE_BYTES = 2**10, 2**22


def seal(path: Path) -> None:
    with path.open("rb+") as stream:
        field = _FIELD.search(stream.read(_START_BYTES))
        assert field is not None
        digest = _digest(stream, field)
        stream.seek(field.start(1))
        stream.write(digest)


def is_sealed(path: Path) -> bool:
    with open_content(path, may_map=False) as content:
        start = content.stream.read(_START_BYTES)
        field = _FIELD.search(start) if start.startswith(MAGIC) else None
        return field is not None and field[1] == _digest(content.stream, field)


def _digest(stream: BinaryIO, field: re.Match[bytes]) -> bytes:
    digest = hashlib.sha256(field.string[: field.start(1)] + BLANK.encode())
    stream.seek(field.end(1))
    while piece := stream.read(_PIECE_BYTES):
        digest.update(piece)
    return digest.hexdigest().encode()
