"""A search from start to end: rank the layers on some samples, and certify a plan on the others."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.search import ladder, notes
from explorer.analysis.search.budget import Budget, is_measured
from explorer.analysis.search.certifying import RISK, Certifier
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.knapsack import Knapsack
from explorer.analysis.search.preparing import Preparer
from explorer.analysis.search.result import SearchResult, frontier_of
from explorer.analysis.search.split import Split
from explorer.analysis.search.timing import Timer
from explorer.analysis.search.trials import Report, Trial, Trials
from explorer.analysis.sensitivity.sensitivity import Formats, estimates
from explorer.errors import UnsupportedError
from explorer.objectives.base import Objective
from explorer.objectives.samplewise import DRIFT, KL
from explorer.plan.plan import Plan, without_ranges
from explorer.plan.precision import Precision
from explorer.runtime.worker import Cancel
from explorer.targets.measurement import Runtime

_PROBES = 6  # More than for a ranking alone, since the noise in it costs bytes.
_RETRIES = 2  # After a broken run has ruled some choices out.
_MOST_RUNS = 12  # Uniform plans, which are only shown, are run while there have been fewer.
_TIMED = 3
_TIDYING = 1.02  # So much more squared error is a fair price for fewer conversions.

Passed = tuple[Plan, float]  # With the share of the risk at which it passed.


class Search:
    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        choices: Choices,
        formats: Formats,
        budget: Budget,
        objective: Objective[Any],
        split: Split,
        prepared: Preparer,
        cancelled: Cancel,
        report: Report,
        timer: Timer | None,
        by_time: bool,
        overhead: int,
    ) -> None:
        """``evaluators`` are of the inputs, and then of any validation data."""
        self._timer, self._by_time, self._overhead = timer, by_time, overhead
        self._runtimes: dict[Plan, Runtime] = {}
        self._evaluator, self._choices, self._formats = evaluators[0], choices, formats
        self._budget, self._objective, self._split = budget, objective, split
        self._prepared, self._cancelled, self._report = prepared, cancelled, report
        measures = {*budget.limits, objective.name}
        self._trials = Trials(evaluators, choices, measures, prepared, cancelled, report)
        self._base = self._trials.run(choices.base)
        values = self._evaluator.values_per_sample
        self._certifier = Certifier(budget.limits, split, self._base, values)

    def run(self) -> SearchResult:
        self._screen_dtypes()
        if self._budget.max_bytes is None:
            passed, met = self._within_quality()
            passed = self._quickest_last(passed) if self._by_time else passed
        else:
            plan = self._within_bytes(room := self._budget.max_bytes - self._overhead)
            passed, met = [(plan, 1)], self._trials.run(plan).point.bytes <= room
        while (faults := self._trials.new_faults(passed[-1][0])) and len(passed) > 1:
            passed.pop()
        return self._result(*passed[-1], met and not faults)

    def _screen_dtypes(self) -> None:
        """Run each dtype wherever it fits, with all diagnostics. Trials then need none."""
        dtypes = {option.precision.dtype for g in self._choices.groups for option in g.options}
        for dtype in sorted(dtypes, key=lambda each: each.name):
            for _ in range(_RETRIES + 1):
                plan = self._choices.wherever_it_fits(Precision(dtype))
                if plan == self._choices.base or not self._trials.rule_out_culprits(plan):
                    break

    def _within_quality(self) -> tuple[list[Passed], bool]:
        """Return the plans that pass, the smallest last, and whether any does."""
        certifier, base = self._certifier, self._choices.base
        if not certifier.holds_here(self._base):
            return [(base, 1)], False
        smallest = self._choices.plan(Knapsack(self._choices, None, self._costs).smallest())
        # These two are a chain. Pinned layers can keep even the first from passing.
        ends = dict.fromkeys((base, smallest), ladder.SMALLEST_SHARE).items()
        passed = list(
            itertools.takewhile(lambda x: certifier.passes(self._trials.run(x[0]), x[1]), ends)
        )
        if len(passed) < len(ends) and smallest != base:
            passed += self._climbed()
        return passed or [(base, ladder.SMALLEST_SHARE)], bool(passed)

    def _climbed(self) -> list[Passed]:
        name, margins = self._objective.name, self._certifier.margins
        largest = math.sqrt(self._knapsack.error(self._knapsack.smallest()))
        if (limit := self._budget.limits.get(name)) is None:
            scale, chains = largest, ladder.OVER_ALL_ERRORS
        else:
            ranked = self._base.losses[0][name].of(np.concatenate(self._split.ranking))
            room, floor = map(
                self._objective.error_of, (limit / margins.get(name, 1), ranked.value)
            )
            scale, chains = math.sqrt(max(room**2 - floor**2, room**2 / 16)), ladder.AROUND_A_LIMIT
            if scale and len(self._budget.limits) > 1:
                chains = ladder.under_several_limits(largest / scale)

        def passes(error: float, share: float) -> bool:
            # Without a bound, errors that happen to cancel on these samples must not count.
            if margins and limit is not None and error > 1:
                return False
            return self._certifier.passes(self._trials.run(self._plan_within(error * scale)), share)

        found = [
            (self._plan_within(x * scale), share) for x, share in ladder.passing(chains, passes)
        ]
        if self._by_time:
            return found
        return sorted(found, key=lambda each: -self._trials.run(each[0]).point.bytes)

    def _quickest_last(self, passed: list[Passed]) -> list[Passed]:
        """Time the boldest plans and the plain one, since a mix costs more than its parts."""
        timed = dict([passed[0], *passed[-_TIMED:]])
        self._time(list(timed))
        return sorted(timed.items(), key=lambda each: -self._runtimes[each[0]].time)

    def _time(self, plans: list[Plan]) -> None:
        if self._timer and (unknown := [plan for plan in plans if plan not in self._runtimes]):
            self._report("timing")
            self._runtimes.update(zip(unknown, self._timer.measure(unknown), strict=True))

    @functools.cached_property
    def _costs(self) -> list[list[float]] | None:
        if not (self._timer and self._by_time):
            return None
        self._report("timing the formats")
        return self._timer.costs(self._choices)

    def _within_bytes(self, max_bytes: float) -> Plan:
        """Return the plan with the least expected error that fits, or else the smallest."""
        choices, by_size = self._choices, Knapsack(self._choices)
        if self._base.point.bytes <= max_bytes:
            return choices.base
        smallest = by_size.smallest()
        room = int(max_bytes) - (choices.bytes(choices.plan(smallest)) - by_size.bytes(smallest))
        if room < by_size.least_bytes:
            return choices.plan(by_size.best(room))
        for _ in range(4 * _RETRIES):
            picks = self._knapsack.best(room)
            plan = choices.plan(
                self._knapsack.tidied(picks, _TIDYING * self._knapsack.error(picks))
            )
            # Factors of balancing, or a small weight that layers share, may not have been counted.
            if (excess := choices.bytes(self._prepared(plan)) - max_bytes) <= 0:
                break
            room = min(room, self._knapsack.bytes(picks)) - math.ceil(excess)
        return plan

    @functools.cached_property
    def _knapsack(self) -> Knapsack:
        """It has the errors to expect of each layer, from the ranking samples alone."""
        target = self._choices.base.target
        probing = self._evaluator.probing(self._objective, self._split.ranking, target)
        base = without_ranges(probing.base, self._choices.base.calibration.percentile)
        plans = [
            base.updated(dict.fromkeys(self._choices.offered(name), each))
            for name, each in self._formats.items()
        ]
        errors = estimates(
            probing,
            self._formats,
            self._prepared.all_at_once(plans),
            cancelled=self._cancelled,
            progress=lambda share: self._report(f"sensitivities, {share:.0%}"),
            probes=_PROBES,
        )
        return Knapsack(self._choices, self._choices.errors(errors), self._costs)

    @functools.cached_property
    def _plan_within(self) -> Any:
        knapsack, choices = self._knapsack, self._choices
        return functools.cache(
            lambda error: choices.plan(knapsack.tidied(knapsack.smallest(error**2), error**2))
        )

    def _result(self, plan: Plan, share: float, met: bool) -> SearchResult:
        trials, choices, certifier = self._trials, self._choices, self._certifier
        best, result, uniform, shown = trials.run(plan), trials.results(plan)[0], [], set()
        for name, change in self._formats.items():
            each, is_allowed = choices.uniform(change)
            if self._prepared.refines and not (is_allowed or change.weights is None):
                continue  # It would take fits of its own, for a plan that cannot be chosen.
            if each in trials.tried or trials.runs < _MOST_RUNS:
                shown |= set() if is_allowed else {each}
                uniform.append(replace(trials.run(each).point, label=name))
        met = met and is_measured(result)
        try:
            self._time([plan])
            on_time = notes.on_the_time(self._runtimes.get(plan), self._by_time)
        except UnsupportedError as error:
            on_time = [str(error)]
        measures = list(self._budget.limits) or [self._objective.name]
        bounds = {
            name: certifier.bound(best, name, RISK * share)
            for name in measures
            if certifier.is_bounded(best, name)
        }
        return SearchResult(
            plan=result.plan,
            result=result,
            met=met,
            frontier=frontier_of(x.point for each, x in trials.tried.items() if each not in shown),
            uniform=tuple(uniform),
            runs=trials.runs,
            estimates=MappingProxyType({n: certifier.held_out(best, n).value for n in measures}),
            bounds=MappingProxyType({n: x for n, x in bounds.items() if x is not None}),
            held_out=0 if self._split.held_out is None else int(self._split.held_out.sum()),
            drifts=MappingProxyType(self._drifts(best)),
            notes=(
                *notes.on_the_plan(best, self._base, result, choices, self._budget, met),
                *notes.on_margins(best, certifier, self._split, self._evaluator.has_samples) * met,
                *notes.on_overhead(self._overhead) * (not met),
                *on_time,
            ),
            runtime=self._runtimes.get(plan),
        )

    def _drifts(self, trial: Trial) -> dict[str, float]:
        drifts = [each[DRIFT] for each in trial.losses]
        if len(drifts) > 1:
            return {"inputs": drifts[0].value, "validation": drifts[1].value}
        if (held := self._split.held_out) is None:
            return {}
        ranking = np.concatenate(self._split.ranking)
        return {"ranking": drifts[0].of(ranking).value, "held out": drifts[0].of(held).value}


def objective_for(evaluator: Evaluator, budget: Budget) -> Objective[Any]:
    """Rank by KL where the answer is a distribution, unless the budget is a drift."""
    suits = KL in budget.limits or evaluator.answers_with_a_distribution
    return (DRIFT not in budget.limits and suits and evaluator.divergence) or evaluator.drift
