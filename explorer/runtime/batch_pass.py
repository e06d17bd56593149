"""The least work that gives one batch's outputs and statistics."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

import numpy as np

from explorer.devices import Array
from explorer.graph.graph import Unit
from explorer.graph.roles import MASK_FLOOR, roles_of
from explorer.ops.narrow import upcast
from explorer.ops.sequences import TensorSequence
from explorer.runtime.cache import ActivationCache
from explorer.runtime.host_view import HostView
from explorer.runtime.measurements import Measurements
from explorer.runtime.program import Program
from explorer.runtime.recompute_costs import RecomputeCosts
from explorer.runtime.regions import Follower

Batch = Mapping[str, np.ndarray]
Shapes = dict[str, tuple[int, ...]]

# Their first output never shares memory with an input. Overwriting it spares the next operator a
# stream through memory.
_FRESH = frozenset(
    "Add BatchNormalization Conv Div Gelu Gemm MatMul Mul Neg Pow Relu Sigmoid Softmax Sub".split()
)


class Cancelled(Exception):
    """A newer request made this run pointless."""


class Task(NamedTuple):
    program: Program
    unit: Unit
    measured: bool
    read: dict[str, bytes]  # The key of each computed input.
    compared: dict[str, bytes]  # The reference's, for what it is compared with.


class BatchPass:
    """Runs one batch through the plan and the reference in step, so few tensors are live."""

    def __init__(
        self,
        program: Program,
        reference: Program,
        cache: ActivationCache,
        batch: int,
        unknown: Set[int],
        wanted: Sequence[Program],
    ) -> None:
        """``unknown`` holds the positions of the nodes whose statistics are needed.

        ``wanted`` holds the programs whose outputs are.
        """
        self.program = program
        self.shapes: Shapes = {}
        self.tasks: list[Task] = []
        self._reference, self._cache, self._batch = reference, cache, batch
        self._unknown, self._device = unknown, program.executor.device
        self._layer_outputs = roles_of(program.graph).layer_outputs
        self._static = roles_of(program.graph).static
        self._costs = RecomputeCosts(program.graph)
        self._values: dict[bytes, Array] = {}
        self._readers: dict[bytes, int] = {}
        self._private: set[bytes] = set()  # What is not cached, and has just one reader.
        self._schedule(wanted)

    def run(self, feeds: Batch, measurements: Measurements, cancelled: Callable[[], bool]) -> None:
        self._feed(feeds)
        self._device.queued(partial(self._run_tasks, measurements, cancelled))

    def _run_tasks(self, measurements: Measurements, cancelled: Callable[[], bool]) -> None:
        for program, unit, measured, read, compared in self.tasks:
            if cancelled():
                raise Cancelled
            keys = program.keys
            values = {name: self._values[key] for name, key in read.items()}
            references = {name: self._values[key] for name, key in compared.items()}
            probes = measurements if measured else None
            if len(unit.nodes) > 1:
                given = program, unit, values, references, probes, cancelled
                # A region reads its conditions as it goes.
                self._device.queued(partial(self._run_region, *given), allowed=False)
            else:
                outputs = program.executor.run_node(
                    program.compiled,
                    unit.nodes[0],
                    values,
                    verify=self.program is self._reference,
                    measurements=probes,
                    references=references,
                    spare=[values[name] for name, key in read.items() if key in self._private],
                )
                values = dict(zip(unit.outputs, outputs, strict=True))
                if self.program is self._reference and self._unknown:
                    self._measure_between_layers(values, measurements)
            for name in unit.outputs:
                y = values[name]
                self.shapes[name] = y.shape
                if self._readers.get(keys[name]):
                    self._values[keys[name]] = y
                if len(unit.nodes) > 1 or self._is_worth_keeping(program, unit, name, y, read):
                    self._device.when_done(y, partial(self._cache.put, self._batch, keys[name], y))
                elif self._readers.get(keys[name]) == 1 and _is_fresh(program, unit):
                    self._private.add(keys[name])
            for key in (*read.values(), *compared.values()):
                self._readers[key] -= 1
                if not self._readers[key]:
                    del self._values[key]

    def _measure_between_layers(self, values: dict[str, Array], measurements: Measurements) -> None:
        """Find the ranges of what layers read, where no layer has measured just those values."""
        roles, device = roles_of(self.program.graph), self._device
        for name in roles.reselected.intersection(values):
            if not isinstance(x := values[name], TensorSequence):
                probe = measurements.probe(name, floor=MASK_FLOOR if name in roles.masks else None)
                fmt = self.program.compiled.formats[name]
                device.round(device.upload(x), fmt, probe=probe, later=True)

    def _run_region(
        self,
        program: Program,
        unit: Unit,
        values: dict[str, Array],
        reference_inputs: dict[str, Array],
        measurements: Measurements | None,
        cancelled: Callable[[], bool],
    ) -> None:
        reference, follower = self._reference, None
        if measurements and self._differs(unit):
            theirs = dict(reference_inputs)
            follower = Follower(
                reference.executor.events(reference.compiled, unit, theirs, verify=False)
            )
        for moment, outputs in program.executor.events(
            program.compiled,
            unit,
            values,
            verify=self.program is reference,
            measurements=measurements,
            reference=follower,
        ):
            if cancelled():
                raise Cancelled
            for name, y in zip(program.graph.nodes[moment[-1]].outputs, outputs, strict=True):
                self.shapes[name] = max(y.shape, self.shapes.get(name, y.shape), key=math.prod)

    def outputs(self, program: Program) -> HostView:
        return HostView(
            {
                port.name: program.executor.master(port.tensor)
                if port.tensor in program.graph.stored
                else self._values[program.keys[port.tensor]]
                for port in program.graph.outputs
            }
        )

    def _schedule(self, wanted: Sequence[Program]) -> None:
        """Walk back from what must be measured and returned, as far as what is cached."""
        programs = list(dict.fromkeys((self.program, self._reference)))
        for program in wanted:
            for port in program.graph.outputs:
                self._want(program.keys[port.tensor])
        for position in reversed(range(len(self.program.graph.units))):
            scheduled = None
            for program in programs:
                unit = program.graph.units[position]
                keys = [program.keys[name] for name in unit.outputs]
                measured = self._measures(program, unit)
                if keys == scheduled or not (measured or any(map(self._is_missing, keys))):
                    continue
                scheduled = keys
                read = {name: program.keys[name] for name in self._computed_inputs(program, unit)}
                compared = self._compared(unit) if measured else {}
                self.tasks.append(Task(program, unit, measured, read, compared))
                for key in (*read.values(), *compared.values()):
                    self._want(key)
        self.tasks.reverse()

    def _is_missing(self, key: bytes) -> bool:
        return key in self._readers and key not in self._values

    def _want(self, key: bytes) -> None:
        self._readers[key] = self._readers.get(key, 0) + 1
        if (cached := self._cache.get(self._batch, key)) is not None:
            self._values[key] = cached

    def _feed(self, feeds: Batch) -> None:
        for port in self.program.graph.inputs:
            key, given = self.program.keys[port.tensor], feeds[port.name]
            self.shapes[port.tensor] = given.shape
            if self._is_missing(key):
                self._values[key] = x = self._device.upload(upcast(given))
                if x is not given:
                    self._cache.put(self._batch, key, x)

    def _is_worth_keeping(
        self, program: Program, unit: Unit, name: str, y: Array, read: Mapping[str, bytes]
    ) -> bool:
        if self._cache.is_cut_point(program.keys[name]):
            return True
        if program.keys[name] == self._reference.keys[name]:
            # Every run compares with the reference's layers. Without what follows from shapes, a
            # Reshape would need the whole tensor whose shape it takes.
            return name in self._layer_outputs or name in self._static
        inputs = {n: self._values[key].shape for n, key in read.items()}
        return not self._costs.is_cheap(program.graph.nodes[unit.nodes[0]], name, y.shape, inputs)

    def _measures(self, program: Program, unit: Unit) -> bool:
        return program is self.program and not self._unknown.isdisjoint(unit.nodes)

    def _computed_inputs(self, program: Program, unit: Unit) -> set[str]:
        return {name for name in unit.inputs if name not in program.graph.stored}

    def _differs(self, unit: Unit) -> bool:
        return self.program.node_key(unit.nodes[0]) != self._reference.node_key(unit.nodes[0])

    def _compared(self, unit: Unit) -> dict[str, bytes]:
        """The reference's keys for what a unit is compared with, if it can differ.

        A node needs the reference's outputs. A region needs its inputs, to run it alongside.
        """
        if not self._differs(unit):
            return {}
        is_region = len(unit.nodes) > 1
        names = (
            self._computed_inputs(self.program, unit)
            if is_region
            else self._layer_outputs.intersection(unit.outputs)
        )
        return {name: self._reference.keys[name] for name in names}


def _is_fresh(program: Program, unit: Unit) -> bool:
    return len(unit.outputs) == 1 and program.graph.nodes[unit.nodes[0]].op in _FRESH
