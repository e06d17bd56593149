"""Evaluating the plans that a search proposes, and keeping the best."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from explorer.analysis.diagnostics.root_causes import BROKEN
from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import culprits
from explorer.analysis.result import Result
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.result import Point
from explorer.formats.floats import FloatFormat
from explorer.plan.plan import Plan
from explorer.runtime.worker import Cancel

Report = Callable[[str], None]


class Proposal(NamedTuple):
    plan: Plan
    eligible: bool = True  # False for a plan that is run only to be shown.


@dataclass(frozen=True)
class Trial:
    plan: Plan  # As it was proposed. The point's has its calibration too.
    point: Point
    error: float  # The objective's worst value, on the inputs and any validation data.
    eligible: bool  # Within the ranges and the target.
    holds: bool
    excess: float
    activations: int
    culprits: tuple[tuple[set[str], FloatFormat], ...]  # Layers that broke it, and in which dtype.
    results: Sequence[Result]  # One for each evaluator.


class TrialRunner:
    def __init__(
        self, evaluators: Sequence[Evaluator], choices: Choices, budget: Budget, cancelled: Cancel
    ) -> None:
        """``evaluators`` has that of the inputs, and then that of any validation data."""
        self._evaluators, self._choices, self._budget = evaluators, choices, budget
        self._cancelled = cancelled

    def evaluate(self, plan: Plan, eligible: bool = True) -> Trial:
        results = self._run(plan)
        error = max(map(self._evaluators[0].error, results))
        is_broken = bool(_faults(results) - self._pinned_faults)
        memory, drift = results[0].memory, max(result.drift for result in results)
        return Trial(
            plan,
            Point(plan=results[0].plan, bytes=memory.parameters, drift=drift),
            error,
            eligible=eligible and not is_broken,
            holds=all(map(self._budget.holds, results)) and not is_broken,
            excess=max(map(self._budget.excess, results)),
            activations=memory.activations,
            culprits=(*self._culprits(results),)
            if eligible and (is_broken or drift >= BROKEN)
            else (),
            results=results,
        )

    @functools.cached_property
    def _pinned_faults(self) -> set[tuple[str, str]]:
        """Those that no choice can mend."""
        return _faults(self._run(self._choices.base))

    def _run(self, plan: Plan) -> list[Result]:
        return [evaluator.run(plan, self._cancelled) for evaluator in self._evaluators]

    def _culprits(self, results: Sequence[Result]) -> Iterator[tuple[set[str], FloatFormat]]:
        """Find what ranges and gradients miss, such as a NaN from a wholly masked row."""
        for evaluator, result in zip(self._evaluators, results, strict=True):
            layers = culprits(evaluator, result, self._choices.headroom, self._cancelled)
            for finding in result.findings:
                if finding.violation and not finding.harmless:
                    yield layers, finding.violation.location.fmt


class TrialLog:
    """A search's history. Only the best trial keeps its Results, which are large."""

    def __init__(self, choices: Choices, budget: Budget, reference: Plan) -> None:
        self._choices, self._budget, self._reference = choices, budget, reference
        self.tried: dict[Plan, Trial] = {}
        self.runs = 0  # Not counting the reference, which had been run before.
        self._best: Trial | None = None

    @property
    def base(self) -> Trial:
        return self.tried[self._choices.base]

    @property
    def best(self) -> Trial:
        assert self._best, "the base is tried first, and is eligible"
        return self._best

    def add(self, trial: Trial) -> None:
        self.tried[trial.plan] = replace(trial, results=())
        self.runs += trial.point.plan != self._reference
        if trial.eligible and (self._best is None or self._rank(trial) < self._rank(self._best)):
            self._best = trial

    def _rank(self, trial: Trial) -> tuple[float, ...]:
        size, error = trial.point.bytes, trial.error
        if not trial.holds:
            return 1, trial.excess, error, size
        if self._budget.max_bytes is not None:
            return 0, error, size
        return 0, size, self._choices.conversions(trial.plan), trial.activations, error


def _faults(results: Sequence[Result]) -> set[tuple[str, str]]:
    findings = (finding for result in results for finding in result.findings)
    return {(f.kind, f.layer) for f in findings if f.kind in ("overflow", "nan") and not f.harmless}
