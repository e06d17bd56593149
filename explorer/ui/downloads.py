"""Reading an exported file in pieces, for a browser that may not share the kernel's disk."""

import hashlib
from pathlib import Path

from explorer.errors import FileAccessError

_PIECE = 2**22  # Bytes in one message.


class Download:
    """A file as it is now. Any piece that differs later is refused."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        with self.path.open("rb") as stream:
            pieces = iter(lambda: stream.read(_PIECE), b"")
            self._digests = [*map(_digest, pieces), _digest(b"")]

    def piece(self, number: int) -> bytes:
        try:
            with self.path.open("rb") as stream:
                stream.seek(number * _PIECE)
                content = stream.read(_PIECE)
        except OSError as error:
            message = f"{self.path.name} cannot be read: {error.strerror}. Export it again."
            raise FileAccessError(message) from error
        if _digest(content) != self._digests[number]:
            raise FileAccessError(f"{self.path.name} has been rewritten since. Export it again.")
        return content


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
