"""Summing the projections of all batches into the errors to expect."""

import math

import numpy as np

from explorer.analysis.sensitivity.estimator import Key, Projections
from explorer.objectives.base import Directions


class Estimates:
    def __init__(self, directions: Directions) -> None:
        self._directions = directions
        self._squares: dict[Key, np.ndarray] = {}  # For each group of directions.
        self._unknown: set[Key] = set()

    def add(self, batch: Projections) -> None:
        self._unknown |= batch.unknown
        with np.errstate(all="ignore"):
            for key, values in batch.values.items():
                squares = np.bincount(batch.groups, (values**2).sum(1), self._directions.groups)
                self._squares[key] = self._squares.get(key, 0) + squares

    def errors(self, share: float) -> dict[Key, float]:
        """Return those that are not zero, with NaN where a gradient cannot tell.

        ``share`` is how much of the data the batches were.
        """
        with np.errstate(all="ignore"):
            found = {key: self._directions.error(x / share) for key, x in self._squares.items()}
        return found | dict.fromkeys(self._unknown, math.nan)
