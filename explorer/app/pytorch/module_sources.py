"""Opening a PyTorch module or a Hugging Face model, together with its batches."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from explorer.analysis.reruns.batch_pass import Batch
from explorer.app.opening import answers
from explorer.app.opening.diagnosis import explaining_layout
from explorer.app.progress import progress
from explorer.app.pytorch.module_inputs import (
    bound,
    huggingface,
    is_pretrained,
    preprocessing_of,
    random_inputs,
)
from explorer.devices import Device
from explorer.files import PathLike
from explorer.graph import decoding
from explorer.graph.reweighting import with_weights
from explorer.io.checkpoints.reader import read_checkpoint
from explorer.io.data.binding import Given
from explorer.io.data.preprocessing import Preprocessing
from explorer.io.models import Model, with_export
from explorer.io.modules.mapped_weights import take_weights
from explorer.io.modules.reader import graph_of_module
from explorer.io.modules.snapshot import Snapshot, evaluating, uncompiled, unwrapped
from explorer.io.modules.state import load_state, matched


@dataclass(frozen=True)
class ModuleSource:
    module: Any
    is_ours: bool = False  # We loaded it, so we may change it, and know its code.

    @classmethod
    def of(cls, model: Any) -> "ModuleSource":
        """Take a module, or a Hugging Face id or folder."""
        if isinstance(model, torch.nn.Module):
            return cls(unwrapped(model))
        with progress(f"Loading {model}"):
            return cls(huggingface().load_pretrained(model), is_ours=True)

    def preprocessing(self) -> Preprocessing:
        return preprocessing_of(self.module)

    def open(
        self, checkpoint: PathLike | None, given: list[Given] | None, device: Device
    ) -> tuple[Model, Sequence[Batch]]:
        module, name = self.module, type(self.module).__name__
        saved = None if checkpoint is None else read_checkpoint(checkpoint)
        with progress(name) as announce, uncompiled(module), evaluating(module):
            state, notes = matched(module, saved) if saved else ({}, [])
            # Traced in 16 bits, its constants would be rounded, and the reference with them.
            own = take_weights(module, huggingface().folder_of(module)) if self.is_ours else {}
            with self._holding(state) as snapshot:
                given = given or [random_inputs(module, snapshot)]
                adapter, batches, decodes = bound(module, given, snapshot)
                identity = huggingface().identity_of(module) if self.is_ours else None
                with explaining_layout(batches[0], adapter.run):
                    graph = graph_of_module(adapter, batches, identity=identity, announce=announce)
        # The graph was checked with these values, in the module's dtypes.
        other = {n: x for n, x in state.items() if x.dtype != graph.weights.get(n, x).dtype}
        graph = with_weights(graph, {n: x for n, x in own.items() if n not in state} | other)
        if self.is_ours:
            del adapter, snapshot
            module.to("meta")
            gc.collect()  # The exporter's cycles hold the float32 weights.
        model = with_export(Model(graph, name), saved) if saved else Model(graph, name)
        graph = model.graph
        if decodes:
            graph = answers.with_tokens(graph, *huggingface().start_and_ends(module))
            stand_ins = (decoding.IDS, decoding.MASK)
            batches = [{n: x for n, x in b.items() if n not in stand_ins} for b in batches]
        ready, _ = answers.bound_with_answers(graph, batches, device)
        if decodes:
            text = huggingface().decoded(module.name_or_path, ready[0][decoding.IDS][0].tolist())
            notes.append(answers.NOTE + (f". The first is {text!r}" if text else "."))
        if self.is_ours:
            name = module.name_or_path.rstrip("/").rpartition("/")[2]
        sources = saved.sources if saved else ()
        if is_pretrained(module):
            sources += huggingface().files_of(module)
        return Model(graph, name, sources, model.exported_drift, (*notes, *model.notes)), ready

    @contextlib.contextmanager
    def _holding(self, state: Mapping[str, np.ndarray]) -> Iterator[Snapshot]:
        """Give the module a checkpoint's values for a while."""
        before = Snapshot(self.module, values=not self.is_ours)
        try:
            if state:
                load_state(self.module, state)
            yield Snapshot(self.module, values=not self.is_ours) if state else before
        finally:
            before.restore()
