"""Summing the projections of all batches into estimated errors."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from explorer.analysis.sensitivity.estimator import Key, Projections
from explorer.objectives.base import Directions

_MOST_SIGNED = 8192  # Projections, over all batches, for which signs are kept.


class Estimates:
    def __init__(self, directions: Directions) -> None:
        self._directions = directions
        self._squares: dict[Key, np.ndarray] = {}  # For each group of directions.
        self._unknown: set[Key] = set()
        self._samples = self._ranked_samples = 0.0
        self._signed: list[Projections] | None = []

    def add(self, batch: Projections, ranked: np.ndarray | None) -> None:
        """Add the next batch. ``ranked`` flags the samples that count towards ``errors``."""
        share = 1.0 if ranked is None else float(ranked.mean())
        columns = 1.0 if ranked is None else np.append(ranked, share)
        self._samples += batch.samples
        self._ranked_samples += batch.samples * share
        self._unknown |= batch.unknown
        with np.errstate(all="ignore"):
            for key, values in batch.values.items():
                squares = self._sums(batch.groups, (values * values * columns).sum(1))
                self._squares[key] = self._squares.get(key, 0) + squares
        kept = None if self._signed is None or not batch.is_exact else [*self._signed, batch]
        fits = kept is not None and sum(math.prod(each.shape) for each in kept) <= _MOST_SIGNED
        self._signed = kept if fits else None

    @property
    def errors(self) -> dict[Key, float]:
        """Those that are not zero, with NaN where a gradient cannot tell."""
        scale = self._samples / (self._ranked_samples or 1)
        with np.errstate(all="ignore"):
            found = {key: self._directions.error(x * scale) for key, x in self._squares.items()}
        return found | dict.fromkeys(self._unknown, math.nan)

    @property
    def has_signs(self) -> bool:
        """Whether the outputs are so few that each had a backward pass of its own."""
        return bool(self._signed) and not self._unknown

    def signed(self, keys: Iterable[Key]) -> np.ndarray:
        """Return the summed projections of some changes, in which errors can cancel."""
        assert self._signed
        keys = list(keys)
        parts = [
            sum((batch.values[key] for key in keys if key in batch.values), np.zeros(batch.shape))
            for batch in self._signed
        ]
        return np.concatenate([part.ravel() for part in parts])

    def error_of(self, values: np.ndarray) -> float:
        """Return the error of a sum of what ``signed`` returns."""
        return self._directions.error(self._sums(self._signed_groups, values * values))

    def _sums(self, groups: np.ndarray, squares: np.ndarray) -> np.ndarray:
        return np.bincount(groups, squares, self._directions.groups)

    @functools.cached_property
    def _signed_groups(self) -> np.ndarray:
        return np.concatenate([np.repeat(x.groups, x.shape[1]) for x in self._signed or ()])
