"""The statistics that are gathered while a tensor is rounded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True, slots=True)
class Statistics:
    """One tensor's figures. Kernels write them as a row of float64, in this order."""

    absmax: float = 0  # Largest finite magnitude before rounding.
    overflows: float = 0  # Finite values that became infinite, or saturated.
    underflows: float = 0  # Nonzero values that became zero.
    infinities: float = 0  # Values that were infinite before rounding.
    nans: float = 0
    broken: float = 0  # Values that are not finite where the reference is.
    squared_error: float = 0  # Of values divided by `scale`, so that no square overflows.
    squared_reference: float = 0
    scale: float = 0
    count: float = 0  # Of all values, where a scaled format counts what it clips as overflows.

    @classmethod
    def from_row(cls, row: Sequence[float]) -> "Statistics":
        return cls(*row)

    @property
    def drift(self) -> float:
        """‖y - reference‖ / ‖reference‖, over the places where the reference is finite."""
        if self.broken or (self.squared_error and not self.squared_reference):
            return math.inf
        return math.sqrt(self.squared_error / self.squared_reference) if self.squared_error else 0.0

    @property
    def changed_share(self) -> float:
        """The share of values that differ from the reference, for integers and booleans."""
        return 1.0 if self.broken else self.squared_error / (self.squared_reference or 1)

    def __add__(self, other: "Statistics") -> "Statistics":
        """Return the statistics of both tensors taken together."""
        scale = max(self.scale, other.scale)
        mine, theirs = ((part.scale / (scale or 1)) ** 2 for part in (self, other))
        return Statistics(
            max(self.absmax, other.absmax),
            self.overflows + other.overflows,
            self.underflows + other.underflows,
            self.infinities + other.infinities,
            self.nans + other.nans,
            self.broken + other.broken,
            self.squared_error * mine + other.squared_error * theirs,
            self.squared_reference * mine + other.squared_reference * theirs,
            scale,
            self.count + other.count,
        )


COLUMNS = {field.name: column for column, field in enumerate(fields(Statistics))}


class ScoreRows(NamedTuple):
    """A comparison of two tables of logits, with a figure of each kind for each of their rows.

    Where the logits are not all finite, some figure of that row is not either.
    """

    squared_error: np.ndarray  # The first four leave out the scores that the reference bans.
    squared_reference: np.ndarray
    centred_error: np.ndarray  # The same two sums, of scores less their mean.
    centred_reference: np.ndarray
    divergence: np.ndarray  # KL(reference ‖ run), in nats.
    log_total: np.ndarray  # Of the exponentials of the run's scores.
    top: np.ndarray  # The first class with the highest score.
    reference_top: np.ndarray

    def of(self, rows: Any) -> "ScoreRows":
        return ScoreRows(*(column[rows] for column in self))
