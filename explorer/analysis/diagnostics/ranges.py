"""How large each layer's values are in the reference, and so which dtypes can hold them."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from explorer.devices import CPU
from explorer.devices.base import StatsRequest
from explorer.devices.statistics import Statistics
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FloatFormat
from explorer.graph.graph import Graph
from explorer.graph.roles import MASK_FLOOR, roles_of
from explorer.ops.narrow import upcast
from explorer.runtime.batch_pass import Batch
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.measurements import Tag
from explorer.storage.mapping import release

_CHUNK = 2**20  # Values of a weight that are copied at once.


class Ranges:
    """The largest finite magnitudes over all batches, attention masks aside.

    They come from the reference, since a run that has broken shows nothing true downstream.
    """

    def __init__(
        self, graph: Graph, batches: Sequence[Batch], expected: Mapping[Tag, Statistics]
    ) -> None:
        self._graph, self._roles = graph, roles_of(graph)
        self._largest = largest = dict[str, float]()
        for name, array in graph.stored.items():
            if name in self._roles.floats:
                largest[name] = self._absmax(name, array)
                release(array)
        for port in graph.inputs:
            if port.tensor in self._roles.floats:
                largest[port.tensor] = max(self._absmax(port.tensor, b[port.name]) for b in batches)
        for node in graph.nodes:
            for name in self._roles.floats.intersection(node.outputs):
                if name in expected:
                    largest[name] = expected[name].absmax
                elif node.layer is None:  # What is only moved is no larger than it was.
                    largest[name] = max(map(self.of, node.value_inputs()), default=0)
        self._demands = {path: self._demand(nodes) for path, nodes in graph.layers.items()}

    def of(self, tensor: str) -> float:
        """Return a tensor's largest magnitude, or zero if the reference never computed it."""
        return self._largest.get(tensor, 0)

    def need(self, path: str, headroom: float) -> float:
        """The magnitude that a layer's dtype must reach. Stored values never grow."""
        computed, stored = self._demands[path]
        return max(computed * headroom, stored)

    def misfits(self, fmt: FloatFormat, headroom: float) -> set[str]:
        return {path for path in self._demands if self.need(path, headroom) > fmt.max}

    def headroom(self, path: str, dtype: FloatFormat) -> float:
        """How many times larger a layer's values could be. Below 1, they do not fit."""
        return _room(dtype, *self._demands[path])

    def headroom_as_assigned(self, path: str, compiled: CompiledPlan) -> float:
        """Return the headroom of a layer whose operators differ in format."""
        rooms = [math.inf]
        for index in self._graph.layers[path]:
            step = compiled.steps[index]
            if formats := [fmt for fmt in (*step.writes, *step.reads) if fmt]:
                rooms.append(_room(formats[0], *self._demand([index])))
        return min(rooms)

    def _demand(self, nodes: Sequence[int]) -> tuple[float, float]:
        """Return the largest computed and stored values that take the format of some nodes."""
        names = [name for index in nodes for name in self._rounded(index)]
        stored = self._roles.saturating
        return (
            max((self.of(name) for name in names if name not in stored), default=0),
            max((self.of(name) for name in names if name in stored), default=0),
        )

    def _rounded(self, index: int) -> Iterator[str]:
        node = self._graph.nodes[index]
        operator = node.operator
        for slot, name in enumerate(node.inputs):
            if operator.reads_values(slot) and slot not in operator.wide:
                yield name
        for position, name in enumerate(node.outputs):
            if position not in operator.wide_outputs:
                yield name

    def _absmax(self, name: str, array: np.ndarray) -> float:
        floor = MASK_FLOOR if name in self._roles.masks else None
        if floor is None and array.size and array.dtype in (np.float32, np.float64):
            extremes = float(array.max()), -float(array.min())
            if all(map(math.isfinite, extremes)):
                return max(extremes)
        flat, probe = array.ravel("K"), StatsRequest(CPU.statistics_table(1)[0], floor=floor)
        fmt = FLOAT64 if array.dtype == np.float64 else FLOAT32
        for start in range(0, flat.size, _CHUNK):
            CPU.round(upcast(flat[start : start + _CHUNK]).astype(fmt.dtype), fmt, probe=probe)
        return Statistics.from_row(probe.row.tolist()).absmax


def wider(fmt: FloatFormat, *, largest: float = 0, smallest: float = math.inf) -> FloatFormat:
    """Return the narrowest native dtype beyond ``fmt`` with these among its normal magnitudes."""
    for other in (FLOAT16, BFLOAT16, FLOAT32):
        reaches = other.max >= largest and other.smallest_normal <= smallest
        if other is not fmt and other.holds(fmt) and reaches:
            return other
    return FLOAT64


def _room(fmt: FloatFormat, computed: float, stored: float) -> float:
    largest = max(computed, stored if stored > fmt.max else 0)
    return fmt.max / largest if largest else math.inf
