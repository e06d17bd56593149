"""Dividing an output into parts, so that large values cannot hide the error of small ones."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU, Array, device_of
from explorer.devices.base import StatsRequest
from explorer.devices.statistics import Statistics
from explorer.formats.floats import format_of
from explorer.objectives.output_kinds import Description, Kind
from explorer.objectives.pieces import Pieces

_CHUNK = 2**18  # Scores that are centred at a time, since a language model's are too many to copy.
_LARGE = 2**14  # Values of one sample.


class Part(NamedTuple):
    piece: str | None = None  # The tensor that it comes from. None for the whole output.
    centred: bool = False  # Scores less their mean at each position, which a Softmax ignores.


WHOLE = Part()
Parts = dict[Part, Statistics]


@dataclass(frozen=True)
class Layout:
    """What counts in one batch's output, and how it divides into parts."""

    description: Description
    real: np.ndarray | None = None  # Flags for its first two axes, false on padding.
    floor: float | None = None  # Values at or below it are masked or banned, and do not count.
    pieces: Pieces | None = None

    @property
    def has_scores(self) -> bool:
        return self.description.kind is Kind.LOGITS

    def compare(self, y: np.ndarray, reference: np.ndarray) -> Parts:
        """Return each part's statistics."""
        keep = self.real
        parts = {WHOLE: compare(y, reference, keep, self.floor)}
        if y.shape != reference.shape or not self._divides(reference):
            return parts
        if self.floor is not None:  # A NaN ruins the Softmax even in the place of a banned score.
            ruined = (reference <= self.floor) & ~(y < np.inf)
            count = (ruined if keep is None else ruined[keep]).sum() if self.has_scores else 0
            parts[WHOLE] += Statistics(broken=int(count))
        for part, ours, theirs in self._chunks(y, reference, keep):
            parts[part] = parts.get(part, Statistics()) + compare(ours, theirs, None, None)
        return parts

    def by_sample(self, y: np.ndarray, reference: np.ndarray) -> dict[Part, np.ndarray]:
        """Return each part's squared errors and squared norms, as (2, samples) along axis 0."""
        if y.shape != reference.shape:
            return {WHOLE: np.stack([np.full(len(reference), np.inf), np.ones(len(reference))])}
        if y.size >= _LARGE * len(y) > 0:  # The kernels are then quicker, even a sample at a time.
            each = [
                self.of_sample(at).compare(y[at, None], reference[at, None]) for at in range(len(y))
            ]
            parts = dict.fromkeys(part for own in each for part in own)
            return {p: np.transpose([_squares(own.get(p)) for own in each]) for p in parts}
        step = max(_CHUNK * len(y) // max(y.size, 1), 1)
        chunks = (slice(start, start + step) for start in range(0, max(len(y), 1), step))
        found = [self.of_sample(rows)._sums(y[rows], reference[rows]) for rows in chunks]
        return {part: np.hstack([each[part] for each in found]) for part in found[0]}

    def _sums(self, y: np.ndarray, reference: np.ndarray) -> dict[Part, np.ndarray]:
        counted, count = self.counted(reference), len(y)
        if not format_of(reference.dtype):
            pair = np.stack([(y != reference) & counted, counted])
            return {WHOLE: pair.reshape(2, count, -1).sum(2, np.float64)}
        with np.errstate(all="ignore"):
            theirs = np.where(counted, reference, 0).astype(np.float64)
            errors = np.where(counted, y - theirs, 0)
        axis, numbers = self.description.axis, self.pieces and self.pieces.numbers

        def squares(x: np.ndarray, is_centred: bool, pieces: np.ndarray | None) -> np.ndarray:
            if is_centred and x.size:
                given = (
                    each if each is None else np.moveaxis(each, axis, -1)
                    for each in (x, counted, pieces)
                )
                values, flags, own = (a if a is None else a.reshape(-1, a.shape[-1]) for a in given)
                assert values is not None
                assert flags is not None
                x, pieces = np.where(flags, _centred(values, flags, own), 0), own
            x = x.reshape(count, x.size // max(count, 1))
            with np.errstate(all="ignore"):
                if pieces is None or self.pieces is None:
                    sums = np.einsum("sv,sv->s", x, x)[:, None]
                else:
                    width = len(self.pieces.names)
                    places = np.arange(count)[:, None] * width + pieces.reshape(x.shape)
                    sums = np.bincount(places.ravel(), (x * x).ravel(), count * width).reshape(
                        count, width
                    )
            return np.where(np.isnan(sums), np.inf, sums)

        found: dict[Part, np.ndarray] = {}
        for pieces in (None,) if numbers is None else (None, numbers):
            names = self.pieces.names if self.pieces and pieces is not None else [None]
            for is_centred in (False, True)[: 1 + self.has_scores]:
                sums = np.stack([squares(x, is_centred, pieces) for x in (errors, theirs)])
                found |= {Part(name, is_centred): sums[..., at] for at, name in enumerate(names)}
        return found

    def of_sample(self, sample: int | slice) -> "Layout":
        """Return the layout of a batch that has just this sample, or these."""
        rows = sample if isinstance(sample, slice) else slice(sample, sample + 1)
        real = None if self.real is None else self.real[rows]
        pieces = self.pieces and Pieces(self.pieces.numbers[rows], self.pieces.names)
        return Layout(self.description, real, self.floor, pieces)

    def counted(self, reference: Array) -> Array:
        """Return flags for the values that count, on the device of the values."""
        counted = np.isfinite(reference)
        if self.floor is not None:
            counted &= reference > self.floor
        if self.real is not None:
            counted[device_of(reference).upload(~self.real)] = False
        return counted

    def parts(
        self, y: np.ndarray, reference: np.ndarray
    ) -> dict[Part, tuple[np.ndarray, np.ndarray]]:
        """Return each part's values that count, from the run and from the reference."""
        counted = self.counted(reference)
        chunks = {WHOLE: [(y[counted], reference[counted])]}
        if self._divides(reference):
            for part, ours, theirs in self._chunks(y, reference, self.real):
                counted = np.isfinite(theirs)
                chunks.setdefault(part, []).append((ours[counted], theirs[counted]))
        joined = {
            part: [np.concatenate(x) for x in zip(*each, strict=True)]
            for part, each in chunks.items()
        }
        return {part: (a, b) for part, (a, b) in joined.items() if b.any() or part == WHOLE}

    def _divides(self, reference: np.ndarray) -> bool:
        has_parts = self.has_scores or self.pieces is not None
        return has_parts and reference.size > 0 and format_of(reference.dtype) is not None

    def _chunks(
        self, y: np.ndarray, reference: np.ndarray, keep: np.ndarray | None
    ) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Yield the parts other than the whole, in chunks, with NaN for what does not count."""
        axis = self.description.axis if self.has_scores else -1

        def rows(x: np.ndarray) -> np.ndarray:
            x = np.moveaxis(np.atleast_1d(x), axis, -1)
            return x.reshape(-1, x.shape[-1])

        if keep is not None:
            keep = rows(np.broadcast_to(keep[(..., *[None] * (y.ndim - keep.ndim))], y.shape))
        pieces = None if self.pieces is None else rows(self.pieces.numbers)
        y, reference = rows(y), rows(reference)
        step = max(_CHUNK // y.shape[1], 1)
        for chunk in (slice(start, start + step) for start in range(0, len(y), step)):
            ours, theirs = y[chunk], reference[chunk]
            counted = np.isfinite(theirs) if keep is None else np.isfinite(theirs) & keep[chunk]
            if self.floor is not None:
                counted &= theirs > self.floor
            if not counted.any():
                continue
            if not counted.all():
                ours, theirs = (np.where(counted, x, np.nan) for x in (ours, theirs))
            if self.has_scores:
                yield Part(None, True), _centred(ours, counted), _centred(theirs, counted)
            if pieces is None or self.pieces is None:
                continue
            forms = {False: [ours, theirs]}
            if self.has_scores:
                forms[True] = [_centred(x, counted, pieces[chunk]) for x in (ours, theirs)]
            for number, own in _grouped(pieces[chunk].reshape(-1)):
                for is_centred, (a, b) in forms.items():
                    part = Part(self.pieces.names[number], is_centred)
                    yield part, a.reshape(-1)[own], b.reshape(-1)[own]


def row_means(
    x: np.ndarray, counted: np.ndarray, pieces: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the number of the values that count in each row, or piece of a row."""
    with np.errstate(all="ignore"):
        if pieces is None:
            counts = np.count_nonzero(counted, 1, keepdims=True)
            where = True if counted.all() else counted
            sums = x.sum(1, np.float64, keepdims=True, where=where)
        else:
            groups = np.arange(len(x))[:, None] * (int(pieces.max()) + 1) + pieces
            sums = np.bincount(groups.ravel(), np.where(counted, x, 0).ravel())[groups]
            counts = np.bincount(groups.ravel(), counted.ravel())[groups]
        return (sums / np.maximum(counts, 1)).astype(x.dtype), counts


def _squares(found: Statistics | None) -> tuple[float, float]:
    if found is None:
        return 0, 0
    unit = found.scale * found.scale
    return math.inf if found.broken else found.squared_error * unit, found.squared_reference * unit


def _centred(x: np.ndarray, counted: np.ndarray, pieces: np.ndarray | None = None) -> np.ndarray:
    with np.errstate(all="ignore"):
        return x - row_means(x, counted, pieces)[0]


def compare(
    y: np.ndarray, reference: np.ndarray, keep: np.ndarray | None, floor: float | None
) -> Statistics:
    """Return the statistics of two arrays as wholes. ``keep`` has flags for their leading axes."""
    if y.shape != reference.shape:
        return Statistics(broken=1)
    if fmt := format_of(y.dtype):
        row = CPU.statistics_table(1)[0]
        CPU.round(y, fmt, probe=StatsRequest(row, reference, floor, keep))
        return Statistics.from_row(row.tolist())
    changed = y != reference if keep is None else (y != reference)[keep]
    return Statistics(squared_error=int(changed.sum()), squared_reference=changed.size, scale=1)


def add_to(totals: dict[str, Parts], more: Mapping[str, Parts]) -> None:
    """Add a batch's statistics to those of each output."""
    for name, parts in more.items():
        total = totals.setdefault(name, {})
        for part, found in parts.items():
            total[part] = total[part] + found if part in total else found


def drift_of(parts: Parts, is_float: bool = True) -> float:
    """Return an output's drift, or for integers the share that changed. NaN if unmeasured."""
    whole = parts[WHOLE]
    if not (whole.squared_reference or whole.squared_error or whole.broken):
        return math.nan
    if not is_float:
        return whole.changed_share
    # A part that is all zero has no size of its own, and its error counts in the whole.
    return max(x.drift for part, x in parts.items() if x.squared_reference or part == WHOLE)


def worst(drifts: Iterable[float]) -> float:
    """Return the largest of those that are measured, or NaN if none is."""
    return max((drift for drift in drifts if not math.isnan(drift)), default=math.nan)


def _grouped(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each number that occurs, with its positions."""
    order = np.argsort(numbers, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
        if own.size:
            yield int(numbers[own[0]]), own
