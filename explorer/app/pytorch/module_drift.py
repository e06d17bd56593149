"""The drift that PyTorch itself shows, measured as a run's is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from explorer.analysis.figures.outputs import compare
from explorer.analysis.figures.padding import Padding
from explorer.analysis.reruns.batch_pass import Batch
from explorer.analysis.reruns.program import Program
from explorer.app.opening import answers
from explorer.app.pytorch.module_inputs import bound, preprocessing_of
from explorer.app.pytorch.module_sources import ModuleSource
from explorer.devices import CPU
from explorer.devices.statistics import Statistics
from explorer.errors import InputError, UnsupportedError
from explorer.graph import decoding
from explorer.graph.assignment import reference_plan
from explorer.graph.executor import Executor
from explorer.graph.graph import Graph
from explorer.io.data.binding import Given
from explorer.io.data.reader import read_data
from explorer.io.modules.adapter import Adapter
from explorer.io.modules.eager.weights import viewed
from explorer.io.modules.snapshot import Snapshot, evaluating
from explorer.io.modules.tensors import Sharing, tensors_of, to_tensor
from explorer.precision.formats import format_of


class Baseline:
    """PyTorch's outputs with these weights in float32, or in float64 if any of them is.

    Only a graph tells padding from data, and it gives a decoder its answers. If the inputs need
    either and the export's does not serve, the module is converted.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        weights: Mapping[str, np.ndarray],
        inputs: Any,
        exported: Graph | None,
    ) -> None:
        data = read_data(inputs, False, preprocessing_of(module))
        self.notes, self._module = list(data.notes), module
        before = Snapshot(module, values=False)
        try:
            _widen(module, weights)
            with evaluating(module, written_out=False):
                adapter, batches, decodes = bound(
                    module, data.batches, Snapshot(module, values=True)
                )
                graph, self._batches = None, list[Batch](batches)
                if decodes or _may_have_masks(batches):
                    if exported is not None:
                        exported = replace(
                            exported, weights={**exported.weights, **weights}, variants={}
                        )
                    graph = self._traced(exported, data.batches, decodes)
                self._call = adapter.call
                self._expected = [adapter.run(batch) for batch in self._batches]
        finally:
            before.restore()
        self._real = self._real_positions(graph)

    def drift(self) -> float:
        """Return that of the module as it now is."""
        adapter = Adapter(self._module, self._call, Snapshot(self._module, values=True))
        totals: dict[str, Statistics] = {}
        with evaluating(self._module, written_out=False):
            for batch, expected, real in zip(
                self._batches, self._expected, self._real, strict=True
            ):
                outputs = adapter.run(batch)
                for name, reference in expected.items():
                    # PyTorch's arrays may be in 16 bits, which a run holds in float32.
                    dtype = np.result_type(*map(_held, (outputs[name], reference)))
                    pair = (x.astype(dtype) for x in (outputs[name], reference))
                    found = compare(next(pair), next(pair), real.get(name), None)
                    totals[name] = totals.get(name, Statistics()) + found
        floats = [totals[name].drift for name, y in self._expected[0].items() if format_of(y.dtype)]
        return float(max(floats or [each.changed_share for each in totals.values()]))

    def _traced(self, exported: Graph | None, given: list[Given], decodes: bool) -> Graph | None:
        """Return a graph that takes the batches, and put its answers into them."""
        left_out = (decoding.IDS, decoding.MASK) if decodes else ()
        asked = [{n: x for n, x in batch.items() if n not in left_out} for batch in self._batches]
        try:
            if exported is not None:
                try:
                    self._batches, _ = answers.bound_with_answers(exported, asked, CPU)
                    return exported
                except InputError:  # It was traced for other inputs or sizes.
                    pass
            model, batches = ModuleSource(self._module).open(None, given, CPU)
        except UnsupportedError as error:
            if decodes:
                raise
            self.notes.append(f"Any padding counts in the drift. {error}")
            return None
        self._batches = list(batches)
        return model.graph

    def _real_positions(self, graph: Graph | None) -> list[dict[str, np.ndarray | None]]:
        if graph is None:
            return [{} for _ in self._batches]
        padding = Padding(Program(Executor(graph, CPU), reference_plan(graph)), self._batches)
        return [
            {
                name: padding.real_positions(batch, port, y)
                for port, (name, y) in zip(graph.outputs, expected.items(), strict=False)
            }
            for batch, expected in zip(self._batches, self._expected, strict=True)
        ]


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


def _may_have_masks(batches: Sequence[Batch]) -> bool:
    """A mask that hides nothing has no effect on the drift, but either value may be the one."""
    return any(
        all(b[name].ndim == 2 and ((b[name] == 0) | (b[name] == 1)).all() for b in batches)
        and len({value for b in batches for value in np.unique(b[name]).tolist()}) > 1
        for name in batches[0]
    )
