"""Running the calibration data through the reference, for the statistics of some weights."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from explorer.analysis.refinement.data import FittingData, Piece
from explorer.analysis.refinement.sites import Uses, is_exclusive
from explorer.devices import CPU, Array, Device
from explorer.formats.floats import FLOAT32
from explorer.graph.graph import Port
from explorer.graph.weight_uses import Use
from explorer.objectives.base import Objective
from explorer.objectives.divergence import Divergence
from explorer.objectives.drift import Drift
from explorer.quantize.problem import Problem
from explorer.quantize.rows import gradient_rows, input_rows, matrix_shape
from explorer.quantize.statistics import WeightStatistics
from explorer.runtime.backward import Backward
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import Cache
from explorer.runtime.host_view import HostView
from explorer.runtime.program import Program
from explorer.runtime.runner import Outputs
from explorer.runtime.spill import Spill
from explorer.runtime.staged_backward import StagedBackward
from explorer.runtime.worker import BatchState, Cancel

Group = tuple[Uses, ...]  # Weights that are fitted together, since they share an activation.

_STAGES = 8
_STAGE_BYTES = 2**23, 2**30  # The least and the most.
_WEIGHT_COPIES, _STATISTICS_COPIES = 12, 4  # In float32, that fitting a weight may hold at once.
_VOCABULARY = 1000  # Scores for so many classes at each position are a language model's.


class Gatherer:
    """Gathers statistics a stage of the model at a time, so that few Hessians exist at once."""

    def __init__(
        self, reference: Program, ports: Sequence[Port], data: FittingData, cache: Cache
    ) -> None:
        self._reference, self._ports, self._data = reference, ports, data
        self._graph, self._device = reference.graph, reference.executor.device
        self._section = cache.section()
        self._positions = {i: at for at, unit in enumerate(self._graph.units) for i in unit.nodes}
        self.drift = Drift(self._graph, ports)
        self.objective: Objective[Any] = self.drift
        feeds, known = data.trial or (data.pieces[0].feeds, {})
        data.trial, values = None, self.run(reference, feeds, known)
        first = Outputs(
            reference, BatchState(-1, feeds, None, data.padding, self._section), values, values
        )
        self._expected: dict[int, HostView] = {}
        self._spare_bytes = 0
        for port in ports:
            layout, y = self.drift.layouts(first)[port.name], values.resident[port.name]
            if (
                layout.has_scores
                and y.ndim == 3
                and y.shape[layout.description.axis] >= _VOCABULARY
            ):
                self.objective = Divergence(self.drift, port)
                break
        objective: Objective[Any] = self.objective
        self._directions = objective.directions(objective.reduce(first))

    @property
    def is_drift(self) -> bool:
        return self.objective is self.drift

    def run(self, program: Program, batch: Batch, known: Mapping[str, Array] = {}) -> HostView:
        """Return the judged outputs, by name. ``known`` has tensors that need not be computed."""
        feeds, tensors = (
            {**self._graph.feeds(batch), **known},
            [port.tensor for port in self._ports],
        )
        found = program.executor.run(program.compiled, feeds, tensors, verify=False)
        return HostView({port.name: y for port, y in zip(self._ports, found, strict=True)})

    def expected(self, number: int) -> HostView:
        """Return the reference's outputs for a held-out piece. The gathering may have left them."""
        return self._expected.pop(number, None) or self.run(
            self._reference, self._data.pieces[number].feeds
        )

    def outputs(self, number: int, run: HostView, reference: HostView) -> Outputs:
        feeds = self._data.pieces[number].feeds
        state = BatchState(number, feeds, None, self._data.padding, self._section)
        return Outputs(self._reference, state, run, reference)

    def stages(
        self,
        groups: Sequence[Group],
        spill: Spill,
        device: Device,
        cancelled: Cancel,
        progress: Callable[[float], None],
    ) -> Iterator[dict[Group, list[Problem]]]:
        """Yield the groups whose statistics are whole, from the last in the model to the first.

        They are to be fitted on ``device``, or on the host if they would not fit there.
        """
        sizes = {g: sum(WeightStatistics.bytes(self._shape(each[0])) for each in g) for g in groups}
        budget = int(np.clip(sum(sizes.values()) // _STAGES, *_STAGE_BYTES))
        self._spare_bytes = budget
        stages, size = list[list[Group]](), budget
        for group in sorted(groups, key=self._start, reverse=True):
            is_tied = bool(stages) and self._start(stages[-1][-1]) == self._start(group)
            if size + sizes[group] / 2 > budget and not is_tied:
                stages, size = [*stages, []], 0
            stages[-1].append(group)
            size += sizes[group]
        starts = [self._start(stage[-1]) for stage in stages]
        watched: dict[int, list[tuple[Uses, Use]]] = {}
        for uses in dict.fromkeys(itertools.chain.from_iterable(groups)):
            for use in uses:
                watched.setdefault(self._positions[use.node], []).append((uses, use))
        sources = {self._graph.nodes[use.node].outputs[0] for x in watched.values() for _, use in x}
        backward = StagedBackward(
            self._reference.executor,
            self._reference.compiled,
            starts[::-1],
            [port.tensor for port in self._ports],
            sources,
            self._seeds,
            spill,
        )
        found: dict[Uses, WeightStatistics] = {}
        stop, pieces = len(self._graph.units), self._data.pieces
        for done, (start, stage) in enumerate(zip(starts, stages, strict=True)):
            for number, piece in enumerate(pieces):
                for position, values, state in backward.sweep(
                    number, piece.feeds, start, cancelled
                ):
                    for uses, use in watched.get(position, ()) if position < stop else ():
                        found[uses] = found.get(uses) or self._statistics(uses)
                        self._add(found[uses], use, is_exclusive(uses), piece, values, state)
                progress((done + number / len(pieces)) / len(stages))
            stop = start
            problems = {
                uses: self._problem(uses[0], found.pop(uses), device)
                for uses in dict.fromkeys(itertools.chain.from_iterable(stage))
            }
            ready = {group: [problems[uses] for uses in group] for group in stage}
            del problems
            yield ready
            del ready

    def _problem(self, use: Use, statistics: WeightStatistics, device: Device) -> Problem:
        weight = self._graph.weights[use.weight]
        of_statistics = WeightStatistics.bytes(self._shape(use))
        needed = _WEIGHT_COPIES * 4 * weight.size + _STATISTICS_COPIES * of_statistics
        has_room = device is CPU or needed < device.free_bytes()
        return Problem(use, weight, statistics, device if has_room else CPU)

    def _start(self, group: Group) -> int:
        return min(self._positions[use.node] for uses in group for use in uses)

    def _shape(self, use: Use) -> tuple[int, int, int]:
        return matrix_shape(use, self._graph.weights[use.weight].shape)

    def _statistics(self, uses: Uses) -> WeightStatistics:
        shape, is_whole = self._shape(uses[0]), all(use.is_whole for use in uses)
        return WeightStatistics(self._device, shape, is_whole=is_whole, seed=uses[0].node)

    def _seeds(self, number: int, values: Mapping[str, Array]) -> dict[str, list[Array]]:
        """Return one direction: the objective's are random, so their sum serves for them all."""
        stored = self._graph.stored
        own = HostView({p.name: values.get(p.tensor, stored.get(p.tensor)) for p in self._ports})
        kept = sum(each.nbytes for each in (own, *self._expected.values()))
        if self._data.pieces[number].is_held_out and kept <= self._spare_bytes:
            self._expected[number] = own
        found = self._directions.seeds(self.outputs(number, own, own), 1).directions
        seeds: dict[str, Array] = {}
        for port in self.objective.ports:
            for each in found.get(port.name, ()):
                seeds[port.tensor] = seeds[port.tensor] + each if port.tensor in seeds else each
        return {name: [self._device.upload(each)] for name, each in seeds.items()}

    def _add(
        self,
        statistics: WeightStatistics,
        use: Use,
        is_alone: bool,
        piece: Piece,
        values: Mapping[str, Array],
        backward: Backward,
    ) -> None:
        node, weight = self._graph.nodes[use.node], self._graph.weights[use.weight]
        output, held = node.outputs[0], piece.is_held_out
        found = None if output in backward.blocked else backward.gradients.get(output)
        dy = self._single(found[0]) if found else None
        with np.errstate(all="ignore"):
            if use.slot is None:  # A row's error meets the gradient, as a product's meets the data.
                if dy is not None:
                    statistics.add(dy.reshape(1, -1, weight.shape[1]), None, is_held_out=held)
                return
            x, gradients = self._single(values[node.inputs[use.slot]]), None
            if dy is not None and dy.shape == values[output].shape:
                gradients = gradient_rows(use, node, weight, x, dy)
            rows = input_rows(use, node, weight, x)
            if gradients is not None and gradients.shape[1] != rows.shape[1]:
                gradients = None
            statistics.add(rows, gradients, is_held_out=held)
            if is_alone and not held:
                statistics.tails.add(x, use.axis)
                statistics.output_rank = values[output].ndim

    def _single(self, x: Array) -> Array:
        return self._device.round(self._device.upload(x), FLOAT32, saturate=True)
