"""The files in which sentence-transformers lists and configures a model's modules."""

import json
import posixpath
from pathlib import Path
from typing import Any

from explorer.errors import CorruptFileError
from explorer.storage.files import read_bytes
from explorer.storage.text_files import read_json_object

EMBEDDING = "sentence_embedding"  # The output, and the container of the layers after the encoder.
MODULES = "modules.json"
_MODEL, _ENCODER = SETTINGS = ("config_sentence_transformers.json", "sentence_*_config.json")


def modules_in(file: Path) -> list[tuple[str, str]]:
    """Return the class and the folder of each module that a ``modules.json`` lists."""
    try:
        modules = [(each["type"], each["path"]) for each in json.loads(read_bytes(file))]
        if not modules or not all(isinstance(text, str) for each in modules for text in each):
            raise ValueError("it names no classes and folders")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CorruptFileError(f"{file} is not a list of modules: {error}.") from error
    if outside := [path for _, path in modules if path.startswith("/") or ".." in Path(path).parts]:
        raise CorruptFileError(f"{file} names {outside[0]!r}, which is outside its folder.")
    return [(kind, posixpath.normpath(path).removeprefix(".")) for kind, path in modules]


def is_in_head(path: str) -> bool:
    """Whether a layer or a weight is one of those that follow the encoder."""
    return path.partition(".")[0] == EMBEDDING


def model_settings(folder: Path) -> dict[str, Any]:
    return _settings(folder, _MODEL)


def encoder_settings(folder: Path) -> dict[str, Any]:
    return _settings(folder, _ENCODER)


def _settings(folder: Path, pattern: str) -> dict[str, Any]:
    return next(map(read_json_object, sorted(folder.glob(pattern))), {})
