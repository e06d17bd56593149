"""What a search returns."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from explorer.analysis.result import Result, format_bytes
from explorer.analysis.search.budget import TITLES
from explorer.plan.plan import Plan, describe
from explorer.targets.measurement import Runtime


@dataclass(frozen=True, kw_only=True)
class Point:
    """A plan that was run."""

    plan: Plan
    bytes: int  # Of its parameters.
    drift: float  # With validation data, the worse of the two.
    label: str = ""  # The format, for a plan that has one throughout.
    kl: float | None = None  # Of a causal language model alone.

    @property
    def error(self) -> float:
        """What plans are compared by: the KL divergence if it has one, and else the drift."""
        return self.drift if self.kl is None or math.isnan(self.drift) else self.kl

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
    # For each measure of the budget, such as "drift": its value on the held-out samples, and what
    # it stays below on new ones with 95% confidence. A measure has no bound if a margin stood in.
    estimates: Mapping[str, float]
    bounds: Mapping[str, float]
    held_out: int  # How many samples had no part in choosing the plan.
    # On "ranking" and "held out" samples, or on "inputs" and "validation".
    drifts: Mapping[str, float]
    notes: tuple[str, ...]
    runtime: Runtime | None = None  # Its time and kernels, if the target is an installed runtime.

    def __repr__(self) -> str:
        memory, reference = self.result.memory.parameters, self.result.reference_memory.parameters
        name = "drift" if self.result.kl_p99 is None else "KL divergence"
        error = self.result.drift if self.result.kl_p99 is None else self.result.kl_divergence
        summary = (
            f"{'Found' if self.met else 'The nearest is'} a plan of {format_bytes(memory)}, "
            f"{memory / (reference or 1):.0%} of the reference, in {self.runs} "
            f"run{'s' * (self.runs != 1)}. Its {name} on the inputs is {error:.2g}."
        )
        bounds = (
            f"On {self.held_out} held-out samples its {TITLES[name]} is "
            f"{self.estimates[name]:.2g}, and on new ones at most {bound:.2g} with 95% confidence."
            for name, bound in self.bounds.items()
            if self.held_out
        )
        timing = [repr(self.runtime)] if self.runtime else []
        return " ".join([summary, *bounds, *timing, *self.notes])


def frontier_of(points: Iterable[Point]) -> tuple[Point, ...]:
    """Return the points that no other beats, from the smallest."""
    kept: list[Point] = []
    for point in sorted(points, key=lambda each: (each.bytes, each.error)):
        if point.error < (kept[-1].error if kept else math.inf):
            kept.append(point)
    return tuple(kept)
