"""A loaded model, and reading one from an ONNX file or a castable checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from explorer.castable.file import read_castable
from explorer.errors import InputError, ModelError
from explorer.graph.graph import Graph
from explorer.importers.checkpoints import mxnet, pytorch
from explorer.importers.checkpoints.reader import (
    Checkpoint,
    as_exported,
    is_safetensors,
    not_recognised,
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
    if start.startswith(mxnet.MAGIC):
        raise ModelError(
            f"{path} holds weights but no graph. Pass the -symbol.json file or the Block first, "
            "and this file as its checkpoint."
        )
    if pytorch.is_archive(path) if start.startswith(b"PK") else pytorch.is_legacy(start):
        raise ModelError(
            f"{path} is a PyTorch file, of which only weights are read. Pass the torch.nn.Module "
            "first, and this file as its checkpoint."
        )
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
