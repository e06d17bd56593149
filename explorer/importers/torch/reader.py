"""From a PyTorch module to a Graph that has been checked against it."""

import contextlib
import gc
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata

import numpy as np

from explorer.graph.graph import Graph
from explorer.graph.reweighting import with_weights
from explorer.importers.onnx.torch_export import graph_with_weights
from explorer.importers.torch.adapter import Adapter, Arrays
from explorer.importers.torch.cache import Entry, Record
from explorer.importers.torch.call_log import fingerprint
from explorer.importers.torch.checking import Check, checked, resized, shapes_of, tolerance_for
from explorer.importers.torch.conversion import Conversion, ConversionError, convert
from explorer.importers.torch.repeats import find_repeats
from explorer.importers.torch.tensors import Sharing, to_array
from explorer.importers.torch.widening import deferred_values
from explorer.quantize.fit import fingerprint_of
from explorer.storage.mapping import release_heap

_LARGE_GRAPH = 2**17  # Bytes of ONNX. A smaller one's trace is not worth a collection.


def graph_of_module(
    adapter: Adapter, batches: Sequence[Arrays], identity: object, announce: Callable[[str], None]
) -> Graph:
    """Convert a module, or take its conversion from the cache, and check the graph against it.

    ``identity`` stands for the module's code in the cache. If it is None, that is worked out.
    """
    largest = max(batches, key=lambda batch: sum(x.size for x in batch.values()))
    # What the module itself refuses is reported before the long conversion.
    for batch in _telling(batches):
        adapter.output_names(batch)
    reader = _Reader(adapter, batches, identity, announce)
    # A small example with free axes suits most modules, and its conversion suits any later data.
    general, exact = _general(adapter, batches, largest), _exact(adapter, batches, largest)
    if (shapes_of(general[0]), general[1]) != (shapes_of(exact[0]), exact[1]):
        with contextlib.suppress(ConversionError):
            return reader.read(*general)
    return reader.read(*exact)


_FreeAxes = Mapping[str, Sequence[int]]


@dataclass
class _Reader:
    adapter: Adapter
    batches: Sequence[Arrays]
    identity: object
    announce: Callable[[str], None]

    def read(self, example: Arrays, free: _FreeAxes) -> Graph:
        outputs = self.adapter.output_names(example)
        key = self._key(example, free), outputs
        shared, own = Entry(key), Entry((key, shapes_of(example)))
        if content := own.read():
            return self._graph(Conversion.from_bytes(content), example)
        if content := shared.read():
            # It was traced at other sizes, which may have taken another branch.
            with contextlib.suppress(ConversionError):
                return self._graph(Conversion.from_bytes(content), example)
        self.announce("converting to a graph, once")
        entries = [own] if content else [own, shared]
        # If this fails in any way, a trace of the whole module decides.
        with contextlib.suppress(Exception):
            if repeats := find_repeats(self.adapter, example):
                conversion = convert(self.adapter, example, free, outputs, repeats)
                graph = self._graph(conversion, example)
                _keep(conversion, entries)
                return graph
        conversion = convert(self.adapter, example, free, outputs, {})
        _keep(conversion, entries)
        return self._graph(conversion, example)

    def _key(self, example: Arrays, free: _FreeAxes) -> object:
        shapes = [
            (name, [None if axis in free[name] else size for axis, size in enumerate(x.shape)])
            for name, x in example.items()
        ]
        code = self.identity or fingerprint(self.adapter, example)
        return code, self.adapter.call, shapes, Sharing(self.adapter.module).views

    def _graph(self, conversion: Conversion, example: Arrays) -> Graph:
        self.announce("checking against PyTorch")
        module, snapshot = self.adapter.module, self.adapter.snapshot
        owners = Sharing(module).owners
        weights = {name: to_array(snapshot.value(x)) for name, x in owners.items()}
        graph = graph_with_weights(conversion.onnx, weights)
        # A buffer that is neither saved nor read is no part of the deployed model.
        kept = {*module.state_dict(), *(name for node in graph.nodes for name in node.inputs)}
        kept |= {port.tensor for port in graph.outputs}
        ports = zip(graph.inputs, conversion.axes, strict=True)
        graph = replace(
            graph,
            inputs=tuple(replace(port, shape=tuple(axes)) for port, axes in ports),
            weights={name: array for name, array in graph.weights.items() if name in kept},
        )
        # It goes by the module's dtypes, so it comes before those of the weights replace them.
        tolerance = tolerance_for(graph)
        graph = with_weights(graph, deferred_values(owners))
        # Only code that is known by name cannot have changed in a way that its trace does not show.
        known = self.identity and (
            self.identity,
            self.adapter.call,
            metadata.version("precision-explorer"),
            hashlib.sha256(conversion.onnx).digest(),
            fingerprint_of(graph.weights),
        )
        check = Check(graph, self.adapter, tolerance, Record(known))
        return checked(graph, conversion.conditions, check, self.batches, example)


def _keep(conversion: Conversion, entries: Sequence[Entry]) -> None:
    for entry in entries:
        entry.write(conversion.to_bytes())
    if len(conversion.onnx) > _LARGE_GRAPH:
        gc.collect()  # The trace is full of cycles.
        release_heap()


def _telling(batches: Sequence[Arrays]) -> list[Arrays]:
    """Return the first batch, and those with the extremes of each input that may hold ids."""
    numbers = {0}
    for name in (name for name, x in batches[0].items() if x.dtype.kind == "i"):
        filled = {number: b[name] for number, b in enumerate(batches) if b[name].size} or {
            0: np.zeros(1)
        }
        numbers.add(min(filled, key=lambda number: filled[number].min()))
        numbers.add(max(filled, key=lambda number: filled[number].max()))
    return [batches[number] for number in sorted(numbers)]


def _general(
    adapter: Adapter, batches: Sequence[Arrays], largest: Arrays
) -> tuple[Arrays, _FreeAxes]:
    """Return an example of two samples, with all axes free but an image's, which is slow."""
    example, varying = _exact(adapter, batches, largest)
    pair = {name: resized(x, {0: 2}) if x.ndim else x for name, x in example.items()}
    # The module refuses that if the first axis is not a batch.
    if len({len(x) for x in example.values() if x.ndim}) == 1 and adapter.takes(pair):
        example = pair
    return example, {
        name: [
            axis
            for axis, size in enumerate(x.shape)
            if size > 1 and (axis == 0 or x.ndim < 4 or axis in varying[name])
        ]
        for name, x in example.items()
    }


def _exact(
    adapter: Adapter, batches: Sequence[Arrays], largest: Arrays
) -> tuple[Arrays, _FreeAxes]:
    """Return an example, and the axes in which batches differ. The exporter fixes sizes of 1."""
    varying = {
        name: [a for a in range(x.ndim) if len({b[name].shape[a : a + 1] for b in batches}) > 1]
        for name, x in largest.items()
    }
    grown = {
        name: resized(x, {axis: 2 for axis in varying[name] if x.shape[axis] == 1})
        for name, x in largest.items()
    }
    is_same = shapes_of(grown) == shapes_of(largest)
    return largest if is_same or not adapter.takes(grown) else grown, varying
