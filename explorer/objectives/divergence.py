"""KL divergence as an objective. Its error is the root of the mean, so that squares add up."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from explorer.graph.graph import Port
from explorer.objectives.base import Seeds
from explorer.objectives.drift import Drift
from explorer.objectives.metrics import Mean, kl_divergences, vectors
from explorer.objectives.output_kinds import Kind
from explorer.objectives.parts import Layout
from explorer.runtime.runner import Outputs

_LEAST_PROBABILITY = 1e-12


class Divergence:
    """The KL divergence of one output's distributions from the reference's."""

    name = "kl_divergence"

    def __init__(self, drift: Drift, port: Port) -> None:
        self.ports: tuple[Port, ...] = (port,)
        self._drift = drift

    def reduce(self, outputs: Outputs, samples: np.ndarray | None = None) -> Mean:
        name, layout, total = self.ports[0].name, self._layout(outputs), Mean()
        y, reference, real = outputs.run[name], outputs.reference[name], layout.real
        y = y if y.shape == reference.shape else np.full_like(reference, np.nan)
        if samples is not None and reference.shape[:1] == samples.shape and reference.ndim > 1:
            y, reference, real = (
                y[samples],
                reference[samples],
                real if real is None else real[samples],
            )
        are_logits = layout.description.kind is Kind.LOGITS
        filler = -np.inf if are_logits else 0
        for pair in vectors(y, reference, layout.description.axis, real, filler) if y.size else ():
            total.add(kl_divergences(*pair, are_logits=are_logits))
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
        y, layout = outputs.run[self._name], self._layout(outputs)
        axis, rng = layout.description.axis, np.random.default_rng(outputs.state.number)
        counted, are_logits = layout.counted(y), layout.description.kind is Kind.LOGITS
        with np.errstate(all="ignore"):
            if are_logits:
                roots = np.where(counted, y, -np.inf)
                roots -= roots.max(axis, keepdims=True, initial=np.finfo(y.dtype).min)
                roots *= 0.5
                np.exp(roots, roots)
                sums = np.square(roots).sum(axis, keepdims=True)
                roots /= np.sqrt(np.maximum(sums, 1))
            else:
                roots = np.where(counted, 1 / np.sqrt(np.maximum(y, _LEAST_PROBABILITY)), 0)
        size, directions = (2 * self._positions * probes) ** -0.5, []
        for _ in range(probes):
            direction = roots * (rng.integers(0, 2, y.shape, np.int8) * 2 - 1)
            if are_logits:
                direction -= np.square(roots) * direction.sum(axis, keepdims=True)
            direction *= size
            directions.append(direction.astype(y.dtype, copy=False))
        return Seeds({self._name: directions}, np.zeros(probes, int), is_exact=False)
