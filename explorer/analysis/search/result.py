"""What a search returns."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from explorer.analysis.result import Result, format_bytes
from explorer.plan.plan import Plan, describe


@dataclass(frozen=True, kw_only=True)
class Point:
    """A plan that was run."""

    plan: Plan
    bytes: int  # Of its parameters.
    drift: float  # With validation data, the worse of the two.
    label: str = ""  # The format, for a plan that has one throughout.

    @functools.cached_property
    def description(self) -> str:
        return describe(self.plan)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SearchResult:
    plan: Plan
    result: Result
    met: bool  # False if no plan meets the budget. Then `plan` is the nearest.
    frontier: tuple[Point, ...]  # The plans than which none is both smaller and closer.
    uniform: tuple[Point, ...]
    runs: int  # How many plans were run, apart from the sensitivities.
    # On "ranking" and "held out" samples, or on "inputs" and "validation".
    drifts: Mapping[str, float]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        memory, reference = self.result.memory.parameters, self.result.reference_memory.parameters
        parts = ", ".join(f"{name} {drift:.2g}" for name, drift in self.drifts.items())
        summary = (
            f"{'Found' if self.met else 'The nearest is'} a plan of {format_bytes(memory)}, "
            f"{memory / (reference or 1):.0%} of the reference, in {self.runs} "
            f"run{'s' * (self.runs != 1)}. Its drift is {self.result.drift:.2g}"
        )
        return " ".join([f"{summary} ({parts})." if parts else f"{summary}.", *self.notes])


def frontier_of(points: Iterable[Point]) -> tuple[Point, ...]:
    """Return the points that no other beats, from the smallest."""
    kept: list[Point] = []
    for point in sorted(points, key=lambda each: (each.bytes, each.drift)):
        if point.drift < (kept[-1].drift if kept else math.inf):
            kept.append(point)
    return tuple(kept)
