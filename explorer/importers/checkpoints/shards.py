"""Checkpoints that are a folder, or several files with an index."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from explorer.errors import CorruptFileError, FileAccessError, InputError, MissingFileError, listing
from explorer.storage.text_files import read_json_object

# In the order in which Hugging Face looks for them.
STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ENDINGS = (
    (".index.json",),
    (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".params", ".npz"),
)


def checkpoint_in(folder: Path) -> Path:
    """Return the one checkpoint or index in a folder."""
    try:
        names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    except OSError as error:
        raise FileAccessError(f"Cannot read {folder}: {error.strerror}.") from error
    if standard := [name for name in STANDARD_NAMES if name in names]:
        return folder / standard[0]
    for endings in _ENDINGS:
        found = [name for name in names if name.lower().endswith(endings)]
        if len(found) > 1:
            raise InputError(f"Say which checkpoint in {folder} to use: {listing(found)}.")
        if found:
            return folder / found[0]
    raise MissingFileError(f"{folder} is a folder that holds no checkpoint.")


def read_shards(
    index: Path, read: Callable[[Path], dict[str, np.ndarray]]
) -> tuple[dict[str, np.ndarray], list[Path]]:
    """Return the arrays that an index lists, and the files that held them."""
    places = read_json_object(index).get("weight_map")
    if not (isinstance(places, dict) and places and all(type(p) is str for p in places.values())):
        raise CorruptFileError(f"{index} is JSON, but not an index of shards with a weight_map.")
    names = sorted(set(places.values()))
    # Links are followed, since that is how Hugging Face's cache keeps every file.
    if outside := [name for name in names if name in ("", ".", "..") or set(name) & set("/\\:\0")]:
        raise CorruptFileError(f"{index} names {outside[0]!r}, which is not a file beside it.")
    present = {file.name for file in index.parent.iterdir() if file.is_file()}
    if absent := [name for name in names if name not in present]:
        raise MissingFileError(f"{index} lists shards that are not beside it: {listing(absent)}.")
    arrays = {}
    for name in names:
        shard = read(index.parent / name)
        if stray := [key for key in shard if places.get(key) != name]:
            raise CorruptFileError(
                f"{name} holds {listing(stray)}, which {index} does not put there."
            )
        arrays.update(shard)
    if lost := [key for key in places if key not in arrays]:
        raise CorruptFileError(f"{index} lists tensors that its shards lack: {listing(lost)}.")
    return arrays, [index.parent / name for name in names]
