"""Measuring the ranges that give int8 and float8 inputs their fixed scales."""

import functools
import hashlib
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from explorer.devices import Array, Device
from explorer.errors import listing
from explorer.formats.floats import FLOAT32
from explorer.graph.operands import Place, operands_of
from explorer.plan.calibration import Calibration, Ranges
from explorer.plan.plan import Plan, with_calibration
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import Cache
from explorer.runtime.compile import compile
from explorer.runtime.executor import Executor
from explorer.runtime.observer import Observer
from explorer.storage.mapping import release

_DROPPED_BITS = 16  # Of a float32, which leaves bins less than 1% wide.
_FINITE_BINS = 0x7F800000 >> _DROPPED_BITS


class Calibrator:
    """Measures the ranges of operands at the reference's precision, so no plan changes them."""

    def __init__(
        self, executor: Executor, batches: Sequence[Batch], reference: Plan, cache: Cache
    ) -> None:
        self._executor, self._graph, self._cache = executor, executor.graph, cache
        self._batches, self._reference = batches, reference
        self._measured: dict[float, Ranges] = {}
        self._lock = threading.Lock()

    def calibrated(self, plan: Plan) -> Plan:
        """Return the plan with just the ranges that it needs, keeping those that are still true."""
        given, fixed = plan.calibration, self._static_layers(plan)
        if not fixed:
            return with_calibration(plan, Calibration(given.percentile))
        counts = operands_of(self._graph).counts
        # An export's weights are rounded, but the ranges that were exported with them belong.
        exported = self._graph.plan.calibration.fingerprint.partition(" ")[0]
        fingerprint = f"{exported or self._fingerprint} at {given.percentile}"
        kept = given.ranges if given.fingerprint == fingerprint else {}
        ranges = {
            # Zeros say nothing of a range, though a saved plan may have one from them.
            path: tuple(found or None for found in kept[path])
            if len(kept.get(path, ())) == counts[path]
            else self._ranges(given.percentile)[path]
            for path in fixed
        }
        return with_calibration(plan, Calibration(given.percentile, fingerprint, ranges))

    def deferred(self, plan: Plan) -> Plan:
        """Return the same plan at once. Ranges that are still unknown are measured when read."""
        if plan.calibration.percentile in self._measured or not self._static_layers(plan):
            return self.calibrated(plan)
        return with_calibration(plan, lambda: self.calibrated(plan).calibration)

    def _static_layers(self, plan: Plan) -> list[str]:
        static = [path for path, each in plan.items() if each.inputs and each.inputs.is_static]
        return [path for path in static if path in operands_of(self._graph).counts]

    def notes(self, plan: Plan) -> list[str]:
        """Say where a calibrated plan's narrow formats have no effect, against expectation."""
        notes = []
        wanted = [path for path, precision in plan.items() if precision.weights]
        if wanted and (computed := [p for p in wanted if p in operands_of(self._graph).computed]):
            notes.append(
                f"Some weights of {listing(computed, 3)} are computed, mixed with data or already "
                "quantised in the model, so the format for weights leaves those as they are."
            )
        if wanted and (readers := operands_of(self._graph).disputed(self._graph, plan)):
            notes.append(
                f"A weight reaches layers with different formats through {listing(readers, 3)}, so "
                "it is not narrowed. Give them one format, or set the layer that it passes through."
            )
        by_channel = [
            p for p in wanted if (fmt := plan[p].weights) and fmt.granularity == "channel"
        ]
        if grouped := [p for p in by_channel if p in operands_of(self._graph).grouped]:
            notes.append(
                f"The groups of the transposed convolution in {listing(grouped, 3)} share one set "
                "of scales, so each scale serves an output channel of every group."
            )
        if unseen := [path for path, found in plan.calibration.ranges.items() if None in found]:
            notes.append(
                f"No batch reached {listing(unseen, 3)} with anything but zeros, so those inputs "
                "have no scale and are not quantised. Add data that does."
            )
        return notes

    @functools.cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, array in sorted(self._graph.weights.items()):
            digest.update(f"{name} {array.dtype.name} {array.shape}".encode(errors="replace"))
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            release(array)
        return digest.hexdigest()[:32]

    def _ranges(self, percentile: float) -> Ranges:
        with self._lock:
            if percentile not in self._measured:
                self._measured[percentile] = self._cache.retrying(lambda: self._measure(percentile))
            return self._measured[percentile]

    def _measure(self, percentile: float) -> Ranges:
        graph, device = self._graph, self._executor.device
        seen: dict[Place, _Magnitudes] = defaultdict(_Magnitudes)

        def observe(place: Place, x: Array) -> None:
            seen[place].add(device, x, histogram=percentile < 100)

        executor = Observer(self._executor, observe)
        # Any format that needs no range marks the operands.
        compiled = compile(graph, self._reference.set("*", inputs="mxfp8"))
        for batch in self._batches:
            executor.run(compiled, graph.feeds(batch), [port.tensor for port in graph.outputs])
        ranges: dict[str, list[float | None]] = defaultdict(list)
        for index, slots in operands_of(graph).activations.items():
            for slot in slots:
                found = seen.get((index, slot))
                ranges[str(graph.nodes[index].layer)].append(
                    (found.at(percentile) or None) if found else None
                )
        return {path: tuple(found) for path, found in ranges.items()}


class _Magnitudes:
    """A tensor's finite magnitudes over all batches, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._absmax = 0.0
        self._bins: Counter[int] = Counter()

    def add(self, device: Device, x: Array, *, histogram: bool) -> None:
        if not x.size:
            return
        x = device.round(x, FLOAT32, saturate=True).reshape(1, -1, 1)
        self._absmax = max(self._absmax, float(device.block_absmax(x, 1024).max()))
        if histogram:
            bins = (device.download(x).reshape(-1).view(np.int32) & 0x7FFFFFFF) >> _DROPPED_BITS
            counts = np.bincount(bins)[:_FINITE_BINS]
            used = np.flatnonzero(counts)
            self._bins.update(dict(zip(used.tolist(), counts[used].tolist(), strict=True)))

    def at(self, percentile: float) -> float:
        if not self._bins:
            return self._absmax
        bins = sorted(self._bins)
        totals = np.cumsum([self._bins[each] for each in bins])
        chosen = bins[int(np.searchsorted(totals, totals[-1] * percentile / 100))]
        upper = float(np.int32((chosen + 1 << _DROPPED_BITS) - 1).view(np.float32))
        # Where that share of the values is zero, a range of zero would lose all the others.
        return min(upper, self._absmax) if chosen else self._absmax
