"""What a format's range alone would do, at chosen places in the reference.

Nothing else is rounded, so the whole difference from the reference is the effect of those places.
"""

import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from explorer.devices import Array, device_of
from explorer.errors import InputError
from explorer.formats.floats import FloatFormat
from explorer.graph.graph import Graph
from explorer.graph.roles import MASK_FLOOR, roles_of
from explorer.objectives.drift import Drift
from explorer.ops.sequences import TensorSequence, on_each
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.regions import Moment, RegionRun
from explorer.runtime.replay import Replay
from explorer.runtime.worker import Cancel

_REMEMBERED_ABLATIONS = 256
_CHUNK = 2**20  # Values that are compared at once, in float64.
_COARSEST_TOLERANCE = 0.01


@dataclass(frozen=True, slots=True)
class TensorLocation:
    """A place where a layer rounds a tensor, and one end of the format's range."""

    node: int
    position: int  # Among the node's inputs if it `reads`, and else among its outputs.
    reads: bool
    fmt: FloatFormat
    at_top: bool

    def tensor(self, graph: Graph) -> str:
        node = graph.nodes[self.node]
        return (node.inputs if self.reads else node.outputs)[self.position]


@dataclass(frozen=True)
class Effect:
    drift: float  # Of the worst tensor that was looked at.
    # The largest error of any value, relative to that value plus the root mean square. Many
    # healthy samples hide one broken sample in the drift, but not in this.
    worst: float
    count: int  # Of the values that were out of range at the last location.
    smallest: float  # Their smallest magnitude.

    def is_within_rounding(self, fmt: FloatFormat) -> bool:
        return self.worst <= min(roundoff(fmt), _COARSEST_TOLERANCE)


def roundoff(fmt: FloatFormat) -> float:
    """The largest relative error of rounding a normal value."""
    return 2.0 ** -(fmt.mantissa_bits + 1)


class Ablations:
    """Runs ablations, and caches their effects, which do not depend on the plan."""

    def __init__(self, replay: Replay, drift: Drift, lock: threading.RLock) -> None:
        self._replay, self._drift, self._lock = replay, drift, lock
        self._effects: dict[tuple[tuple[TensorLocation, ...], int | None], Effect] = {}

    def effect(
        self,
        locations: Sequence[TensorLocation],
        cancelled: Cancel,
        at: int | None = None,
    ) -> Effect:
        """Return the effect on the model's outputs, or on those of the node ``at``."""
        key = tuple(locations), at
        with self._lock:
            effect = self._effects.pop(key, None) or self._replay.retrying(
                lambda: _Ablation(self._replay, self._drift, locations, at).run(cancelled)
            )
            self._effects[key] = effect
            if len(self._effects) > _REMEMBERED_ABLATIONS:
                del self._effects[next(iter(self._effects))]
        return effect


class _Ablation:
    def __init__(
        self, replay: Replay, drift: Drift, locations: Sequence[TensorLocation], at: int | None
    ) -> None:
        self._replay, self._drift, self._last = replay, drift, locations[-1]
        self._graph = graph = replay.reference.graph
        self._locations: dict[int, list[TensorLocation]] = {}
        for location in locations:
            self._locations.setdefault(location.node, []).append(location)
        self._ports = {port.tensor: port for port in drift.ports} if at is None else {}
        self._targets = set(self._ports) or {
            name for unit in graph.units if at in unit.nodes for name in unit.outputs
        }
        self._needs, self._last_reader = self._schedule()
        self._norms: dict[object, tuple[float, float]] = {}  # Of the error and of the reference.
        self._worst, self._count, self._smallest = 0.0, 0, math.inf

    def run(self, cancelled: Cancel) -> Effect:
        try:
            for batch in range(len(self._replay.batches)):
                self._run_batch(batch, cancelled)
        except InputError:  # Such as a loop that no longer ends.
            return Effect(math.inf, math.inf, self._count, self._smallest)
        drifts = [e / norm if norm else math.inf for e, norm in self._norms.values() if e]
        return Effect(max(drifts, default=0), self._worst, self._count, self._smallest)

    def _schedule(self) -> tuple[dict[int, set[str]], dict[str, int]]:
        """Find the units between the locations and the targets, and what each needs unchanged."""
        units, reached, touched = self._graph.units, set[str](), []
        for position, unit in enumerate(units):
            if not reached.isdisjoint(unit.inputs) or not self._locations.keys().isdisjoint(
                unit.nodes
            ):
                reached.update(unit.outputs)
                touched.append(position)
        needs, last_reader = {}, dict[str, int]()
        for position in reversed(touched):
            unit = units[position]
            targets = self._targets.intersection(unit.outputs)
            if targets or not last_reader.keys().isdisjoint(unit.outputs):
                needs[position] = targets | (unit.inputs - reached)
                for name in unit.inputs:
                    last_reader.setdefault(name, position)
        return needs, last_reader

    def _run_batch(self, batch: int, cancelled: Cancel) -> None:
        changed: dict[str, Array] = {}
        for position, expected in self._replay.walk(batch, self._needs):
            if cancelled():
                raise Cancelled
            unit = self._graph.units[position]
            values = {n: x[n] for x in (expected, changed) for n in unit.inputs if n in x}
            deque(RegionRun(self._graph, values, self._run_node).events(unit.nodes[0]), 0)
            changed |= {name: values[name] for name in unit.outputs}
            changed = {n: x for n, x in changed.items() if self._last_reader.get(n, 0) > position}
            for name in self._targets.intersection(unit.outputs):
                self._compare(batch, name, _on_host(values[name]), _on_host(expected[name]))

    def _run_node(self, moment: Moment, given: Mapping[str, Array]) -> list[Array]:
        reference, index, values = self._replay.reference, moment[-1], dict(given)
        locations = self._locations.get(index, [])
        for location in locations:
            if location.reads:
                name = location.tensor(self._graph)
                x = values[name] if name in values else reference.executor.master(name)
                values[name] = on_each(partial(self._limited, location), x)
        outputs = reference.executor.run_node(
            reference.compiled, index, values, verify=True, moment=moment
        )
        for location in locations:
            if not location.reads:
                outputs[location.position] = self._limited(location, outputs[location.position])
        return outputs

    def _limited(self, location: TensorLocation, x: Array) -> Array:
        """Round only the values that lie beyond the location's end of the range."""
        name, roles, device = location.tensor(self._graph), roles_of(self._graph), device_of(x)
        xp, x = device.xp, device.widen(x)
        # The limits are exact in float64 alone.
        size = xp.abs(x).astype(np.float64)
        if location.at_top:
            outside = (size > location.fmt.max) & xp.isfinite(size)
            if name in roles.masks and name not in roles.saturating:
                outside &= x > MASK_FLOOR
        else:
            outside = (size < location.fmt.smallest_normal) & (size > 0)
        if location == self._last and (count := int(outside.sum())):
            self._count += count
            self._smallest = min(self._smallest, float(xp.where(outside, size, math.inf).min()))
        rounded = device.round(x, location.fmt, saturate=name in roles.saturating)
        return xp.where(outside, device.widen(rounded).astype(x.dtype), x)

    def _compare(self, batch: int, name: str, y: np.ndarray, expected: np.ndarray) -> None:
        replay, feeds = self._replay, self._replay.batches[batch]
        if y.shape != expected.shape:
            self._norms[name], self._worst = (math.inf, 1), math.inf
        elif name in self._ports:
            given = replay.reference, batch, feeds, replay.padding, replay.cache()
            layout = self._drift.layouts_of(*given)[self._ports[name].name]
            for part, pair in layout.parts(y, expected).items():
                self._add((name, part), *pair)
        else:
            floor = MASK_FLOOR if name in roles_of(self._graph).masks else -math.inf
            counted = np.isfinite(expected) & (expected > floor)
            if (real := replay.padding.real_positions(feeds, name, y.shape)) is not None:
                counted[~real] = False
            self._add(name, y[counted], expected[counted])

    def _add(self, name: object, y: np.ndarray, expected: np.ndarray) -> None:
        from scipy.linalg import norm  # Unlike NumPy's, it cannot overflow.

        chunks = [slice(start, start + _CHUNK) for start in range(0, expected.size, _CHUNK)]
        size, error = math.hypot(*(norm(expected[c].astype(np.float64)) for c in chunks)), 0.0
        for chunk in chunks:
            got, want = y[chunk].astype(np.float64), expected[chunk].astype(np.float64)
            with np.errstate(all="ignore"):
                errors = np.where(np.isfinite(got), np.abs(got - want), np.inf)
                relative = errors / (np.abs(want) + size / math.sqrt(expected.size))
            self._worst = max(self._worst, float(relative.max(initial=0, where=errors > 0)))
            error = math.hypot(error, norm(errors) if np.isfinite(errors).all() else math.inf)
        before = self._norms.get(name, (0, 0))
        self._norms[name] = math.hypot(before[0], error), math.hypot(before[1], size)


def _on_host(x: Array) -> np.ndarray:
    if isinstance(x, TensorSequence):
        return np.concatenate([np.empty(0), *(_on_host(item).ravel() for item in x.items)])
    return np.asarray(device_of(x).download(x))
