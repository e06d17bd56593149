"""Opening a model that is a file: an ONNX file or a castable checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from explorer.castable.file import read_castable
from explorer.devices import Device
from explorer.errors import InputError, ModelError
from explorer.graph.graph import Graph
from explorer.importers import teacher_forcing
from explorer.importers.checkpoints import mxnet, pytorch
from explorer.importers.checkpoints.gguf_files import seal
from explorer.importers.checkpoints.reader import (
    is_safetensors,
    not_recognised,
)
from explorer.importers.data.binding import Given
from explorer.importers.data.random_inputs import candidates_for_graph, first_that_runs
from explorer.importers.huggingface import sentence_files
from explorer.importers.huggingface.hub import name_of
from explorer.importers.huggingface.repositories import model_files
from explorer.importers.models import Model
from explorer.importers.plain_run import run_reference
from explorer.runtime.batch_pass import Batch
from explorer.storage.files import PathLike, existing_file, read_bytes

_EXPECTED = "an ONNX file, an MXNet -symbol.json or an exported .safetensors"


def read_model(model: PathLike, checkpoint: PathLike | None, like: Graph | None = None) -> Model:
    """Read a file. A sentence encoder gains its embedding, unless it is ``like`` one without."""
    path = existing_file(model)
    start = read_bytes(path, 64)
    if start.startswith(mxnet.MAGIC):
        raise ModelError(
            f"{path} holds weights but no graph. Pass the -symbol.json file or the Block first, "
            "and this file as its checkpoint."
        )
    if start.startswith(seal.MAGIC):
        raise ModelError(
            f"{path} is a GGUF file, of which only weights are read. Pass the Hugging Face id or "
            "folder of its original model first, and this file as its checkpoint."
        )
    if pytorch.is_checkpoint(path, start):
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
    from explorer.importers.huggingface.onnx_embedding import embedding_layers
    from explorer.importers.onnx.reader import read_onnx

    embeds = like is None or sentence_files.has_embedding(like)
    folder = sentence_files.folder_above(path) if embeds else None
    file = read_onnx(path, lambda shapes: embedding_layers(folder, shapes) if folder else ())
    sources = path.resolve(), *file.data, *model_files(folder)
    name = path.stem if path.stem != "model" else name_of(path) or path.stem
    return Model(file.graph, name, sources, file.drift, file.notes, file.properties)


def with_batches(
    model: Model, given: list[Given] | None, device: Device
) -> tuple[Model, Sequence[Batch]]:
    """Bind batches to a model's inputs. Without any, one is drawn at random."""
    graph = model.graph
    given = given or [first_that_runs(candidates_for_graph(graph), partial(run_reference, graph))]
    batches, decoded = teacher_forcing.bound_with_answers(graph, given, device)
    return replace(model, notes=(*model.notes, *[f"{teacher_forcing.NOTE}."] * decoded)), batches
