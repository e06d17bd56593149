"""Conversions and their checks, kept on disk under keys that change whenever they could."""

import contextlib
import functools
import hashlib
import json
import os
from importlib import metadata
from pathlib import Path
from typing import Any

from explorer.errors import ExplorerError
from explorer.storage.files import read_bytes, replacing

_LAYOUT = 4  # Raise it whenever `convert` writes something else.
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("EXPLORER_CACHE") or Path(base) / "precision-explorer")


class Entry:
    """One file. A damaged one is a miss, and a failed write is ignored."""

    def __init__(self, key: object) -> None:
        self._path = cache_folder() / _digest(repr((_LAYOUT, _versions(), key)).encode()).hex()

    def read(self) -> bytes | None:
        with contextlib.suppress(ExplorerError):
            entry = read_bytes(self._path)
            if entry[:_DIGEST_BYTES] == _digest(entry[_DIGEST_BYTES:]):
                return entry[_DIGEST_BYTES:]
        return None

    def write(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as scratch:
                scratch.write_bytes(_digest(content) + content)


class Record:
    """What experiments on a module showed. With an ``identity`` for it, that is kept on disk."""

    def __init__(self, identity: object = None) -> None:
        self._identity = identity and _digest(repr(identity).encode())
        self._found: dict[str, Any] = {}

    def get(self, key: object) -> Any:
        """Return what was put under a key, or None."""
        if repr(key) not in self._found and self._identity:
            content = Entry((self._identity, key)).read()
            return content and json.loads(content)
        return self._found.get(repr(key))

    def put(self, key: object, value: object) -> None:
        self._found[repr(key)] = value
        if self._identity:
            Entry((self._identity, key)).write(json.dumps(value).encode())


@functools.cache
def _versions() -> list[str]:
    return [metadata.version(package) for package in ("torch", "onnxscript")]


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
