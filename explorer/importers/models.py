"""Opening a model file, whichever format it is in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from explorer.castable.file import read_castable
from explorer.errors import InputError, MissingFileError, ModelError, listing
from explorer.gluon.mxnet.reader import graph_from_symbol, without_prefixes
from explorer.gluon.mxnet.symbol import read_symbol
from explorer.graph.graph import Graph
from explorer.importers.checkpoints import mxnet as params
from explorer.importers.checkpoints import pytorch
from explorer.importers.checkpoints.matching import without_wrappers
from explorer.importers.checkpoints.reader import (
    Checkpoint,
    as_exported,
    is_json_object,
    is_safetensors,
    not_recognised,
    read_checkpoint,
)
from explorer.importers.data.preprocessing import Vocabulary
from explorer.importers.huggingface.hub import name_of
from explorer.storage.files import PathLike, existing_file, read_bytes

_EXPECTED = "an ONNX file, an MXNet -symbol.json or an exported .safetensors"


@dataclass(frozen=True)
class Model:
    graph: Graph
    name: str
    sources: tuple[Path, ...] = ()  # The files that it came from.
    exported_drift: float | None = None
    notes: tuple[str, ...] = ()  # What was assumed or changed in opening it.
    vocabulary: Vocabulary = field(default_factory=Vocabulary, kw_only=True)
    # An ONNX file's own metadata, such as class names, which its export keeps.
    properties: Mapping[str, str] = field(default_factory=dict)


def read_model(model: PathLike, checkpoint: PathLike | None) -> Model:
    path = existing_file(model)
    start = read_bytes(path, 64)
    if start.startswith(params.MAGIC):
        raise ModelError(
            f"{path} holds weights but no graph. Pass the -symbol.json file or the Block first, "
            "and this file as its checkpoint."
        )
    if pytorch.is_archive(path) if start.startswith(b"PK") else pytorch.is_legacy(start):
        raise ModelError(
            f"{path} is a PyTorch file, of which only weights are read. Pass the torch.nn.Module "
            "first, and this file as its checkpoint."
        )
    if is_json_object(start):
        symbol = read_symbol(path)
        saved = read_checkpoint(checkpoint_beside(path) if checkpoint is None else checkpoint)
        arrays, notes = without_wrappers(without_prefixes(saved.arrays), symbol.variables)
        opened = Model(
            graph_from_symbol(symbol, arrays, saved.path),
            path.stem.removesuffix("-symbol"),
            (path.resolve(), *saved.sources),
            notes=(*saved.notes, *notes),
        )
        return with_export(opened, saved)
    if checkpoint is not None:
        raise InputError(
            f"{path} carries its own weights, so it takes no checkpoint. If {checkpoint} holds "
            "input data, pass it as inputs."
        )
    if is_safetensors(start):
        castable = read_castable(path)
        return Model(castable.graph, path.stem, (path.resolve(),), castable.drift)
    if not start.startswith(b"\x08"):  # The field of the IR version, with which ONNX files begin.
        raise not_recognised(path, start, _EXPECTED)
    # onnx takes a moment to import.
    from explorer.importers.onnx.reader import read_onnx

    file = read_onnx(path)
    sources = path.resolve(), *file.data
    name = path.stem if path.stem != "model" else name_of(path) or path.stem
    return Model(file.graph, name, sources, file.drift, file.notes, file.properties)


def with_export(model: Model, saved: Checkpoint) -> Model:
    """If a model's checkpoint is its export, restore what that records, or say why not."""
    if saved.plan is None:
        return model
    graph, notes = as_exported(model.graph, saved), model.notes
    if graph is model.graph and graph.plan != saved.plan:
        notes += (
            f"{saved.path} was exported from another graph than this model's, so its plan was not "
            "restored. Load it as the model to have that.",
        )
    return replace(model, graph=graph, exported_drift=saved.drift, notes=notes)


def checkpoint_beside(symbol: Path) -> Path:
    """Return the one ``prefix-0000.params`` that belongs to ``prefix-symbol.json``."""
    prefix = symbol.name.removesuffix(".json").removesuffix("-symbol")
    pattern = re.compile(re.escape(prefix) + r"-\d+\.params")
    found = sorted(file for file in symbol.parent.iterdir() if pattern.fullmatch(file.name))
    if not found:
        raise MissingFileError(
            f"{symbol} has no weights, and there is no {prefix}-0000.params beside it. Pass its "
            "checkpoint too."
        )
    if len(found) > 1:
        raise InputError(f"Say which checkpoint to use: {listing(file.name for file in found)}.")
    return found[0]
