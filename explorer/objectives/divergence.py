"""KL divergence as an objective. Its error is the root of the mean, so that squares add up."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.graph.graph import Port
from explorer.objectives.base import Seeds
from explorer.objectives.drift import Drift
from explorer.objectives.metrics import Mean, kl_divergences, vectors
from explorer.objectives.parts import Layout
from explorer.objectives.samplewise import KL, Losses
from explorer.objectives.score_rows import score_rows
from explorer.runtime.runner import Outputs

_LEAST_PROBABILITY = 1e-12
_TEMPORARIES = 8  # Arrays that share the device's workspace while a direction is made.


class Divergence:
    """The KL divergence of one output's distributions from the reference's."""

    name = KL

    def __init__(self, drift: Drift, port: Port) -> None:
        self.ports: tuple[Port, ...] = (port,)
        self._drift = drift

    def for_other_batches(self) -> "Divergence":
        return Divergence(self._drift.for_other_batches(), self.ports[0])

    def error_of(self, measure: float) -> float:
        return math.sqrt(measure)

    def measure_of(self, error: float) -> float:
        return error * error

    def reduce(self, outputs: Outputs) -> Mean:
        return self._mean(outputs, slice(None))

    def losses(self, outputs: Outputs, count: int) -> Losses:
        shape = outputs.reference.shape(self.ports[0].name)
        if shape[:1] == (count,) and len(shape) > 1:
            means = [self._mean(outputs, slice(row, row + 1)) for row in range(count)]
            sums = np.array([(each.total, each.count) for each in means]).T
        else:
            whole = self.reduce(outputs)
            sums = np.full((count, 2), (whole.total / count, whole.count / count)).T
        # A confident answer barely diverges, so a classifier's total comes from its rare doubts.
        return Losses({None: sums}, count, tail=2 if sums[1].max() <= 1 else 1)

    def _mean(self, outputs: Outputs, rows: slice) -> Mean:
        name, layout, total = self.ports[0].name, self._layout(outputs).of_sample(rows), Mean()
        if found := score_rows(outputs, name, self._layout(outputs)):
            total.add(found.divergence[rows][... if layout.real is None else layout.real])
            return total
        y, reference = outputs.run[name], outputs.reference[name]
        y = y if y.shape == reference.shape else np.full_like(reference, np.nan)
        axis, filler = layout.description.axis, -np.inf if layout.has_scores else 0
        for pair in vectors(y[rows], reference[rows], axis, layout.real, filler) if y.size else ():
            total.add(kl_divergences(*pair, are_logits=layout.has_scores))
        return total

    def combine(self, batches: Iterable[Mean]) -> Mean:
        total = Mean()
        for each in batches:
            total.merge(each)
        return total

    def error(self, totals: Mean) -> float:
        return math.nan if totals.value is None else math.sqrt(totals.value)

    def directions(self, reference: Mean) -> "FisherDirections":
        return FisherDirections(self.ports[0].name, reference.count, self._layout)

    def _layout(self, outputs: Outputs) -> Layout:
        return self._drift.layouts(outputs)[self.ports[0].name]


class FisherDirections:
    """Random directions whose covariance is the Fisher information of each distribution."""

    groups = 1

    def __init__(self, name: str, positions: int, layout: Callable[[Outputs], Layout]) -> None:
        self._name, self._positions, self._layout = name, max(positions, 1), layout

    def error(self, squares: np.ndarray) -> float:
        return math.sqrt(squares[0])

    def seeds(self, outputs: Outputs, probes: int) -> Seeds:
        y, layout = outputs.run.resident[self._name], self._layout(outputs)
        axis, rng = layout.description.axis, np.random.default_rng(outputs.state.number)
        size, device = (2 * self._positions * probes) ** -0.5, device_of(y)
        xp = device.xp
        found = xp.empty((probes, *xp.moveaxis(y, axis, -1).shape), y.dtype)
        scores, counted = (
            xp.moveaxis(x, axis, -1).reshape(-1, y.shape[axis]) for x in (y, layout.counted(y))
        )
        step = max(device.workspace_values // _TEMPORARIES // max(y.shape[axis], 1), 1)
        for start in range(0, len(scores) if y.size else 0, step):
            rows = slice(start, start + step)
            for direction in found.reshape(probes, *scores.shape):
                drawn = np.frombuffer(rng.bytes(-(-scores[rows].size // 8)), np.uint8)
                bits = xp.unpackbits(device.upload(drawn))
                signs = bits[: scores[rows].size].reshape(scores[rows].shape).astype(y.dtype)
                signs *= 2 * size
                signs -= size
                direction[rows] = _along(scores[rows], counted[rows], signs, layout.has_scores)
        directions = [xp.moveaxis(each, -1, axis) for each in found]
        return Seeds({self._name: directions}, np.zeros(probes, int))


def _along(rows: Array, counted: Array, signs: Array, are_logits: bool) -> Array:
    """Return random signs times a square root of each row's Fisher information."""
    xp = namespace(rows)
    if not are_logits:
        return xp.where(counted, signs / xp.sqrt(xp.maximum(rows, _LEAST_PROBABILITY)), 0)
    roots = xp.where(counted, rows, rows.dtype.type(-np.inf))
    roots -= xp.maximum(roots.max(1, keepdims=True), np.finfo(rows.dtype).min)
    roots *= 0.5
    xp.exp(roots, roots)
    shares = xp.square(roots)
    totals = xp.maximum(shares.sum(1, keepdims=True), 1)  # Only a row of padding has less.
    signs *= roots
    shares *= signs.sum(1, keepdims=True) / totals
    signs -= shares
    signs /= xp.sqrt(totals)
    return signs
