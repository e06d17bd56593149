"""The files of an export's folder, which are known as ours by the digests that its weights list."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from explorer.errors import FileAccessError, listing
from explorer.quantize.fit import fingerprint_of
from explorer.storage.destinations import Destination, Kind, writing
from explorer.storage.files import as_path, read_bytes, writing_errors
from explorer.storage.safetensors import OWN_PREFIX, each_tensor, metadata_of, write_tensors

WEIGHTS, CONFIG, GENERATION = "model.safetensors", "config.json", "generation_config.json"
TOKENIZER = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "merges.txt", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
_DIGESTS = f"{OWN_PREFIX}files"
_OTHER_WEIGHTS = "*.safetensors", "*.index.json", "*.bin"
_LARGEST = 2**28  # Bytes of a file beside the weights.


def _is_own(path: Path) -> bool:
    listed = (metadata_of(path.with_name(WEIGHTS)) or {}).get(_DIGESTS)
    if listed is None:
        return False
    if path.name == WEIGHTS:  # A program that edits the weights may well keep their metadata.
        return _weights_entry(each_tensor(path, may_map=False)) in listed
    return _entry(path.name, read_bytes(path, _LARGEST)) in listed


_EXPORT = Kind("part of an earlier compressed-tensors export", _is_own, is_model=True)


def destinations(folder: Path) -> list[Destination]:
    """Return every file that an export writes or removes, since a stale one would be loaded too."""
    others = {file.name for each in _OTHER_WEIGHTS for file in folder.glob(each)} - {WEIGHTS}
    if others:
        raise FileAccessError(
            f"{folder} holds other weights ({listing(sorted(others), 3)}), which a runtime could "
            "load in the export's place. Choose another folder."
        )
    names = WEIGHTS, CONFIG, GENERATION, *TOKENIZER
    return [Destination(folder / name, _EXPORT, makes_folder=True) for name in names]


def write(
    places: Sequence[Destination], tensors: Mapping[str, np.ndarray], files: Mapping[str, bytes]
) -> list[Destination]:
    """Put all files in place or none, and return those that were written."""
    for each in places:
        each.check()
    names = {as_path(each.path).name: each for each in places}
    used = [names.pop(name) for name in (WEIGHTS, *files)]
    digests = json.dumps(
        [_weights_entry(sorted(tensors.items())), *(_entry(*each) for each in files.items())]
    )
    with writing(*used) as (weights, *scratches):
        write_tensors(weights, tensors, {"format": "pt", _DIGESTS: digests})
        for scratch, content in zip(scratches, files.values(), strict=True):
            scratch.write_bytes(content)
    for stale in names.values():
        with writing_errors(stale.path):
            as_path(stale.path).unlink(missing_ok=True)
    return used


def _entry(name: str, content: bytes) -> str:
    return f"{name} {hashlib.sha256(content).hexdigest()}"


def _weights_entry(tensors: Iterable[tuple[str, np.ndarray]]) -> str:
    return _entry(WEIGHTS, "".join(fingerprint_of({name: x}) for name, x in tensors).encode())
