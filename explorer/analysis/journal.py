"""What has been tried and learnt about a model so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from explorer.analysis.faults.fix import Repair
from explorer.analysis.result import Result
from explorer.analysis.search.found import Found, Point

_REMEMBERED_TRIES = 100


@dataclass(frozen=True, kw_only=True)
class Journal:
    """Immutable, so that one thread can read it while another learns more."""

    tries: tuple[Point, ...] = ()  # The user's own, oldest first.
    sensitivities: Mapping[tuple[str, str], float] = field(default_factory=dict)
    kept: Mapping[str, Result] = field(default_factory=dict)  # By the name that the user gave.
    found: Found | None = None  # By the latest search.
    repair: Repair | None = None  # The latest.

    def with_try(self, result: Result) -> "Journal":
        if any(point.plan == result.plan for point in self.tries):
            return self
        point = Point(plan=result.plan, bytes=result.memory.parameters, drift=result.drift)
        return replace(self, tries=(*self.tries, point)[-_REMEMBERED_TRIES:])

    def points(self) -> dict[str, tuple[Point, ...]]:
        """Return every plan whose memory and drift are known, by where it came from."""
        frontier, uniform = (self.found.frontier, self.found.uniform) if self.found else ((), ())
        searched = [(point.bytes, point.plan) for point in (*frontier, *uniform)]
        tried = tuple(point for point in self.tries if (point.bytes, point.plan) not in searched)
        return {"tried": tried, "frontier": frontier, "uniform": uniform}
