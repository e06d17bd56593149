"""Random directions in the outputs, along which the mean squared move is a part's squared drift.

The directions come in groups, and each group gives one squared drift. A piece of an output has a
group of its own, unless there are many. Scores have centred directions, and a last group for their
means, so that both of their drifts follow.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from explorer.devices.statistics import Statistics
from explorer.objectives.base import Seeds
from explorer.objectives.parts import Layout, Part, Parts, row_means
from explorer.runtime.runner import Outputs
from explorer.runtime.samples import samples_in

_GROUPS = 4  # Pieces beyond so many share a group, whose drift is then an upper bound.


class _Weight(NamedTuple):
    """How the directions treat one piece of an output."""

    group: int = -1  # It stays so where the reference is all zero.
    scale: float = 0  # One over its norm.
    centred_scale: float = 0  # The same for centred scores, and else 0.


class PartDirections:
    groups = _GROUPS + 1

    def __init__(
        self, reference: Mapping[str, Parts], layouts: Callable[[Outputs], Mapping[str, Layout]]
    ) -> None:
        """``reference`` has the statistics of the float outputs, over all batches."""
        self._layouts = layouts
        # By output and by whether it is taken in pieces. Joined scores count both ways.
        self._views: dict[tuple[str, bool], dict[str | None, _Weight]] = {}
        self._shares = np.zeros(_GROUPS)  # Of the scores' squared norm, what centring leaves.
        count = 0
        for name, parts in reference.items():
            pieces = dict.fromkeys(part.piece for part in parts if part.piece is not None)
            for piece in (*pieces, *[None] * (not pieces or Part(None, True) in parts)):
                scale, centred = (_inverse_norm(parts.get(Part(piece, x))) for x in (False, True))
                if scale:
                    group, count = count % _GROUPS, count + 1
                    view = self._views.setdefault((name, piece is not None), {})
                    view[piece] = _Weight(group, scale, centred)
                    self._shares[group] = max(
                        self._shares[group], centred and (scale / centred) ** 2
                    )
        self._count = min(count, _GROUPS)

    def error(self, squares: np.ndarray) -> float:
        own, of_means = squares[:_GROUPS], squares[_GROUPS]
        return math.sqrt(np.maximum(own, self._shares * own + of_means).max())

    def seeds(self, outputs: Outputs, probes: int) -> Seeds:
        layouts, samples = self._layouts(outputs), samples_in(outputs.state.feeds)
        rng = np.random.default_rng(outputs.state.number)
        batch = {
            (name, is_split): _Output(outputs.run[name], layouts[name], is_split, weights, samples)
            for (name, is_split), weights in self._views.items()
            if outputs.run[name].size
        }
        probes = min(probes, max(2 * probes // max(self._count, 1), 2))
        directions: dict[tuple[str, bool], list[np.ndarray]] = {name: [] for name in batch}
        groups = list[int]()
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
        if self._shares.any():
            for name, output in batch.items():
                directions[name].append(output.direction_of_means(rng))
            groups.append(_GROUPS)
        summed: dict[str, list[np.ndarray]] = {}
        for (whole, _), new in directions.items():
            old = summed.get(whole)
            summed[whole] = [a + b for a, b in zip(old, new, strict=True)] if old else new
        return Seeds(summed, np.array(groups, int))


class _Output:
    """One batch of one output."""

    def __init__(
        self,
        y: np.ndarray,
        layout: Layout,
        is_split: bool,
        weights: Mapping[str | None, _Weight],
        samples: int,
    ) -> None:
        self._layout, self._dtype, self._counted = layout, y.dtype, np.asarray(layout.counted(y))
        self._rows = samples if y.shape[:1] == (samples,) else 1
        pieces = layout.pieces if is_split else None
        self._numbers, names = (
            pieces.numbers if pieces else None,
            pieces.names if pieces else [None],
        )
        table = np.array([weights.get(name, _Weight()) for name in names]).T
        chosen = table[:, 0 if self._numbers is None else self._numbers]
        self._group, self._scale, self._centred_scale = map(np.asarray, chosen)
        positions = y.size // self._rows // y.shape[layout.description.axis] if y.ndim else 1
        self.means_per_sample = positions * int((table[2] > 0).sum())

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
        axis, pieces = self._layout.description.axis, self._numbers
        leading = np.moveaxis(x, axis, -1).shape[:-1]

        def rows(each: np.ndarray) -> np.ndarray:
            return np.moveaxis(each, axis, -1).reshape(-1, each.shape[axis])

        found = row_means(rows(x), rows(self._counted), None if pieces is None else rows(pieces))
        return (np.moveaxis(each.reshape(*leading, -1), -1, axis) for each in found)


def _inverse_norm(found: Statistics | None) -> float:
    if found is None or not found.squared_reference:
        return 0
    return 1 / (math.sqrt(found.squared_reference) * found.scale)
