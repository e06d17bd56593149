"""Opening a PyTorch module or a Hugging Face model, together with its batches."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from explorer.devices import Device
from explorer.errors import ModelError, listing
from explorer.graph.graph import Graph
from explorer.graph.reweighting import with_weights
from explorer.importers import teacher_forcing
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.data.binding import Given
from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.huggingface.hub import name_of
from explorer.importers.input_checks import explaining_layout
from explorer.importers.models import Model, with_export
from explorer.importers.sentence_modules import EMBEDDING
from explorer.importers.torch.inputs import (
    bound,
    huggingface,
    is_pretrained,
    preprocessing_of,
    random_inputs,
)
from explorer.importers.torch.mapped_weights import take_weights
from explorer.importers.torch.reader import graph_of_module
from explorer.importers.torch.sentences import as_encoder, attach, optional_in, read_head
from explorer.importers.torch.snapshot import Snapshot, evaluating, uncompiled, unwrapped
from explorer.importers.torch.state import load_state, matched
from explorer.importers.torch.tensors import to_array
from explorer.progress import progress
from explorer.runtime import generation
from explorer.runtime.batch_pass import Batch
from explorer.storage.files import PathLike

if TYPE_CHECKING:
    from explorer.importers.torch.pretrained import Pretrained


@dataclass(frozen=True)
class ModuleSource:
    module: Any
    # If we loaded it ourselves, we may change it, and we know its code.
    loaded: "Pretrained | None" = None
    folder: Path | None = None

    @classmethod
    def of(cls, model: torch.nn.Module | Path) -> "ModuleSource":
        """Take a module, or a Hugging Face folder."""
        if isinstance(model, torch.nn.Module):
            return cls(unwrapped(model))
        from explorer.importers.torch.pretrained import load_pretrained  # It imports transformers.

        with progress(f"Loading {_name_of(model)}"):
            encoder, head = read_head(model)
            loaded = load_pretrained(encoder, _name_of(model), encodes=head is not None)
        if head is not None:
            attach(loaded.module, head)
            loaded.saved |= {f"{EMBEDDING}.{n}": to_array(x) for n, x in head.state_dict().items()}
        return cls(loaded.module, loaded, model)

    def preprocessing(self) -> Preprocessing:
        with as_encoder(self.module, for_export=True) as module:
            return preprocessing_of(module)

    def open(
        self, checkpoint: PathLike | None, given: list[Given] | None, device: Device
    ) -> tuple[Model, Sequence[Batch]]:
        name = _name_of(self.folder) if self.folder else type(self.module).__name__
        with uncompiled(self.module), as_encoder(self.module, for_export=True) as module:
            return replace(self, module=module)._open(name, checkpoint, given, device)

    def _open(
        self, name: str, checkpoint: PathLike | None, given: list[Given] | None, device: Device
    ) -> tuple[Model, Sequence[Batch]]:
        module, loaded = self.module, self.loaded
        saved = None if checkpoint is None else read_checkpoint(checkpoint)
        with progress(name) as announce, evaluating(module):
            state, notes = (
                matched(module, saved, optional=optional_in(module)) if saved else ({}, [])
            )
            # Traced in 16 bits, its constants would be rounded, and the reference with them.
            own = take_weights(module, loaded.saved) if loaded else {}
            with self._holding(state) as snapshot:
                given = given or [random_inputs(module, snapshot)]
                adapter, batches, decodes = bound(module, given, snapshot)
                identity = huggingface().identity_of(module) if loaded else None
                with explaining_layout(batches[0], adapter.run):
                    graph = graph_of_module(adapter, batches, identity=identity, announce=announce)
        # The graph was checked with these values, in the module's dtypes.
        other = {n: x for n, x in state.items() if x.dtype != graph.weights.get(n, x).dtype}
        graph = with_weights(graph, {n: x for n, x in own.items() if n not in state} | other)
        if loaded:
            _refuse_if_read(graph, set(loaded.blank) - state.keys(), name)
            notes += loaded.notes
            del adapter, snapshot
            loaded.saved.clear()
            module.to("meta")
            gc.collect()  # The exporter's cycles hold the float32 weights.
        model = with_export(Model(graph, name), saved) if saved else Model(graph, name)
        graph = model.graph
        if decodes:
            graph = teacher_forcing.with_tokens(graph, *huggingface().start_and_ends(module))
            stand_ins = (generation.IDS, generation.MASK)
            batches = [{n: x for n, x in b.items() if n not in stand_ins} for b in batches]
        ready, _ = teacher_forcing.bound_with_answers(graph, batches, device)
        if decodes:
            text = preprocessing_of(module).text_of(ready[0][generation.IDS][0].tolist())
            notes.append(teacher_forcing.NOTE + (f". The first is {text!r}" if text else "."))
        sources = saved.sources if saved else ()
        if is_pretrained(module):
            sources += huggingface().files_in(self.folder or huggingface().folder_of(module))
        return Model(graph, name, sources, model.exported_drift, (*notes, *model.notes)), ready

    @contextlib.contextmanager
    def _holding(self, state: Mapping[str, np.ndarray]) -> Iterator[Snapshot]:
        """Give the module a checkpoint's values for a while."""
        before = Snapshot(self.module, values=not self.loaded)
        try:
            if state:
                load_state(self.module, state)
            yield Snapshot(self.module, values=not self.loaded) if state else before
        finally:
            before.restore()


def _name_of(folder: Path) -> str:
    return name_of(folder) or folder.resolve().name


def _refuse_if_read(graph: Graph, absent: set[str], name: str) -> None:
    if read := absent.intersection(x for node in graph.nodes for x in node.inputs):
        raise ModelError(
            f"The checkpoint of {name} lacks {listing(sorted(read))}, which would be left random."
        )
