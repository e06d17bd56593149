"""What has been tried and learnt about a model so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from explorer.analysis.fix import Repair
from explorer.analysis.result import Result
from explorer.analysis.search.result import Point, SearchResult
from explorer.analysis.sensitivity.sensitivity import Errors
from explorer.errors import InputError, did_you_mean

_REMEMBERED_TRIES = 100


@dataclass(frozen=True, kw_only=True)
class History:
    """The plans tried, kept and found. It is immutable, so any thread can read it."""

    tries: tuple[Point, ...] = ()  # The user's own, oldest first.
    # By the target whose arithmetic they follow, which Undo or an applied plan can change.
    sensitivities: Mapping[str | None, Errors] = field(default_factory=dict)
    kept: Mapping[str, Result] = field(default_factory=dict)  # By the name that the user gave.
    found: SearchResult | None = None  # By the latest search.
    repair: Repair | None = None  # The latest.

    def with_try(self, result: Result) -> "History":
        if any(point.plan == result.plan for point in self.tries):
            return self
        kl = None if result.kl_p99 is None else result.kl_divergence
        point = Point(plan=result.plan, bytes=result.memory.parameters, drift=result.drift, kl=kl)
        return replace(self, tries=(*self.tries, point)[-_REMEMBERED_TRIES:])

    def sensitivities_for(self, target: str | None) -> Errors:
        return self.sensitivities.get(target, {})

    def with_sensitivities(self, target: str | None, drifts: Errors) -> "History":
        known = self.sensitivities_for(target) | drifts
        return replace(self, sensitivities={**self.sensitivities, target: known})

    def with_kept(self, name: str, result: Result) -> "History":
        return replace(self, kept={**self.kept, _checked_name(name): result})

    def without_kept(self, name: str) -> "History":
        self.kept_as(name)
        return replace(self, kept={each: kept for each, kept in self.kept.items() if each != name})

    def with_renamed(self, name: str, new_name: str) -> "History":
        """Return a history in which a kept plan has another name, at the same place."""
        self.kept_as(name)
        if _checked_name(new_name) != name and new_name in self.kept:
            raise InputError(f"A plan is already kept as {new_name!r}. Delete or rename it first.")
        kept = {new_name if each == name else each: kept for each, kept in self.kept.items()}
        return replace(self, kept=kept)

    def kept_as(self, name: str) -> Result:
        if not isinstance(name, str) or name not in self.kept:
            raise InputError(f"No plan is kept as {name!r}.{did_you_mean(str(name), self.kept)}")
        return self.kept[name]

    def points(self, target: str | None) -> dict[str, tuple[Point, ...]]:
        """Return the latest search's plans and the tries for a target, by where they came from."""
        frontier, uniform = (self.found.frontier, self.found.uniform) if self.found else ((), ())
        searched = [(point.bytes, point.plan) for point in (*frontier, *uniform)]
        tried = tuple(
            point
            for point in self.tries
            if point.plan.target == target and (point.bytes, point.plan) not in searched
        )
        return {"tried": tried, "frontier": frontier, "uniform": uniform}


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"A plan is kept under a name, not under {name!r}.")
    return name
