"""Reducing a batch to just the measures that a search needs, sample by sample."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from explorer.errors import InputError
from explorer.objectives.divergence import Divergence
from explorer.objectives.drift import Drift
from explorer.objectives.metrics import Metric, own_metric
from explorer.objectives.outputs import OutputReducer
from explorer.objectives.parts import Parts
from explorer.objectives.samplewise import ACCURACY_DROP, DRIFT, KL, METRIC_DROP, Losses
from explorer.runtime.host_view import HostView
from explorer.runtime.runner import Outputs
from explorer.runtime.samples import samples_in

AMPLIFICATIONS = 1, 3, 9, 27, 81


@dataclass(frozen=True)
class SampleReducer:
    measures: Collection[str]
    by_sample: bool  # Or else a batch counts as one.
    drift: Drift
    divergence: Divergence | None
    outputs: OutputReducer
    metric: Metric | None

    def __call__(self, outputs: Outputs) -> tuple[dict[str, Parts], dict[str, Losses]]:
        """Return the batch's drift as a Result sums it, and the losses by measure."""
        count = samples_in(outputs.state.feeds) if self.by_sample else 1
        found = {DRIFT: self.drift.losses(outputs, count)}
        if KL in self.measures and self.divergence:
            found[KL] = self.divergence.losses(outputs, count)
        for name in {ACCURACY_DROP, METRIC_DROP}.intersection(self.measures):
            for factor in AMPLIFICATIONS:
                try:
                    drops = self._drops(name, _amplified(outputs, factor), count)
                except InputError:  # A metric may refuse outputs that no model gives.
                    if factor == 1:
                        raise
                    drops = Losses({None: np.full((count, 2), (np.inf, 1)).T}, count)
                found[amplified(name, factor)] = drops
        return self.drift.reduce(outputs), found

    def _drops(self, name: str, outputs: Outputs, count: int) -> Losses:
        if name == METRIC_DROP and self.metric:
            return _metric_drops(self.metric, outputs, count)
        return self.outputs.accuracy_drops(outputs, count)


def amplified(measure: str, factor: int) -> str:
    """Return the name of a drop as it would be if the outputs' errors were so many times larger."""
    return measure if factor == 1 else f"{measure} at {factor} times"


def _amplified(outputs: Outputs, factor: int) -> Outputs:
    def scaled(y: np.ndarray, reference: np.ndarray) -> np.ndarray:
        if factor == 1 or y.shape != reference.shape or y.dtype.kind != "f":
            return y
        with np.errstate(all="ignore"):
            return np.where(y == reference, y, reference + factor * (y - reference))

    run = {name: scaled(y, outputs.reference[name]) for name, y in outputs.run.items()}
    return replace(outputs, run=HostView(run))


def _metric_drops(metric: Metric, outputs: Outputs, count: int) -> Losses:
    """Call the metric on each sample alone, if the batch's value is the mean of those."""
    labels, samples = outputs.state.labels, samples_in(outputs.state.feeds)

    def value(run: bool, rows: slice | np.ndarray = slice(None), own: slice = slice(None)) -> float:
        def cut(x: np.ndarray, at: slice | np.ndarray) -> np.ndarray:
            return x[at] if x.shape[:1] == (samples,) else x

        given = {n: cut(y, rows) for n, y in (outputs.run if run else outputs.reference).items()}
        reference = {name: cut(y, own) for name, y in outputs.reference.items()}
        return own_metric(metric, given, reference, None if labels is None else cut(labels, own))

    whole = np.array([value(False), value(True)])
    each, is_pooled = np.broadcast_to(whole[:, None], (2, count)), count > 1
    if is_pooled:
        rows = [slice(at, at + 1) for at in range(count)]
        try:
            with np.errstate(all="ignore"):
                alone = np.array([[value(run, at, at) for at in rows] for run in (False, True)])
        except InputError:  # Such as an area under a curve, which needs both classes.
            alone = np.full((2, count), np.nan)
        tolerance = 1e-5 * abs(alone).mean()
        if np.allclose(
            alone.mean(1), whole, rtol=0, atol=tolerance if np.isfinite(tolerance) else 0
        ):
            each, is_pooled = alone, False
    drops, worst = np.nan_to_num(each[0] - each[1], nan=np.inf, posinf=np.inf), 0.0
    if not is_pooled and 2 * np.count_nonzero(drops) < count:
        # It moves in steps. Another sample's answer shows how large one is.
        swapped = value(False, np.roll(np.arange(samples), 1))
        worst = float(max(2 * abs(whole[0] - swapped), abs(drops).max(), abs(each[0]).max()))
    sizes = np.full(count, samples / count)
    return Losses({None: np.stack([drops * sizes, sizes])}, count, worst=worst, is_pooled=is_pooled)
