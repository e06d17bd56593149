"""The error that each layer adds itself: its drift when it is fed the reference's values."""

import math
import threading
from collections import deque
from dataclasses import replace

from explorer.analysis.diagnostics.lineage import Lineage
from explorer.devices import Array
from explorer.devices.statistics import Statistics
from explorer.graph.graph import Unit
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.compile import compile
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.measurements import COMPARED, Measurements, Tag
from explorer.runtime.program import Program
from explorer.runtime.regions import Follower
from explorer.runtime.replay import Replay
from explorer.runtime.worker import Cancel, never

_ROWS = 1024  # Of statistics, between two copies to the host.


class LocalErrors:
    """Measures each layer's local error on demand. It is cached by the layer's formats."""

    def __init__(self, replay: Replay, lineage: Lineage, lock: threading.RLock) -> None:
        self._replay, self._lineage, self._lock = replay, lineage, lock
        self._known: dict[tuple[str, str], float] = {}

    def of(self, program: Program, cancelled: Cancel = never) -> dict[str, float]:
        reference, graph = self._replay.reference, program.graph
        keys = {path: _key(program, path) for path in graph.layers}
        with self._lock:
            unknown = {path for path, key in keys.items() if key not in self._known}
            if graph is reference.graph:
                same = {path for path in unknown if keys[path] == _key(reference, path)}
                self._known |= {keys[path]: 0.0 for path in same}
                unknown -= same
            isolated = _IsolatedPass(program, self._replay, self._lineage, unknown)
            found = self._replay.retrying(lambda: isolated.run(cancelled))
            for path in unknown:
                self._known[keys[path]] = self._drift(path, found)
            return {path: self._known[key] for path, key in keys.items()}

    def _drift(self, path: str, found: dict[Tag, Statistics]) -> float:
        graph = self._lineage.graph
        indices = graph.layers[path]
        if all(graph.nodes[i].within and (i, COMPARED) not in found for i in indices):
            return math.nan
        names = roles_of(graph).layer_outputs & {
            name for i in indices for name in graph.nodes[i].outputs
        }
        return max((self._lineage.drift(name, found) for name in names), default=0.0)


def _key(program: Program, path: str) -> tuple[str, str]:
    return path, repr([program.compiled.steps[index] for index in program.graph.layers[path]])


class _IsolatedPass:
    """Runs some layers of a program, each on the reference's inputs."""

    def __init__(self, program: Program, replay: Replay, lineage: Lineage, paths: set[str]) -> None:
        self._program, self._replay, self._paths = program, replay, paths
        self._graph = graph = program.graph
        self._layer_outputs = roles_of(graph).layer_outputs
        # What arrives is in the reference's formats, so each layer rounds it for itself.
        formats = replay.reference.compiled.formats | {
            name: fmt for name, fmt in program.compiled.formats.items() if name in graph.stored
        }
        self._compiled = replace(program.compiled, formats=formats)
        self._jobs: dict[int, list[str]] = {}  # The layers for which each unit is run.
        self._needs: dict[int, set[str]] = {}
        self._last_reader: dict[tuple[str, str], int] = {}
        self._schedule()

    def run(self, cancelled: Cancel) -> dict[Tag, Statistics]:
        found: dict[Tag, Statistics] = {}
        device = self._program.executor.device
        for batch, feeds in enumerate(self._replay.batches if self._jobs else ()):
            masks = self._replay.padding.on_device(feeds, device)
            shared = Measurements(device, _ROWS, _EVERYTHING, masks)
            own: dict[tuple[str, str], Array] = {}  # By layer and tensor.
            for position, expected in self._replay.walk(batch, self._needs):
                if cancelled():
                    raise Cancelled
                unit = self._graph.units[position]
                for path in self._jobs[position]:
                    values = {name: expected[name] for name in unit.inputs if name in expected}
                    if len(unit.nodes) > 1:
                        apart = Measurements(device, _ROWS, _EVERYTHING, masks)
                        _add(found, self._run_region(path, unit, values, apart))
                        continue
                    values |= {name: own[path, name] for name in unit.inputs if (path, name) in own}
                    outputs = self._program.executor.run_node(
                        self._compiled,
                        unit.nodes[0],
                        values,
                        verify=False,
                        measurements=shared,
                        references={name: expected[name] for name in self._compared(unit)},
                    )
                    own |= {(path, name): y for name, y in zip(unit.outputs, outputs, strict=True)}
                own = {key: y for key, y in own.items() if self._last_reader.get(key, 0) > position}
            _add(found, shared.collect())
        return found

    def _schedule(self) -> None:
        """List the units to run for each layer: its nodes, and the moves between them."""
        units, nodes = self._graph.units, self._graph.nodes
        wanted_by: dict[str, set[str]] = {}
        onward: dict[int, set[str]] = {}
        for position in reversed(range(len(units))):
            unit = units[position]
            layers = {layer for index in unit.nodes if (layer := nodes[index].layer) is not None}
            if not layers and len(unit.nodes) == 1:
                onward[position] = set().union(*(wanted_by.get(n, ()) for n in unit.outputs))
            else:
                onward[position] = layers & self._paths
            for name in unit.inputs:
                wanted_by.setdefault(name, set()).update(onward[position])

        made: set[tuple[str, str]] = set()
        for position, unit in enumerate(units):
            is_region = len(unit.nodes) > 1
            for path in sorted(onward[position]):
                mine = set() if is_region else {n for n in unit.inputs if (path, n) in made}
                if mine or is_region or nodes[unit.nodes[0]].layer is not None:
                    self._jobs.setdefault(position, []).append(path)
                    needs = self._needs.setdefault(position, set())
                    needs |= (unit.inputs - mine) | self._compared(unit)
                    self._last_reader |= {(path, name): position for name in mine}
                    made |= set() if is_region else {(path, name) for name in unit.outputs}

    def _compared(self, unit: Unit) -> set[str]:
        return self._layer_outputs.intersection(unit.outputs)

    def _run_region(
        self, path: str, unit: Unit, values: dict[str, Array], measurements: Measurements
    ) -> dict[Tag, Statistics]:
        """Run a whole branch or loop, with just this layer in the plan's formats."""
        reference = self._replay.reference
        theirs = reference.executor.events(reference.compiled, unit, dict(values), verify=False)
        events = self._program.executor.events(
            self._alone(path),
            unit,
            values,
            verify=False,
            measurements=measurements,
            reference=Follower(theirs),
        )
        deque(events, 0)
        indices = self._graph.layers[path]
        tags: set[Tag] = {name for index in indices for name in self._graph.nodes[index].outputs}
        tags |= {(index, COMPARED) for index in indices}
        return {tag: each for tag, each in measurements.collect().items() if tag in tags}

    def _alone(self, path: str) -> CompiledPlan:
        plan = self._program.plan
        layers = {**self._replay.reference.plan, path: plan[path]}
        alone = Plan(
            layers, upcasts=plan.upcasts & {path}, calibration=plan.calibration, target=plan.target
        )
        return compile(self._graph, alone)


class _Everything:
    """A container that has every tag, so that no weight is measured again."""

    def __contains__(self, tag: object) -> bool:
        return True


_EVERYTHING = _Everything()


def _add(totals: dict[Tag, Statistics], found: dict[Tag, Statistics]) -> None:
    for tag, statistics in found.items():
        totals[tag] = totals[tag] + statistics if tag in totals else statistics
