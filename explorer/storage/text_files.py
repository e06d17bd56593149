"""Text and JSON files."""

import json
import re
from pathlib import Path
from typing import Any

from explorer.errors import CorruptFileError, InputError
from explorer.storage.files import lfs_pointer, read_bytes

MAX_TEXT_BYTES = 2**28
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")


def check_text_file(path: Path, expected: str) -> None:
    """Refuse a file that is too large or is only a pointer, before it is read."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not {expected}, but a folder, a pipe or a device.")
    if refusal := lfs_pointer(path, read_bytes(path, 64)):
        raise refusal
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is not {expected} of at most {MAX_TEXT_BYTES >> 20} MiB.")


def read_text(path: Path, expected: str = "a text file") -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, with ``\\n`` at the ends of lines."""
    check_text_file(path, expected)
    content = read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content)).removesuffix("\x1a")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CorruptFileError(
            f"{path} is truncated, or is not {expected} in the encoding UTF-8: see line {line}. "
            'Save text as UTF-8, which Excel calls "CSV UTF-8".'
        ) from error
    if _BINARY.search(text):
        raise CorruptFileError(
            f"{path} is truncated, or is not {expected}: it holds control characters."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path, "a JSON file")
    try:
        document = json.loads(text)
    except RecursionError as error:
        raise CorruptFileError(f"{path} is nested too deeply.") from error
    except ValueError as error:
        raise CorruptFileError(f"{path} is truncated, or is not JSON: {error}.") from error
    if not isinstance(document, dict):
        raise CorruptFileError(f"{path} must hold a JSON object.")
    return document
