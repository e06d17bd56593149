"""Random directions in the outputs, along which the mean squared move is a part's squared drift.

The directions come in groups, and each group gives one squared drift. A piece of an output has a
group of its own, unless there are many. Scores have centred directions, and a last group for their
means, so that both of their drifts follow.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from explorer.devices.statistics import Statistics
from explorer.objectives.base import Seeds
from explorer.objectives.parts import Layout, Part, Parts, row_means
from explorer.runtime.runner import Outputs
from explorer.runtime.samples import samples_in

_GROUPS = 4  # Pieces beyond so many share a group, whose drift is then an upper bound.


@dataclass(frozen=True)
class _Pieces:
    """Tables with an entry for each piece of an output."""

    group: np.ndarray  # -1 where the reference is all zero.
    scale: np.ndarray  # One over its norm.
    centred_scale: np.ndarray  # The same for centred scores, and else 0.


class PartDirections:
    groups = _GROUPS + 1

    def __init__(
        self, reference: Mapping[str, Parts], layouts: Callable[[Outputs], Mapping[str, Layout]]
    ) -> None:
        """``reference`` has the statistics of the float outputs, over all batches."""
        self._layouts, self._outputs = layouts, dict[str, _Pieces]()
        self._shares = np.zeros(_GROUPS)  # Of the scores' squared norm, what centring leaves.
        count = 0
        for name, parts in reference.items():
            last = max((part.piece for part in parts if part.piece is not None), default=None)
            numbers = [None] if last is None else range(last + 1)
            scale, centred = (
                np.array([_inverse_norm(parts.get(Part(n, form))) for n in numbers])
                for form in (False, True)
            )
            group = np.where(scale > 0, (count + np.cumsum(scale > 0) - 1) % _GROUPS, -1)
            count += int((scale > 0).sum())
            scores = centred > 0
            np.maximum.at(self._shares, group[scores], (scale[scores] / centred[scores]) ** 2)
            self._outputs[name] = _Pieces(group, scale, centred)
        self._count = min(count, _GROUPS)

    def error(self, squares: np.ndarray) -> float:
        own, of_means = squares[:_GROUPS], squares[_GROUPS]
        return math.sqrt(np.maximum(own, self._shares * own + of_means).max())

    def seeds(self, outputs: Outputs, probes: int) -> Seeds:
        layouts, samples = self._layouts(outputs), samples_in(outputs.state.feeds)
        rng = np.random.default_rng(outputs.state.number)
        batch = {
            name: _Output(outputs.run[name], layouts[name], pieces, samples)
            for name, pieces in self._outputs.items()
            if outputs.run[name].size
        }
        probes = min(probes, max(2 * probes // max(self._count, 1), 2))
        directions: dict[str, list[np.ndarray]] = {name: [] for name in batch}
        groups, is_exact = list[int](), True
        for group in range(self._count):
            masks = {name: output.mask(group) for name, output in batch.items()}
            widths = {name: output.width(masks[name]) for name, output in batch.items()}
            width, offset = max(sum(widths.values()), 1), 0
            repeats = probes // width
            count = repeats * width or probes
            for name, output in batch.items():
                places = output.places(masks[name]) + offset if repeats else None
                for probe in range(count):
                    own = masks[name] if places is None else masks[name] & (places == probe % width)
                    directions[name].append(output.direction(own, repeats or count, rng))
                offset += widths[name]
            groups += [group] * count
            is_exact &= repeats > 0
        if self._shares.any():
            for name, output in batch.items():
                directions[name].append(output.direction_of_means(rng))
            groups.append(_GROUPS)
            is_exact &= sum(output.means_per_sample for output in batch.values()) == 1
        return Seeds(directions if groups else {}, np.array(groups, int), is_exact)


class _Output:
    """One batch of one output."""

    def __init__(self, y: np.ndarray, layout: Layout, pieces: _Pieces, samples: int) -> None:
        self._layout, self._dtype, self._counted = layout, y.dtype, np.asarray(layout.counted(y))
        self._rows = samples if y.shape[:1] == (samples,) else 1
        # A piece that was never counted has no entry.
        last = len(pieces.group) - 1
        numbers = 0 if layout.pieces is None else np.minimum(layout.pieces, last)
        self._group, self._scale = pieces.group[numbers], pieces.scale[numbers]
        self._centred_scale = pieces.centred_scale[numbers]
        positions = y.size // self._rows // y.shape[layout.description.axis] if y.ndim else 1
        self.means_per_sample = positions * int((pieces.centred_scale > 0).sum())

    def mask(self, group: int) -> np.ndarray:
        return np.asarray(self._counted & (self._group == group))

    def width(self, mask: np.ndarray) -> int:
        return int(np.count_nonzero(mask.reshape(self._rows, -1), 1).max())

    def places(self, mask: np.ndarray) -> np.ndarray:
        """Number the chosen values within each sample."""
        return mask.reshape(self._rows, -1).cumsum(1).reshape(mask.shape) - 1

    def direction(self, mask: np.ndarray, share: int, rng: np.random.Generator) -> np.ndarray:
        signs = (mask * (rng.integers(0, 2, mask.shape, np.int8) * 2 - 1)).astype(self._dtype)
        scale = np.where(self._centred_scale > 0, self._centred_scale, self._scale)
        if self.means_per_sample:
            means, _ = self._means(signs)
            signs -= np.where(self._counted & (self._centred_scale > 0), means, 0)
        return np.asarray(signs * (scale / math.sqrt(share)).astype(self._dtype))

    def direction_of_means(self, rng: np.random.Generator) -> np.ndarray:
        if not self.means_per_sample:
            return np.zeros(self._counted.shape, self._dtype)
        means, counts = self._means(rng.random(self._counted.shape, np.float32) - 0.5)
        size = (np.sign(means) / np.sqrt(np.maximum(counts, 1)) * self._scale).astype(self._dtype)
        return np.where(self._counted & (self._centred_scale > 0), size, 0)

    def _means(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the mean of the scores at each position, and their count, ready to broadcast."""
        axis, pieces = self._layout.description.axis, self._layout.pieces
        leading = np.moveaxis(x, axis, -1).shape[:-1]

        def rows(each: np.ndarray) -> np.ndarray:
            return np.moveaxis(each, axis, -1).reshape(-1, each.shape[axis])

        found = row_means(rows(x), rows(self._counted), None if pieces is None else rows(pieces))
        return (np.moveaxis(each.reshape(*leading, -1), -1, axis) for each in found)


def _inverse_norm(found: Statistics | None) -> float:
    if found is None or not found.squared_reference:
        return 0
    return 1 / (math.sqrt(found.squared_reference) * found.scale)
