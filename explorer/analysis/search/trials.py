"""Running the plans of a search, and keeping the best."""

from collections.abc import Callable
from dataclasses import dataclass

from explorer.analysis.diagnostics.root_causes import BROKEN
from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import culprits
from explorer.analysis.memory import parameter_bytes
from explorer.analysis.result import Result
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.result import Point
from explorer.plan.plan import Plan
from explorer.runtime.compile import compile
from explorer.runtime.samples import held_out

Report = Callable[[str], None]


@dataclass(frozen=True)
class Trial:
    point: Point
    eligible: bool  # Within the ranges and the target.
    holds: bool
    excess: float
    activations: int
    is_lesson: bool  # It broke, and the choices that broke it are now ruled out.


class TrialLog:
    """The first plan to be run must be the choices' base."""

    def __init__(
        self,
        evaluator: Evaluator,
        validation: Evaluator | None,
        choices: Choices,
        budget: Budget,
        cancelled: Callable[[], bool],
        report: Report,
    ) -> None:
        self.evaluator, self.validation, self.choices, self.budget = (
            evaluator,
            validation,
            choices,
            budget,
        )
        self.cancelled, self.report = cancelled, report
        self.held_out = held_out(evaluator.batches)
        self.tried: dict[Plan, Trial] = {}
        self.runs = 0
        self._best: tuple[Trial, list[Result]] | None = None
        self._pinned_faults: set[tuple[str, str]] = set()  # No choice can mend these.

    @property
    def base(self) -> Trial:
        return self.tried[self.choices.base]

    @property
    def best(self) -> Trial:
        assert self._best
        return self._best[0]

    @property
    def best_results(self) -> list[Result]:
        """On the inputs, and then on any validation data."""
        assert self._best
        return self._best[1]

    def bytes(self, plan: Plan) -> int:
        return parameter_bytes(self.evaluator.graph, compile(self.evaluator.graph, plan))

    def run(self, plan: Plan, *, eligible: bool = True) -> Trial:
        if plan in self.tried:
            return self.tried[plan]
        self.runs += plan != self.evaluator.reference_plan
        self.report(f"run {max(self.runs, 1)}")
        results = [self.evaluator.run(plan, self.cancelled)]
        if self.validation:
            results.append(self.validation.run(results[0].plan, self.cancelled))
        point = Point(
            plan=results[0].plan,
            bytes=results[0].memory.parameters,
            drift=max(result.drift for result in results),
        )
        faults = {
            (f.kind, f.layer)
            for result in results
            for f in result.findings
            if f.kind in ("overflow", "nan") and not f.harmless
        }
        if plan == self.choices.base:
            self._pinned_faults = faults
        broken = bool(faults - self._pinned_faults)
        self.tried[plan] = trial = Trial(
            point,
            eligible=eligible and not broken,
            holds=all(map(self.budget.holds, results)) and not broken,
            excess=max(map(self.budget.excess, results)),
            activations=results[0].memory.activations,
            is_lesson=eligible and (broken or point.drift >= BROKEN) and self._learn(results),
        )
        if trial.eligible and (self._best is None or self._rank(trial) < self._rank(self._best[0])):
            self._best = trial, results
        return trial

    def _learn(self, results: list[Result]) -> bool:
        """Ranges and gradients miss some faults, such as a NaN from a wholly masked row."""
        is_news = False
        for evaluator, result in zip((self.evaluator, self.validation), results, strict=False):
            assert evaluator
            layers = culprits(evaluator, result, self.choices.headroom, self.cancelled)
            for finding in result.findings:
                if finding.violation and not finding.harmless:
                    is_news |= self.choices.rule_out(layers, finding.violation.location.fmt)
        return is_news

    def _rank(self, trial: Trial) -> tuple[float, ...]:
        size, drift = trial.point.bytes, trial.point.drift
        if not trial.holds:
            return 1, trial.excess, drift, size
        if self.budget.max_bytes is not None:
            return 0, drift, size
        return 0, size, self.choices.conversions(trial.point.plan), trial.activations, drift
