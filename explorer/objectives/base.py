"""What sensitivities and searches need of a measure of error."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from explorer.devices import Array
from explorer.graph.graph import Port
from explorer.objectives.samplewise import Losses
from explorer.runtime.runner import Outputs

Totals = TypeVar("Totals")


@dataclass(frozen=True)
class Seeds:
    """Directions in one batch's outputs, from which backward passes start."""

    directions: dict[str, list[Array]]  # Equally many for each output, by name.
    groups: np.ndarray  # The group of each direction.


class Directions(Protocol):
    """A small change of the outputs is projected on directions, whose squares give its error."""

    groups: int  # How many sums of squares the error is made from.

    def seeds(self, outputs: Outputs, probes: int) -> Seeds:
        """Return about ``probes`` directions for each group, the same for the same batch."""

    def error(self, squares: np.ndarray) -> float:
        """Return the error, from each group's sum of squared projections over all batches."""


class Objective(Protocol[Totals]):
    """A measure of how far a run is from the reference. Squares of independent errors add up."""

    name: str  # Of the measure that users see. Its budget is `max_<name>`.
    ports: tuple[Port, ...]  # The outputs that it looks at.

    def error_of(self, measure: float) -> float:
        """Return the error that a value of the measure stands for."""

    def measure_of(self, error: float) -> float: ...

    def reduce(self, outputs: Outputs) -> Totals:
        """Return the sums over one batch."""

    def losses(self, outputs: Outputs, count: int) -> Losses:
        """Return one batch's measure for each of its ``count`` samples, or with 1 as a whole."""

    def for_other_batches(self) -> "Objective[Totals]":
        """Return a copy that has forgotten what it knows of each batch by its number."""

    def combine(self, batches: Iterable[Totals]) -> Totals:
        """Return the sums over several batches."""

    def error(self, totals: Totals) -> float:
        """Return the error of a run, or NaN if nothing could be compared."""

    def directions(self, reference: Totals) -> Directions:
        """Return the directions for backward passes, given the sums of the reference's run."""
