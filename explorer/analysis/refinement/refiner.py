"""Giving a refined plan its fits. Each depends on its own formats alone, so a toggle refits one."""

import contextlib
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from explorer.analysis.refinement.data import FittingData
from explorer.analysis.refinement.gathering import Gatherer, Group
from explorer.analysis.refinement.sites import Site, is_exclusive, sites_of
from explorer.devices import CPU
from explorer.devices.cpu.parallel import serial_blas
from explorer.errors import InputError
from explorer.formats.balance import Balance
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Port
from explorer.graph.weight_uses import uses_of
from explorer.plan.calibration import BALANCE, BIAS, ROUNDING, Refinement
from explorer.plan.plan import Plan, with_refinement
from explorer.quantize.choosing import best_candidate
from explorer.quantize.fit import Fit, fingerprint_of
from explorer.quantize.methods.balancing import best_scaling
from explorer.quantize.methods.bias import shifted
from explorer.quantize.problem import UNSCALED, Candidate, Problem, Scaling
from explorer.runtime.batch_pass import Batch, Cancelled
from explorer.runtime.calibrator import Progress
from explorer.runtime.compile import compile_formats
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.engine import Engine
from explorer.runtime.padding import Padding
from explorer.runtime.program import Program
from explorer.runtime.spill import Spill
from explorer.runtime.worker import Cancel, never


class Refiner:
    def __init__(
        self,
        engine: Engine,
        ports: Sequence[Port],
        calibration: Sequence[Batch] | None,
        inputs: Sequence[Batch] | None,
        padding: Padding,
    ) -> None:
        """``inputs`` is None if they are random."""
        # The engine holds this, and must not wait for the garbage collector to be freed.
        self._worker, self._lock = engine.worker, engine.lock
        self._weights_fingerprint = engine.calibrator.weights_fingerprint
        self._graph, self._ports = engine.worker.executor.graph, ports
        self._given, self._preparing = (calibration, inputs, padding), threading.Lock()
        self._data: FittingData | None = None
        self._fits: weakref.WeakValueDictionary[str, Fit] = weakref.WeakValueDictionary()

    @functools.cached_property
    def reference(self) -> Program:
        """The model's own weights at the reference's precision."""
        return self._worker.program_of(self._worker.reference.plan)

    @property
    def data(self) -> FittingData:
        calibration, inputs, padding = self._given
        if not (calibration or inputs):
            raise InputError(
                "Refining fits the weights to data, and the inputs are random. Pass real data to "
                "load, as inputs= and calibration=."
            )
        with self._preparing:
            self._data = self._data or FittingData(
                self.reference, calibration, inputs or (), padding
            )
        return self._data

    @functools.cached_property
    def source(self) -> str:
        """A fingerprint of all that fits depend on, other than their formats and methods."""
        dtypes = set(self._worker.reference.plan.values())
        rest = _hash(self.data.fingerprint, [port.name for port in self._ports], dtypes)
        return f"{self._weights_fingerprint()} {rest}"

    @functools.cached_property
    def gatherer(self) -> Gatherer:
        return Gatherer(self.reference, self._ports, self.data, self._worker.cache)

    def fits(
        self,
        plans: Sequence[Plan],
        cancelled: Cancel = never,
        progress: Progress = lambda _share: None,
    ) -> list[Fit]:
        """Return a fit for each site of some plans with the same methods. Known ones are reused."""
        methods = max((plan.calibration.refinement.methods for plan in plans), key=len, default=())
        plain = (
            compile_formats(self._graph, with_refinement(plan, Refinement())) for plan in plans
        )
        compiled = {site: each for each in plain for site in sites_of(each)}
        keys = {site: _hash(self.source, methods, site) for site in compiled}
        known = {fit.key: fit for plan in plans for fit in plan.calibration.refinement.fits}
        with self._lock:
            found = {site: known.get(key) or self._fits.get(key) for site, key in keys.items()}
            groups: dict[Group, list[Site]] = {}
            for site in (site for site, fit in found.items() if fit is None):
                groups.setdefault(self._group(site, methods), []).append(site)

            def fit_group(task: tuple[Group, list[Problem]]) -> None:
                scalings: dict[object, Scaling] = {}
                for site in groups[task[0]]:
                    if cancelled():
                        raise Cancelled
                    problem = task[1][task[0].index(site.uses)]
                    chosen = _chosen(site, problem, task[1], methods, scalings)
                    found[site] = _fit(keys[site], site, problem, chosen, compiled[site])
                task[1].clear()  # Its Hessians need not wait for the rest of the stage.

            def work() -> None:
                # Once a GPU has run out of memory, it only runs the passes.
                device = CPU if next(attempts) else self._worker.device
                spill = Spill(self._worker.device, on_device=device is not CPU)
                stages = self.gatherer.stages(list(groups), spill, device, cancelled, progress)
                with serial_blas(), contextlib.closing(spill):
                    for stage in stages:
                        largest_first = sorted(stage.items(), key=lambda x: -_cost(x[1]))
                        device.for_each(fit_group, largest_first)
                        del stage, largest_first

            attempts = itertools.count()
            if groups:
                self._worker.cache.retrying(work)
            fits = [fit for fit in found.values() if fit]
            self._fits.update((fit.key, fit) for fit in fits)
        return fits

    def unfitted(self, batch: Batch) -> np.ndarray:
        return self.data.unfitted(batch)

    def _group(self, site: Site, methods: Sequence[str]) -> Group:
        if not is_exclusive(site.uses) or not (site.inputs and BALANCE in methods):
            return (site.uses,)
        return tuple((use,) for use in uses_of(self._graph).siblings(self._graph, site.uses[0]))


def _cost(problems: Sequence[Problem]) -> int:
    return sum(each.output_shares.size * each.inputs.diagonal.shape[1] ** 2 for each in problems)


def _chosen(
    site: Site,
    problem: Problem,
    siblings: Sequence[Problem],
    methods: Sequence[str],
    scalings: dict[object, Scaling],
) -> Candidate:
    if not problem.is_usable:
        return Candidate()
    weights, scaling = site.layout.format if site.layout else None, UNSCALED
    if site.inputs and site.inputs.is_scaled and site.may_rescale and BALANCE in methods:
        if (key := (weights, site.inputs)) not in scalings:
            usable = [each for each in siblings if each.is_usable]
            scalings[key] = best_scaling(usable, *key, compensates=ROUNDING in methods)
        scaling = scalings[key]
    has_bias = is_exclusive(site.uses) and problem.has_bias
    allowed = [each for each in methods if each != BIAS or has_bias]
    return best_candidate(problem, site.layout, site.inputs, scaling, allowed)


def _fit(key: str, site: Site, problem: Problem, chosen: Candidate, compiled: CompiledPlan) -> Fit:
    graph, use = compiled.graph, site.uses[0]
    layers = (graph.nodes[at].layer for each in site.uses for at in (each.read_at[0], each.node))
    origin = fingerprint_of({use.weight: graph.weights[use.weight]})
    paths = tuple(dict.fromkeys(filter(None, layers)))
    fit = Fit(key, use.weight, origin, site.formats, paths, chosen.methods)
    if chosen.weight:
        weight = chosen.weight.finished()
        fit = replace(fit, weight=replace(weight, layout=replace(weight.layout, fit=key)))
    if chosen.shift is not None and use.bias:
        bias = shifted(graph.weights[use.bias.name], chosen.shift, use.bias.gain)
        fit = replace(fit, biases={use.bias.name: bias})
    if site.inputs and chosen.scaling is not UNSCALED:
        layout: QuantLayout = compiled.steps[use.node].narrows[use.slot or 0]
        if site.inputs.is_static:
            layout = problem.input_layout(site.inputs, chosen.scaling)
        if chosen.scaling.factors is not None:
            layout = replace(layout, balance=Balance.of(chosen.scaling.factors, use.axis))
        fit = replace(fit, inputs={(use.node, use.slot or 0): layout})
    return fit


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:32]
