"""Choosing the files of a Hugging Face repository or folder that make up its model."""

import contextlib
import posixpath
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path

from explorer.errors import ExplorerError, InputError, MissingFileError, listing
from explorer.importers.checkpoints.shards import STANDARD_NAMES
from explorer.importers.huggingface.processors.files import FILES
from explorer.importers.huggingface.sentence_files import MODULES, SETTINGS, modules_in
from explorer.storage.text_files import read_json_object

Fetch = Callable[[str], Path]  # From a file's name in the repository to its local path.
_CONFIGS = ("config.json", "generation_config.json", MODULES, *SETTINGS)
_RARE_VOCABULARIES = ("*vocab*.json", "*vocab*.txt", "dict*.txt", "*.tokenizer", "tekken.json")
_PATTERNS = (*_CONFIGS, *FILES, *_RARE_VOCABULARIES)


def has_pytorch_model(files: Collection[str]) -> bool:
    """Whether there are weights for transformers, at the top or in a first module's folder."""
    firsts = (posixpath.dirname(file) for file in files if file.startswith("0_"))
    folders = {"", *firsts} if MODULES in files else {""}
    return any(
        posixpath.join(folder, "config.json") in files and _weights_in(folder, files)
        for folder in folders
    )


def fetch_pytorch_model(files: Collection[str], fetch: Fetch) -> list[Path]:
    """Fetch the settings and one copy of the weights. Return their paths."""
    folders = {""}
    if MODULES in files:
        folders |= {folder for _, folder in modules_in(fetch(MODULES))}
    paths: list[Path] = []
    for folder in sorted(folders):
        paths += map(fetch, settings_in(folder, files))
        if weights := _weights_in(folder, files):
            paths.append(fetch(weights))
        if weights and weights.endswith(".index.json"):
            places = read_json_object(paths[-1]).get("weight_map")
            names = map(str, places.values()) if isinstance(places, dict) else ()
            shards = {posixpath.join(folder, name) for name in names}
            paths += map(fetch, sorted(shards.intersection(files)))
    return paths


def model_files(folder: Path | None) -> list[Path]:
    """Return the files of a folder that its model is read from."""
    if folder is None:
        return []
    files = local_files(folder)
    with contextlib.suppress(ExplorerError):  # The model has been loaded, whatever they now hold.
        return [file.resolve() for file in fetch_pytorch_model(files, folder.joinpath)]
    return [(folder / file).resolve() for file in files]


def local_files(folder: Path) -> list[str]:
    """Return a folder's files and those one level down, where models keep their parts."""
    found = (*folder.glob("*"), *folder.glob("*/*"))
    return sorted(file.relative_to(folder).as_posix() for file in found if file.is_file())


def onnx_file(files: Collection[str], place: str) -> str:
    """Return the one ONNX file, or the one ``model.onnx`` among its quantised variants."""
    found = [file for file in files if file.lower().endswith(".onnx")]
    if not found:
        raise MissingFileError(
            f"{place} has neither an ONNX file nor a config.json with {' or '.join(STANDARD_NAMES)}"
            f". It has {listing(files, 12) or 'no files'}."
        )
    plain = [file for file in found if posixpath.basename(file) == "model.onnx"] or found
    if len(plain) > 1:
        raise InputError(
            f"{place} has several ONNX files: {listing(found, 20)}. Name one as the model, as in "
            f"{posixpath.join(place, plain[0])!r}."
        )
    return plain[0]


def fetch_onnx_model(file: str, files: Collection[str], fetch: Fetch) -> Path:
    """Fetch an ONNX file, its external data, the settings near it, and any sentence modules."""
    from explorer.importers.onnx.tensors import locations_in, parse  # onnx is slow to import.

    path, folder = fetch(file), posixpath.dirname(file)
    data = {posixpath.normpath(posixpath.join(folder, each)) for each in locations_in(parse(path))}
    settings = (settings_in(each, files) for each in {folder, posixpath.dirname(folder)})
    for name in sorted(data.intersection(files).union(*settings)):
        fetch(name)
    for above in {folder, posixpath.dirname(folder)}:
        if (listed := posixpath.join(above, MODULES)) in files:
            for _, module in modules_in(fetch(listed))[1:]:
                place = posixpath.join(above, module)
                for name in filter(None, (*settings_in(place, files), _weights_in(place, files))):
                    fetch(name)
    return path


def _weights_in(folder: str, files: Collection[str]) -> str | None:
    names = (posixpath.join(folder, name) for name in STANDARD_NAMES)
    return next((name for name in names if name in files), None)


def settings_in(folder: str, files: Collection[str]) -> list[str]:
    return [
        file
        for file in files
        if posixpath.dirname(file) == folder
        and any(fnmatch(posixpath.basename(file), each) for each in _PATTERNS)
    ]
