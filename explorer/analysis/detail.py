"""One layer from close by: the magnitudes of its values, and the channels that err most."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.devices import Array
from explorer.graph.graph import Graph
from explorer.graph.roles import MASK_FLOOR, roles_of
from explorer.plan.plan import Plan
from explorer.runtime.batch_pass import Cancelled
from explorer.runtime.replay import Replay
from explorer.runtime.worker import Cancel

_CHUNK = 2**20  # Values at a time, since logits and embeddings are too large to copy freely.
_CHANNELS = 5


@dataclass(frozen=True)
class Histogram:
    counts: Mapping[int, int]  # For each k, of the magnitudes from 2^k to below 2^(k + 1).
    zeros: int
    largest: float  # Of the finite magnitudes.


@dataclass(frozen=True)
class Channel:
    index: int
    share: float  # Of the layer's squared error. NaN if that is infinite.
    drift: float
    largest: float  # Of the reference's magnitudes.


@dataclass(frozen=True, kw_only=True)
class Detail:
    """One layer's values over all batches, without those inside an If or a Loop."""

    weights: Histogram
    activations: Histogram  # In the reference: all that its operators read and write, but masks.
    channels: tuple[Channel, ...]  # Of its output, with the largest share of the error first.
    axis: int  # Of the channels.


def detail_of(evaluator: Evaluator, plan: Plan, path: str, cancelled: Cancel) -> Detail:
    plan[path]  # It raises if there is no such layer.
    evaluator = evaluator.measuring(plan)
    graph, roles = evaluator.graph, roles_of(evaluator.graph)
    nodes = [graph.nodes[index] for index in graph.layers[path]]
    names = {name for node in nodes for name in (*node.value_inputs(), *node.outputs)}
    names = (names & roles.floats) - roles.protected
    weights = _Magnitudes()
    for name in names & roles.parameters:
        weights.add(graph.weights[name])

    made = {name: place for place, unit in enumerate(graph.units) for name in unit.outputs}
    made |= {port.tensor: 0 for port in graph.inputs}
    computed = (names & made.keys()) - roles.saturating
    outputs = [name for node in nodes for name in node.outputs if name in computed]
    output = ([name for name in outputs if name in roles.layer_outputs] or outputs or [""])[-1]
    axis = _channel_axis(graph, output, evaluator.shapes)

    def tensors(replay: Replay, batch: int, wanted: set[str]) -> Iterator[tuple[str, np.ndarray]]:
        needs: dict[int, set[str]] = {}
        for name in wanted:
            needs.setdefault(made[name], set()).add(name)
        for place, values in replay.walk(batch, needs):
            yield from ((name, _on_host(evaluator, values[name])) for name in needs[place])

    def measure(reference: Replay, ours: Replay) -> tuple[_Magnitudes, _ChannelErrors]:
        activations, errors = _Magnitudes(), _ChannelErrors()
        for batch, feeds in enumerate(evaluator.batches):
            if cancelled():
                raise Cancelled
            for name, x in tensors(reference, batch, computed):
                keep = x > MASK_FLOOR if name in roles.masks else None
                activations.add(x if keep is None else x[keep])
                if name == output and x.ndim:
                    (y,) = dict(tensors(ours, batch, {name})).values()
                    real = evaluator.padding.real_positions(feeds, name, x.shape)
                    errors.add(y, x, axis, _counted(x, keep, real))
        return activations, errors

    with evaluator.replaying(plan) as (reference, ours):
        activations, errors = reference.retrying(lambda: measure(reference, ours))
    return Detail(
        weights=weights.histogram(),
        activations=activations.histogram(),
        channels=errors.worst(),
        axis=axis,
    )


def _on_host(evaluator: Evaluator, x: Array) -> np.ndarray:
    return np.asarray(evaluator.device.download(evaluator.device.widen(x)))


def _counted(x: np.ndarray, keep: np.ndarray | None, real: np.ndarray | None) -> np.ndarray:
    """Leave out what the drift leaves out: masks, padding and values that are not finite."""
    counted = np.isfinite(x) if keep is None else np.isfinite(x) & keep
    if real is not None:
        counted[~real] = False
    return counted


def _channel_axis(graph: Graph, name: str, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Return the axis of channels: 1 for images, attention and convolved sequences."""
    rank = len(shapes.get(name, ()))
    if rank != 3:
        return 1 if rank > 1 else 0
    producers = {output: node for node in graph.nodes for output in node.outputs}
    while (node := producers.pop(name, None)) and not node.operator.moves:
        if node.op.startswith("Conv") or node.op.endswith("Pool"):
            return 1
        if node.operator.product:
            break
        name = next((each for each in node.value_inputs() if each in producers), "")
    return 2


class _Magnitudes:
    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._zeros, self._largest = 0, 0.0

    def add(self, x: np.ndarray) -> None:
        flat = x.reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            part = flat[start : start + _CHUNK]
            part = abs(part.astype(np.float32) if part.itemsize < 4 else part)
            self._zeros += part.size - int(np.count_nonzero(part))
            if (part := part[(part > 0) & (part < np.inf)]).size:
                powers = np.frexp(part)[1] - 1
                counts = enumerate(np.bincount(powers - powers.min()).tolist(), int(powers.min()))
                self._counts += Counter(dict(counts))
                self._largest = max(self._largest, float(part.max()))

    def histogram(self) -> Histogram:
        return Histogram(dict(sorted(self._counts.items())), self._zeros, self._largest)


class _ChannelErrors:
    def __init__(self) -> None:
        self._sums = np.zeros((3, 0))  # The squared error, the squared reference, its largest.

    def add(self, y: np.ndarray, reference: np.ndarray, axis: int, counted: np.ndarray) -> None:
        if y.shape != reference.shape or not y.size:
            return
        count = y.shape[axis]
        # An axis may be longer in one batch than in another.
        self._sums = np.pad(self._sums, ((0, 0), (0, max(count - self._sums.shape[1], 0))))
        errors, squares, largest = self._sums[:, :count]
        rows = [np.moveaxis(each, axis, -1).reshape(-1, count) for each in (y, reference, counted)]
        step = max(_CHUNK // count, 1)
        for start in range(0, len(rows[0]), step):
            ours, theirs, keep = (each[start : start + step] for each in rows)
            ours, theirs = (np.where(keep, each, 0).astype(np.float64) for each in (ours, theirs))
            with np.errstate(over="ignore"):
                errors += np.square(np.where(np.isnan(ours), np.inf, ours) - theirs).sum(0)
                squares += np.square(theirs).sum(0)
            np.maximum(largest, abs(theirs).max(0), out=largest)

    def worst(self) -> tuple[Channel, ...]:
        errors, squares, largest = self._sums
        with np.errstate(all="ignore"):
            shares, drifts = errors / errors.sum(), np.sqrt(errors / squares)
        return tuple(
            Channel(index, float(shares[index]), float(drifts[index]), float(largest[index]))
            for index in np.lexsort((-largest, -errors))[:_CHANNELS].tolist()
            if errors[index]
        )
