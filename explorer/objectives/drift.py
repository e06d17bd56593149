"""Drift as an objective: the relative error of the worst part of the worst output."""

import copy
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import numpy as np

from explorer.devices import Array
from explorer.errors import InputError, did_you_mean, listing
from explorer.graph.graph import Graph, Port
from explorer.graph.roles import MASK_FLOOR, roles_of
from explorer.objectives.directions import PartDirections
from explorer.objectives.output_kinds import Description, describe, last_operators
from explorer.objectives.parts import Layout, Part, Parts, add_to, drift_of, worst
from explorer.objectives.pieces import Joins, apart_from_lowest
from explorer.objectives.samplewise import DRIFT, Losses
from explorer.objectives.score_rows import parts_of, score_rows, sums_by_sample
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import ActivationCache
from explorer.runtime.padding import Padding
from explorer.runtime.program import Program
from explorer.runtime.runner import Outputs
from explorer.runtime.samples import samples_in

_POOLED = "sentence_embedding"  # As sentence-transformers names it, also in its ONNX exports.


def judged_outputs(graph: Graph, names: object = None) -> tuple[Port, ...]:
    """Return the outputs of these names. By default, a sentence embedding, or else all."""
    ports = {port.name: port for port in graph.outputs}
    if names is None:
        return (ports[_POOLED],) if _POOLED in ports else graph.outputs
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    known = f"The model's outputs are {listing(ports, 12)}."
    if not given:
        raise InputError(f"outputs must name at least one output. {known}")
    for name in given:
        if not isinstance(name, str) or name not in ports:
            hint = did_you_mean(str(name), ports)
            raise InputError(f"There is no output {name!r}.{hint} {known}")
    chosen = set(given)
    return tuple(port for port in graph.outputs if port.name in chosen)


class Drift:
    """The objective of drift. Its first batch decides what kind each output is."""

    name = DRIFT

    def __init__(self, graph: Graph, ports: Sequence[Port]) -> None:
        self.ports = tuple(ports)
        floats = roles_of(graph).floats
        self._floats = {port.name for port in ports if port.tensor in floats}
        self._descriptions: dict[str, Description] = {}
        self._layouts: dict[int, dict[str, Layout]] = {}

    def __getstate__(self) -> dict[str, object]:
        """Leave out the layouts, which each Dask worker finds for its own batches."""
        return vars(self) | {"_layouts": {}}

    def for_other_batches(self) -> "Drift":
        return copy.copy(self)

    def error_of(self, measure: float) -> float:
        return measure

    def measure_of(self, error: float) -> float:
        return error

    def losses(self, outputs: Outputs, count: int, widest: int | None = None) -> Losses:
        """``widest`` thins a long last axis out to about that length, for a quick estimate."""
        parts: dict[Hashable, np.ndarray] = {}
        for name, layout in self.layouts(outputs).items():
            if self._floats and name not in self._floats:
                continue
            for part, sums in _by_sample(outputs, name, layout, widest).items():
                if sums.shape[1] != count:  # All samples share it.
                    sums = np.repeat(sums.sum(1, keepdims=True) / count, count, 1)
                parts[name, part] = sums
        return Losses(parts, count, 0.5 if self._floats else 1)

    def reduce(self, outputs: Outputs) -> dict[str, Parts]:
        return {
            name: parts_of(rows, layout.real)
            if (rows := score_rows(outputs, name, layout))
            else layout.compare(outputs.run[name], outputs.reference[name])
            for name, layout in self.layouts(outputs).items()
        }

    def combine(self, batches: Iterable[dict[str, Parts]]) -> dict[str, Parts]:
        totals: dict[str, Parts] = {}
        for statistics in batches:
            add_to(totals, statistics)
        return totals

    def error(self, totals: Mapping[str, Parts]) -> float:
        return worst(self.by_output(totals).values())

    def directions(self, reference: Mapping[str, Parts]) -> PartDirections:
        floats = {name: parts for name, parts in reference.items() if name in self._floats}
        return PartDirections(floats, self.layouts)

    def by_output(self, statistics: Mapping[str, Parts]) -> dict[str, float]:
        """Return each float output's drift. If there is none, the shares of changed values."""
        return {
            name: drift_of(parts, name in self._floats)
            for name, parts in statistics.items()
            if name in self._floats or not self._floats
        }

    def layouts(self, outputs: Outputs) -> dict[str, Layout]:
        """Return the layouts of a batch's judged outputs, by name."""
        state = outputs.state
        if state.original:
            return state.original.layouts
        given = outputs.source, state.number, state.feeds, state.padding, state.cache
        return self.layouts_of(*given, outputs.reference.resident)

    def layouts_of(
        self,
        reference: Program,
        number: int,
        batch: Batch,
        padding: Padding,
        cache: ActivationCache | None,
        known: Mapping[str, Array] | None = None,
    ) -> dict[str, Layout]:
        """Return a batch's layouts, running the reference for what is not cached or ``known``."""
        if number in self._layouts:
            return self._layouts[number]
        graph, executor = reference.graph, reference.executor

        def fetch(names: Collection[str]) -> dict[str, np.ndarray]:
            if not names:
                return {}
            cached = {n: cache.get(number, key) for n, key in reference.keys.items() if cache}
            feeds = {name: x for name, x in cached.items() if x is not None} | graph.feeds(batch)
            found = executor.run(reference.compiled, feeds, list(names), verify=False)
            return dict(zip(names, map(executor.device.download, found), strict=True))

        joins = Joins(graph, tensors := {port.tensor for port in self.ports})
        values = fetch(joins.needs if known else joins.needs | tensors)
        joined = joins.pieces(values)
        layouts, shapers = {}, {} if self._descriptions else last_operators(graph)
        for port in self.ports:
            y = known[port.name] if known else values[port.tensor]
            real = padding.real_positions(batch, port.tensor, y.shape)
            description = self._descriptions.get(port.name) or describe(
                graph, port, y, real is not None, samples_in(batch), shapers
            )
            floor = MASK_FLOOR if port.tensor in roles_of(graph).masks else None
            pieces = apart_from_lowest(joined.get(port.tensor), port.tensor, y, floor)
            layouts[port.name] = Layout(description, real, floor, pieces)
        self._layouts[number] = layouts
        self._descriptions = {name: layout.description for name, layout in layouts.items()}
        return layouts


def _by_sample(
    outputs: Outputs, name: str, layout: Layout, widest: int | None
) -> dict[Part, np.ndarray]:
    if rows := score_rows(outputs, name, layout):
        return sums_by_sample(rows, layout.real)
    y, reference = outputs.run[name], outputs.reference[name]
    if widest and reference.ndim > 2 and y.shape == reference.shape and not layout.pieces:
        step = max(y.shape[-1] // widest, 1)
        y, reference = y[..., ::step], reference[..., ::step]
    return layout.by_sample(*np.atleast_1d(y, reference))
