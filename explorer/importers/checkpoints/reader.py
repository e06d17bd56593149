"""Telling checkpoint files apart by their content, and reading any of them."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from explorer.castable.file import castable_from
from explorer.errors import CorruptFileError
from explorer.formats.floats import FloatFormat
from explorer.graph.graph import Graph, Storage
from explorer.importers.checkpoints import float8, mindspore, mxnet, pytorch, shards
from explorer.importers.checkpoints.gguf_files import seal
from explorer.plan.plan import Plan
from explorer.quantize.tensor import QuantizedTensor
from explorer.runtime.compile import compile
from explorer.storage.files import PathLike, as_path, existing_file, lfs_pointer, read_bytes
from explorer.storage.numpy_files import read_npz
from explorer.storage.safetensors import read_tensors

_EXPECTED = "a .params, .safetensors, .npz, GGUF, PyTorch or MindSpore checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    arrays: dict[str, np.ndarray]
    plan: Plan | None = None  # Only our own exports say more than their arrays' dtypes do.
    notes: tuple[str, ...] = ()
    shards: tuple[Path, ...] = ()
    exported: Graph | None = None  # Ours: it has the packed weights that `arrays` holds as floats.
    drift: float | None = None  # As measured when it was exported.
    blocks: dict[str, QuantizedTensor] | None = None  # Of a GGUF file alone: its packed weights.

    @property
    def sources(self) -> tuple[Path, ...]:
        """Every file that was read."""
        return tuple(file.resolve() for file in (self.path, *self.shards))

    @property
    def packed(self) -> dict[str, str]:
        """The format of each weight that the file holds only in formats that NumPy lacks."""
        if not (graph := self.exported) or not graph.prequantized:
            return {}
        copies = compile(graph, graph.plan).copies
        return {
            name: storage.name
            for name, storage in graph.prequantized
            if not any(map(_is_native, (storage, *copies[name])))
        }


def _is_native(storage: Storage) -> bool:
    return isinstance(storage, FloatFormat) and storage.is_native


def is_safetensors(start: bytes) -> bool:
    """Whether a file starts with the length of a header, and then a JSON object."""
    return start[8:9] == b"{" and start[5:8] == bytes(3)


def is_json_object(start: bytes) -> bool:
    return not is_safetensors(start) and bool(re.match(rb"(\xef\xbb\xbf)?\s*\{", start))


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Read a file, an index of shards, or a folder that holds one of them."""
    is_folder = os.path.isdir(as_path(path))
    file = existing_file(shards.checkpoint_in(as_path(path)) if is_folder else path)
    start = read_bytes(file, 64)
    if is_json_object(start) and not mindspore.is_checkpoint(start):
        arrays, files = shards.read_shards(file, lambda shard: _read_file(shard).arrays)
        saved = Checkpoint(file, arrays, shards=tuple(files))
    else:
        saved = _read_file(file)
    if saved.plan is not None:
        return saved
    arrays, notes = float8.widened(saved.arrays, file)
    return replace(saved, arrays=arrays, notes=(*saved.notes, *notes))


def _read_file(file: Path) -> Checkpoint:
    start = read_bytes(file, 64)
    if start.startswith(mxnet.MAGIC):
        return Checkpoint(file, mxnet.read_params(file))
    if start.startswith(seal.MAGIC):
        # The gguf package takes a moment to import.
        from explorer.importers.checkpoints.gguf_files.weights import read_gguf

        found = read_gguf(file)
        return Checkpoint(
            file, found.arrays, notes=found.notes, drift=found.drift, blocks=found.blocks
        )
    if is_safetensors(start):
        tensors, metadata = read_tensors(file)
        castable = castable_from(tensors, metadata, file)
        if castable is None:
            return Checkpoint(file, tensors)
        # A Block has one value for a shared parameter: the copy with the most digits.
        graph = castable.graph
        return Checkpoint(
            file, dict(graph.weights), graph.plan, exported=graph, drift=castable.drift
        )
    is_zip = start.startswith(b"PK")
    if pytorch.is_checkpoint(file, start):
        arrays, notes = pytorch.read_state_dict(file, legacy=not is_zip)
        return Checkpoint(file, arrays, notes=tuple(notes))
    if is_zip:
        return Checkpoint(file, read_npz(file))
    if mindspore.is_checkpoint(start):
        return Checkpoint(file, mindspore.read_checkpoint(file))
    raise not_recognised(file, start, _EXPECTED)


def not_recognised(path: Path, start: bytes, expected: str) -> CorruptFileError:
    state = "is empty, not" if not start else "is truncated, or is not"
    return lfs_pointer(path, start) or CorruptFileError(f"{path} {state} {expected}.")
