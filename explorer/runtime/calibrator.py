"""Measuring the ranges that give inputs their fixed scales, and asking for a plan's fits."""

import copy
import functools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from explorer.devices import Array, Device
from explorer.errors import listing
from explorer.formats.floats import FLOAT32
from explorer.graph.operands import Place, operands_of
from explorer.plan.calibration import Calibration, Range, Refinement
from explorer.plan.plan import Plan, with_calibration, with_refinement
from explorer.quantize.fit import Fit, fingerprint_of
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import Cache
from explorer.runtime.compile import compile
from explorer.runtime.executor import Executor
from explorer.runtime.fusion import chain_ends, rounded_outputs
from explorer.runtime.observer import Observer
from explorer.runtime.worker import Cancel, never

_DROPPED_BITS = 16  # Of a float32, which leaves bins less than 1% wide.
_FINITE_BINS = 0x7F800000 >> _DROPPED_BITS


Extremes = Mapping[Place | str, tuple[float, float]]  # Of operands, and of tensors by name.
Progress = Callable[[float], None]


class FitSource(Protocol):
    @property
    def source(self) -> str:
        """A fingerprint of the weights and the data. It raises if the data will not do."""

    def fits(self, plans: Sequence[Plan], cancelled: Cancel, progress: Progress) -> list[Fit]: ...

    def unfitted(self, batch: Batch) -> np.ndarray:
        """Return flags for a batch's samples that have no part in the fitting."""


class Calibrator:
    """Gives plans what they need from the calibration data.

    Ranges are measured at the reference's precision, so no plan changes them.
    """

    def __init__(
        self, executor: Executor, batches: Sequence[Batch], reference: Plan, cache: Cache
    ) -> None:
        self._executor, self._graph, self._cache = executor, executor.graph, cache
        self.batches, self._reference = batches, reference
        self._measured: dict[float, Extremes] = {}
        self._lock, self._room = threading.Lock(), 1.0
        self.weights_fingerprint = functools.cache(
            functools.partial(fingerprint_of, self._graph.weights)
        )
        self.refiner: FitSource  # It needs the reference's run, and so is set later.

    def on(self, batches: Sequence[Batch], room: float) -> "Calibrator":
        """Return a calibrator of other batches, whose full ranges are ``room`` times as wide."""
        other = copy.copy(self)
        other.batches, other._measured, other._room = batches, {}, room
        return other

    def calibrated(
        self, plan: Plan, cancelled: Cancel = never, progress: Progress = lambda _share: None
    ) -> Plan:
        """Return the plan with its ranges and its fits, keeping those that are still true."""
        plan = self.with_ranges(plan)
        if not self.needs_fitting(plan):
            return plan
        fits = [*self._graph.plan.calibration.refinement.fits]
        fits += self.refiner.fits([plan], cancelled, progress)
        return with_refinement(plan, replace(plan.calibration.refinement, fits=fits))

    def with_ranges(self, plan: Plan) -> Plan:
        """Return a plan that equals the calibrated one, but may lack some fits."""
        given, fixed = plan.calibration, self._static_layers(plan)
        refinement = self._graph.plan.calibration.refinement
        if self.needs_fitting(plan):
            refinement = replace(given.refinement, source=self.refiner.source)
        elif not given.refinement.methods:
            refinement = Refinement()
        if not fixed:
            return with_calibration(plan, Calibration(given.percentile, refinement=refinement))
        # An export's weights are rounded, but the ranges that were exported with them belong.
        exported = self._graph.plan.calibration.fingerprint.partition(" ")[0]
        fingerprint = f"{exported or self.weights_fingerprint()} at {given.percentile}"
        kept = given.ranges if given.fingerprint == fingerprint else {}
        ranges = {path: self._ranges_of(plan, path, kept.get(path, ())) for path in fixed}
        kept = given.outputs if given.fingerprint == fingerprint else {}
        outputs = {
            path: kept[path]
            if _has_ends(kept.get(path, ()), len(ends))
            else self._outputs(plan, ends)
            for path, ends in rounded_outputs(self._graph, plan).items()
        }
        return with_calibration(
            plan, Calibration(given.percentile, fingerprint, ranges, refinement, outputs)
        )

    def needs_fitting(self, plan: Plan) -> bool:
        """Whether a plan is refined, other than by the export that this model was loaded from."""
        given, own = plan.calibration.refinement, self._graph.plan.calibration.refinement
        return bool(given.methods) and given != own

    def deferred(self, plan: Plan) -> Plan:
        """Return the same plan at once. What is still unknown is measured when it is read."""
        has_ranges = plan.calibration.percentile in self._measured or not self._static_layers(plan)
        if has_ranges and not self.needs_fitting(plan):
            return self.calibrated(plan)
        return with_calibration(plan, lambda: self.calibrated(plan).calibration)

    def _ranges_of(self, plan: Plan, path: str, kept: Sequence[Range]) -> tuple[Range, ...]:
        fmt = plan[path].inputs
        has_ends = bool(fmt and fmt.has_zero_point)
        is_usable = all(each is None or isinstance(each, tuple) == has_ends for each in kept)
        if not is_usable or len(kept) != operands_of(self._graph).counts[path]:
            seen, activations = self._extremes(plan), operands_of(self._graph).activations
            places = (
                (i, slot) for i in self._graph.layers[path] for slot in activations.get(i, ())
            )
            extremes = map(seen.get, places)
            kept = [x if x is None or has_ends else max(-x[0], x[1]) for x in extremes]
        # Zeros say nothing of a range, though a saved plan may have one from them.
        return tuple(each if each and np.any(each) else None for each in kept)

    def _outputs(self, plan: Plan, names: Sequence[str]) -> tuple[Range, ...]:
        return tuple(x if x and any(x) else None for x in map(self._extremes(plan).get, names))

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

    def _extremes(self, plan: Plan) -> Extremes:
        percentile = plan.calibration.percentile
        with self._lock:
            if percentile not in self._measured:
                self._measured[percentile] = self._cache.retrying(lambda: self._measure(percentile))
            return self._measured[percentile]

    def _measure(self, percentile: float) -> Extremes:
        graph, device = self._graph, self._executor.device
        seen: dict[Place | str, _Magnitudes] = defaultdict(_Magnitudes)

        def observe(place: Place | str, x: Array) -> None:
            seen[place].add(device, x, histogram=percentile < 100)

        executor = Observer(self._executor, observe)
        # Any format that needs no range marks the operands.
        compiled = compile(graph, self._reference.set("*", inputs="mxfp8"))
        ends, wanted = set(chain_ends(graph).values()), [port.tensor for port in graph.outputs]
        with device.reporting_shortage():
            for batch in self.batches:
                for moment, outputs in executor.walk(compiled, graph.feeds(batch), wanted, True):
                    if (name := graph.nodes[moment[-1]].outputs[0]) in ends:
                        observe(name, outputs[0])
        return {place: each.extremes(percentile, self._room) for place, each in seen.items()}


def _has_ends(ranges: Sequence[Range], count: int) -> bool:
    return len(ranges) == count and all(isinstance(each, tuple | None) for each in ranges)


class _Magnitudes:
    """A tensor's finite magnitudes over all batches, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._low = self._high = 0.0
        self._bins: Counter[int] = Counter()

    def add(self, device: Device, x: Array, *, histogram: bool) -> None:
        if not x.size:
            return
        x = device.round(x, FLOAT32, saturate=True).reshape(1, -1, 1)
        low, high = float(x.min()), float(x.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            finite = device.xp.where(device.xp.isfinite(x), x, 0)
            low, high = float(finite.min()), float(finite.max())
        self._low, self._high = min(self._low, low), max(self._high, high)
        if histogram:
            bins = (x.reshape(-1).view(np.int32) & 0x7FFFFFFF) >> _DROPPED_BITS
            counts = device.xp.bincount(bins)[:_FINITE_BINS]
            used = device.xp.flatnonzero(counts)
            self._bins.update(dict(zip(used.tolist(), counts[used].tolist(), strict=True)))

    def extremes(self, percentile: float, room: float) -> tuple[float, float]:
        """Return the lowest and the highest value, both within a percentile of the magnitudes."""
        if not self._bins:
            return max(self._low * room, -FLOAT32.max), min(self._high * room, FLOAT32.max)
        limit, bins = math.inf, sorted(self._bins)
        totals = np.cumsum([self._bins[each] for each in bins])
        # Where that share of the values is zero, a range of zero would lose all the others.
        if chosen := bins[int(np.searchsorted(totals, totals[-1] * percentile / 100))]:
            limit = float(np.int32((chosen + 1 << _DROPPED_BITS) - 1).view(np.float32))
        return max(self._low, -limit), min(self._high, limit)
