"""Running the plans that a search tries, for their outputs alone."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from explorer.analysis.diagnostics.root_causes import BROKEN
from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import culprits
from explorer.analysis.result import Result
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.result import Point
from explorer.objectives.samplewise import DRIFT, KL, Losses
from explorer.plan.plan import Plan, same_formats
from explorer.runtime.worker import Cancel

Report = Callable[[str], None]
Faults = set[tuple[str, str]]  # Each a kind of finding, and its layer.


@dataclass(frozen=True, eq=False)
class Trial:
    point: Point  # Its plan has its ranges and fits.
    losses: Sequence[Mapping[str, Losses]]  # For each evaluator, by measure.

    def worst(self, measure: str) -> float:
        """Return a measure over all inputs, or over the validation data if it is larger there."""
        if measure == DRIFT:
            return self.point.drift
        return max(each[measure].value for each in self.losses)


class Trials:
    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        choices: Choices,
        measures: Collection[str],
        prepared: Callable[[Plan], Plan],
        cancelled: Cancel,
        report: Report,
    ) -> None:
        """``prepared`` gives a plan its ranges and fits."""
        self._evaluators, self._choices = evaluators, choices
        self._shows_kl = evaluators[0].main_measure == KL
        self._measures = {*measures, *[KL] * self._shows_kl}
        self._prepared, self._cancelled, self._report = prepared, cancelled, report
        self.tried: dict[Plan, Trial] = {}
        self._counted: set[Plan] = set()

    @property
    def runs(self) -> int:
        """How many plans have been run. The reference does not count, since it had been before."""
        return len(self._counted)

    def run(self, plan: Plan) -> Trial:
        if plan not in self.tried:
            ready = self._started(plan)
            drifts, losses = zip(
                *(x.losses(ready, self._measures, self._cancelled) for x in self._evaluators),
                strict=True,
            )
            kl = max(each[KL].value for each in losses) if self._shows_kl else None
            point = Point(plan=ready, bytes=self._choices.bytes(ready), drift=max(drifts), kl=kl)
            self.tried[plan] = Trial(point, losses)
        return self.tried[plan]

    def results(self, plan: Plan) -> list[Result]:
        """Run a plan with all diagnostics."""
        ready = self._started(plan)
        return [each.run(ready, self._cancelled) for each in self._evaluators]

    def new_faults(self, plan: Plan) -> Faults:
        """Return a plan's harmful overflows and NaNs, but for those that no choice can mend."""
        faults = _faults(self.results(plan))
        return faults and faults - _faults(self.results(self._choices.base))

    def rule_out_culprits(self, plan: Plan) -> bool:
        """Take dtypes from the layers that break a plan, and return whether there were any.

        That finds what ranges and gradients miss, such as a NaN from a wholly masked row.
        """
        results, is_news = self.results(plan), False
        if not (self.new_faults(plan) or any(each.drift >= BROKEN for each in results)):
            return False
        for evaluator, result in zip(self._evaluators, results, strict=True):
            layers = culprits(evaluator, result, self._choices.headroom, self._cancelled)
            for finding in result.findings:
                if finding.violation and not finding.harmless:
                    is_news |= self._choices.rule_out(layers, finding.violation.location.fmt)
        return is_news

    def _started(self, plan: Plan) -> Plan:
        if not same_formats(plan, self._evaluators[0].reference_plan) and plan not in self._counted:
            self._counted.add(plan)
            self._report(f"run {self.runs}")
        return self._prepared(plan)


def _faults(results: Sequence[Result]) -> Faults:
    findings = (finding for result in results for finding in result.findings)
    return {(f.kind, f.layer) for f in findings if f.kind in ("overflow", "nan") and not f.harmless}
