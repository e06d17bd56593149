"""The drift that PyTorch itself shows, measured as a run's is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from explorer.devices import CPU
from explorer.errors import InputError, UnsupportedError
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph
from explorer.importers import teacher_forcing
from explorer.importers.data.binding import Given
from explorer.importers.data.reader import read_data
from explorer.importers.huggingface.modules.source import source_of
from explorer.importers.torch.adapter import Adapter
from explorer.importers.torch.snapshot import Snapshot, evaluating
from explorer.importers.torch.source import Bound
from explorer.importers.torch.tensors import Sharing, tensors_of, to_tensor
from explorer.objectives.drift import Drift, judged_outputs
from explorer.objectives.output_kinds import Description, Kind
from explorer.objectives.parts import Layout, Parts, add_to, drift_of, worst
from explorer.runtime.batch_pass import Batch
from explorer.runtime.compile import compile, reference_plan
from explorer.runtime.executor import Executor
from explorer.runtime.padding import find_padding
from explorer.runtime.program import Program
from explorer.targets.torch.weights import viewed


class Baseline:
    """PyTorch's outputs with these weights in float32, or in float64 if any of them is.

    Only a graph shows the outputs' padding and parts, and gives a decoder its answers. Unless the
    export's graph serves, the module is converted.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        weights: Mapping[str, np.ndarray],
        inputs: Any,
        exported: Graph | None,
    ) -> None:
        self._source = source_of(module)
        data = read_data(inputs, False, self._source.preprocessing())
        self.notes, self._module = list(data.notes), module
        before = Snapshot(module, values=False)
        try:
            _widen(module, weights)
            with evaluating(module, written_out=False):
                bound = self._source.bind(data.batches, Snapshot(module, values=True))
                self._batches = list[Batch](bound.batches)
                if exported is not None:
                    weights = {**exported.weights, **weights}
                    exported = replace(exported, weights=weights, prequantized={})
                graph = self._traced(exported, data.batches, bound)
                self._call = bound.adapter.call
                self._expected = [bound.adapter.run(batch) for batch in self._batches]
        finally:
            before.restore()
        self._layouts = self._layouts_of(graph)

    def drift(self) -> float:
        """Return the drift of the module as it now is."""
        adapter = Adapter(self._module, self._call, Snapshot(self._module, values=True))
        totals: dict[str, Parts] = {}
        with evaluating(self._module, written_out=False):
            for batch, expected, layouts in zip(
                self._batches, self._expected, self._layouts, strict=True
            ):
                outputs = adapter.run(batch)
                for name, layout in layouts.items():
                    # PyTorch's arrays may be in 16 bits, which a run holds in float32.
                    pair = outputs[name], expected[name]
                    dtype = np.result_type(*map(_held, pair))
                    add_to(totals, {name: layout.compare(*(x.astype(dtype) for x in pair))})
        floats = [name for name in totals if format_of(self._expected[0][name].dtype)]
        return worst(drift_of(totals[name], bool(floats)) for name in floats or totals)

    def _traced(self, exported: Graph | None, given: list[Given], bound: Bound) -> Graph | None:
        """Return a graph that takes the batches, and put its answers into them."""
        try:
            if exported is not None:
                try:
                    self._batches, _ = teacher_forcing.bound_with_answers(
                        exported, bound.given(), CPU
                    )
                    return exported
                except InputError:  # It was traced for other inputs or sizes.
                    pass
            model, batches = self._source.open(None, given, CPU)
        except UnsupportedError as error:
            if bound.stand_ins:
                raise
            self.notes.append(f"Each output's drift is taken as a whole, with any padding. {error}")
            return None
        self._batches = list(batches)
        return model.graph

    def _layouts_of(self, graph: Graph | None) -> list[dict[str, Layout]]:
        """Return the layouts of each batch's judged outputs, by their names in PyTorch."""
        if graph is None:
            plain = Layout(Description(Kind.OTHER, 0, (), False))
            return [dict.fromkeys(expected, plain) for expected in self._expected]
        reference = Program(Executor(graph, CPU), compile(graph, reference_plan(graph)))
        padding = find_padding(reference, self._batches)
        drift = Drift(graph, judged_outputs(graph))
        found = []
        for number, (batch, expected) in enumerate(zip(self._batches, self._expected, strict=True)):
            names = dict(zip((port.name for port in graph.outputs), expected, strict=False))
            known = {ours: expected[theirs] for ours, theirs in names.items()}
            layouts = drift.layouts_of(reference, number, batch, padding, None, known)
            found.append({names[name]: layout for name, layout in layouts.items()})
        return found


def _widen(module: torch.nn.Module, weights: Mapping[str, np.ndarray]) -> None:
    wide = torch.float64 if any(x.dtype == np.float64 for x in weights.values()) else torch.float32
    tensors, sharing = tensors_of(module), Sharing(module)
    for name, tensor in sharing.owners.items():
        if tensor.is_floating_point() and tensor.dtype != wide:
            source = to_tensor(weights[name]) if name in weights else tensor.data
            tensor.data = source.to(tensor.device, wide)
    for name, view in sharing.views.items():
        tensors[name].data = viewed(tensors[view.owner].data, view)


def _held(x: np.ndarray) -> np.dtype[Any]:
    return fmt.arithmetic if (fmt := format_of(x.dtype)) else x.dtype
