"""What sensitivities and searches need of a measure of error."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from explorer.graph.graph import Port
from explorer.runtime.runner import Outputs

Totals = TypeVar("Totals")


@dataclass(frozen=True)
class Seeds:
    """Directions in one batch's outputs, from which backward passes start."""

    directions: dict[str, list[np.ndarray]]  # Equally many for each output, by name.
    groups: np.ndarray  # The group of each direction.
    is_exact: bool  # Each value of a sample's outputs has a direction of its own.


class Directions(Protocol):
    """A small change of the outputs is projected on directions, whose squares give its error."""

    groups: int  # How many sums of squares the error is made from.

    def seeds(self, outputs: Outputs, probes: int) -> Seeds:
        """Return about ``probes`` directions for each group, the same for the same batch."""

    def error(self, squares: np.ndarray) -> float:
        """Return the error, from each group's sum of squared projections over all batches."""


class Objective(Protocol[Totals]):
    """A measure of how far a run is from the reference. Squares of independent errors add up."""

    name: str  # The field of a Result that holds it. Its budget is `max_<name>`.
    ports: tuple[Port, ...]  # The outputs that it looks at.

    def reduce(self, outputs: Outputs, samples: np.ndarray | None = None) -> Totals:
        """Return the sums over one batch, or over the samples that are flagged."""

    def combine(self, batches: Iterable[Totals]) -> Totals:
        """Return the sums over several batches."""

    def error(self, totals: Totals) -> float:
        """Return the error of a run, or NaN if nothing could be compared."""

    def directions(self, reference: Totals) -> Directions:
        """Return the directions for backward passes, given the sums of the reference's run."""
