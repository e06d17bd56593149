"""Opening a PyTorch module, together with its batches."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from explorer.devices import Device
from explorer.errors import listing
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph
from explorer.graph.reweighting import with_weights
from explorer.importers import teacher_forcing
from explorer.importers.checkpoints.reader import read_checkpoint
from explorer.importers.data.binding import Given
from explorer.importers.data.preprocessing import Preprocessing
from explorer.importers.input_checks import explaining_layout
from explorer.importers.models import Model, with_export
from explorer.importers.torch import experts, inputs
from explorer.importers.torch.adapter import Adapter, Batches
from explorer.importers.torch.input_types import with_input_types
from explorer.importers.torch.reader import graph_of_module
from explorer.importers.torch.snapshot import Snapshot, evaluating, uncompiled
from explorer.importers.torch.state import load_state, matched
from explorer.progress import progress
from explorer.runtime.batch_pass import Batch
from explorer.storage.files import PathLike


class Bound(NamedTuple):
    """A module with the batches that it takes."""

    adapter: Adapter
    batches: Batches
    stand_ins: Sequence[str] = ()  # Inputs that were made up, until a decoder's answers are known.

    def given(self) -> Batches:
        """Return the batches without the stand-ins."""
        return [{n: x for n, x in b.items() if n not in self.stand_ins} for b in self.batches]


class ModuleSource:
    """A user's module, which is left as it was. Hugging Face's models are subclasses."""

    is_private = False  # Whether we loaded the module ourselves, and so may change it.
    optional: str | None = None  # A child that a checkpoint may lack.

    def __init__(self, module: Any, name: str = "") -> None:
        self.module, self.name = module, name or type(module).__name__

    def preprocessing(self) -> Preprocessing:
        return Preprocessing()

    def open(
        self, checkpoint: PathLike | None, given: list[Given] | None, device: Device
    ) -> tuple[Model, Sequence[Batch]]:
        """Return the model, with the checkpoint's weights if there is one, and its batches."""
        model, batches = self._read(checkpoint, given)
        return model, teacher_forcing.bound_with_answers(model.graph, batches, device)[0]

    def bind(self, given: Sequence[Given], snapshot: Snapshot) -> Bound:
        """Work out how batches are passed to the module, and in which dtypes."""
        call, batches = inputs.named(self.module, given, strict=False)
        adapter = Adapter(self.module, call, snapshot)
        return Bound(*with_input_types(adapter, batches, as_given=True))

    def _random_inputs(self, snapshot: Snapshot) -> Given:
        return inputs.random_inputs(self.module, snapshot)

    def _take_weights(self) -> dict[str, np.ndarray]:
        """Return arrays for the graph to hold in place of the module's tensors."""
        return {}

    def _identity(self) -> object:
        """Return what stands for the module's code in the cache, if that is known."""
        return None

    def _read(
        self, checkpoint: PathLike | None, given: list[Given] | None
    ) -> tuple[Model, Batches]:
        module = self.module
        saved = None if checkpoint is None else read_checkpoint(checkpoint)
        with (
            uncompiled(module),
            progress(self.name) as announce,
            evaluating(module),
            experts.dense_experts(module) as has_experts,
        ):
            state, notes = matched(module, saved, self.optional) if saved else ({}, [])
            own = {name: x for name, x in self._take_weights().items() if name not in state}
            with self._holding(state) as snapshot:
                bound = self.bind(given or [self._random_inputs(snapshot)], snapshot)
                adapter, batches, _ = bound
                with explaining_layout(batches[0], adapter.run):
                    graph = graph_of_module(adapter, batches, self._identity(), announce)
        # The graph was checked with these values, in the module's dtypes.
        other = {n: x for n, x in state.items() if x.dtype != graph.weights.get(n, x).dtype}
        sources = saved.sources if saved else ()
        graph = with_weights(graph, own | other)
        if not (saved and saved.exported) and (wider := _held_wider(graph)):
            notes.append(
                "Some weights are held and counted wider than they were saved, since their "
                f"operator also reads a wider one: {listing(wider)}."
            )
        notes += [experts.NOTE] * has_experts
        model = Model(graph, self.name, sources, notes=tuple(notes))
        return with_export(model, saved, self.optional) if saved else model, bound.given()

    @contextlib.contextmanager
    def _holding(self, state: Mapping[str, np.ndarray]) -> Iterator[Snapshot]:
        """Give the module a checkpoint's values for a while."""
        before = Snapshot(self.module, values=not self.is_private)
        try:
            if state:
                load_state(self.module, state)
            yield Snapshot(self.module, values=not self.is_private) if state else before
        finally:
            before.restore()


def _held_wider(graph: Graph) -> list[str]:
    """Name the matrices that share an operator with a wider parameter, such as a Conv's bias."""
    names: dict[str, None] = {}
    for node in graph.nodes:
        read = {n: x for n in node.inputs if (x := graph.weights.get(n)) is not None}
        sizes = {name: x.itemsize for name, x in read.items() if format_of(x.dtype)}
        names |= {n: None for n in sizes if read[n].ndim > 1 and sizes[n] < max(sizes.values())}
    return list(names)
