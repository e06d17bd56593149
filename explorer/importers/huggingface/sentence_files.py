"""The files in which sentence-transformers lists and configures a model's modules."""

import json
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from explorer.errors import CorruptFileError, UnsupportedError
from explorer.graph.graph import Graph
from explorer.storage.files import read_bytes
from explorer.storage.text_files import read_json_object

EMBEDDING = "sentence_embedding"  # The output, and the container of the layers after the encoder.
TOKENS = "token_embeddings"
MODULES = "modules.json"
_MODEL, _ENCODER = SETTINGS = ("config_sentence_transformers.json", "sentence_*_config.json")
# Each mode, and the switch by which older files choose it. Their results join in this order.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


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
    return [(class_name(k), posixpath.normpath(path).removeprefix(".")) for k, path in modules]


def class_name(path: str) -> str:
    """Return the bare name of one of the library's classes, which move, or any other's path."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def folder_above(file: Path) -> Path | None:
    """Return the folder of the sentence model that a file lies in, or in a subfolder of."""
    return next((each for each in file.absolute().parents[:2] if (each / MODULES).is_file()), None)


def pooling_modes(config: Mapping[str, Any]) -> list[str]:
    switched = [mode for mode, key in _MODES.items() if config.get(f"pooling_mode_{key}")]
    given = config.get("pooling_mode") or switched or "mean"
    modes = given if isinstance(given, list | tuple) else [given]
    if unknown := [mode for mode in modes if str(mode) not in _MODES]:
        raise UnsupportedError(f"The pooling mode {unknown[0]!r} is not supported.")
    return list(modes)


def default_prompt(folder: Path) -> str:
    settings = model_settings(folder)
    return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""


def unfollowed(reason: str, *, in_onnx: bool = False) -> UnsupportedError:
    """Return the error for a model whose modules we cannot compute."""
    advice = (
        f"move the ONNX file away from {MODULES}"
        if in_onnx
        else "load that with transformers and pass the module"
    )
    return UnsupportedError(
        f"The embedding of this sentence-transformers model cannot be computed. {reason}. To "
        f"explore its encoder alone, {advice}."
    )


def has_embedding(graph: Graph) -> bool:
    return any(port.name == EMBEDDING for port in graph.outputs)


def is_in_head(path: str) -> bool:
    """Whether a layer or a weight is one of those that follow the encoder."""
    return path.partition(".")[0] == EMBEDDING


def model_settings(folder: Path) -> dict[str, Any]:
    return _settings(folder, _MODEL)


def encoder_settings(folder: Path) -> dict[str, Any]:
    return _settings(folder, _ENCODER)


def _settings(folder: Path, pattern: str) -> dict[str, Any]:
    return next(map(read_json_object, sorted(folder.glob(pattern))), {})
