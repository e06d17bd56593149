"""The search itself: a knapsack proposes plans, and real runs correct it."""

import math
from dataclasses import replace

from explorer.analysis.search.choices import Picks
from explorer.analysis.search.conclusion import concluded
from explorer.analysis.search.knapsack import Knapsack
from explorer.analysis.search.result import Point, SearchResult
from explorer.analysis.search.screening import likely_plans
from explorer.analysis.search.trials import Trial, TrialLog
from explorer.analysis.sensitivity.estimates import Estimates
from explorer.analysis.sensitivity.sensitivity import Drifts, Formats, estimates
from explorer.plan.plan import Plan

_MAX_RUNS = 12
_PROBES = 6  # More than for a ranking alone, since the noise in it costs bytes.
_ROOM = 0.93  # For what a first-order prediction misses.
_NEAR_LEAST = 1.01  # So near the smallest plan of all, little is left to gain.
_CLOSE_ENOUGH = 0.002  # A saving smaller than this share of the bytes is worth no run.
_RETRIES = 2  # After a broken run has ruled some choices out.
_TIDYING = 1.02  # So much more squared drift is a fair price for fewer conversions.
_PLAUSIBLE = 2  # A uniform plan is not run if its predicted drift is so many times the budget.


class Searcher:
    def __init__(self, log: TrialLog, formats: Formats) -> None:
        self._log, self._formats = log, formats
        self._choices, self._budget = log.choices, log.budget
        self._uncancelled: dict[Plan, float] = {}  # The drift to expect if no errors cancelled.
        self._drifts: Drifts = {}
        self._picks: dict[Plan, Picks] = {}

    def search(self) -> SearchResult:
        self._log.run(self._choices.base)
        by_size = Knapsack(self._choices)
        smallest = self._log.run(self._choices.plan(by_size.smallest()))
        for _ in range(_RETRIES):
            if smallest.is_lesson:
                smallest = self._log.run(self._choices.plan(by_size.smallest()))
        if self._budget.max_bytes is not None:
            self._within_bytes(smallest, by_size)
        elif not smallest.holds and self._log.base.holds:
            self._within_quality(smallest, _MAX_RUNS - min(len(self._formats), _MAX_RUNS // 3))
            self._try_uniform_pairs()
        uniform = self._uniform_points()
        uncancelled = self._uncancelled.get(self._log.best.point.plan, 0)
        return concluded(self._log, uniform, uncancelled)

    def _try_uniform_pairs(self) -> None:
        """A dtype with a narrow format throughout can pass where the estimates say otherwise."""
        free = [path for group in self._choices.groups for path in group.layers]
        limit, plans = _PLAUSIBLE * (self._budget.max_drift or math.inf), []
        for precision, names in self._choices.candidates.items():
            plan, eligible = self._choices.uniform(precision)
            predicted = math.hypot(*(self._drifts[path, name] for path in free for name in names))
            if len(names) > 1 and eligible and predicted <= limit:
                plans.append(plan)
        for plan in sorted(plans, key=self._log.bytes, reverse=True):
            singles = (self._choices.uniform(each) for each in self._formats.values())
            owed = sum(eligible and self._could_win(each) for each, eligible in singles)
            if self._log.runs + owed < _MAX_RUNS and self._could_win(plan):
                self._log.run(plan)

    def _could_win(self, plan: Plan) -> bool:
        return plan not in self._log.tried and self._log.bytes(plan) < self._log.best.point.bytes

    def _uniform_points(self) -> tuple[Point, ...]:
        """If the runs do not suffice for all, those that could win come first."""
        uniform = {name: self._choices.uniform(each) for name, each in self._formats.items()}
        sizes = {name: self._log.bytes(plan) for name, (plan, _) in uniform.items()}
        limit, points = self._budget.max_bytes or self._log.best.point.bytes, {}
        for name in sorted(
            uniform, key=lambda n: (not uniform[n][1] or sizes[n] > limit, -sizes[n])
        ):
            plan, eligible = uniform[name]
            if self._log.runs < _MAX_RUNS or plan in self._log.tried:
                points[name] = replace(self._log.run(plan, eligible=eligible).point, label=name)
        return tuple(points[name] for name in uniform if name in points)

    def _within_quality(self, smallest: Trial, runs: int) -> None:
        """Narrow a bracket on the predicted error, between plans that hold and that do not."""
        knapsack, totals = self._knapsack()
        if totals.has_signs and self._budget.max_drift:
            self._screen(knapsack, totals, self._budget.max_drift, runs - 2)
        floor = self._log.base.point.drift
        latest, predicted = smallest, knapsack.error(knapsack.smallest())
        low, high, greedy = 0.0, predicted, False
        for _ in range(3 * runs):
            if (
                self._log.runs >= runs
                or self._log.best.point.bytes < smallest.point.bytes * _NEAR_LEAST
            ):
                break
            allowed = self._corrected(predicted, latest, floor)
            if not low < allowed < high:
                allowed = math.sqrt(low * high) if low else high / 16
            picks = knapsack.tidied(knapsack.smallest(allowed, greedy=greedy), allowed)
            plan = self._plan(picks)
            if self._log.bytes(plan) > self._log.best.point.bytes * (1 - _CLOSE_ENOUGH):
                low = allowed
            else:
                latest, predicted = self._log.run(plan), knapsack.error(picks)
                if not latest.is_lesson:
                    low, high = (allowed, high) if latest.holds else (low, allowed)
            if high < low * 1.02:
                # Errors can add up or cancel, so other plans of this size may do better.
                greedy, high = not greedy, high * 1.3
        if self._log.runs < runs:
            self._tidy_best(knapsack, floor)

    def _plan(self, picks: Picks) -> Plan:
        plan = self._choices.plan(picks)
        self._picks[plan] = picks
        return plan

    def _tidy_best(self, knapsack: Knapsack, floor: float) -> None:
        """Its run shows how much of the budget is really left."""
        best = self._log.best
        if picks := self._picks.get(best.point.plan):
            allowed = self._corrected(knapsack.error(picks), best, floor)
            if allowed > 0:
                self._log.run(self._choices.plan(knapsack.tidied(picks, allowed)))

    def _corrected(self, predicted: float, trial: Trial, floor: float) -> float:
        """Return the predicted error that would just meet the budget, if it scales as it did."""
        limit, drift = self._budget.max_drift, trial.point.drift
        if limit is None or not floor < drift < math.inf or (drift <= limit and not trial.holds):
            return math.nan
        return predicted * (limit**2 - floor**2) / (drift**2 - floor**2) * 0.99

    def _within_bytes(self, smallest: Trial, by_size: Knapsack) -> None:
        assert self._budget.max_bytes is not None
        fixed = smallest.point.bytes - by_size.bytes(by_size.smallest())
        room = int(self._budget.max_bytes) - fixed
        if self._log.base.holds:
            return
        if room < by_size.least_bytes:
            self._log.run(self._choices.plan(by_size.best(room)))
            return
        knapsack, _ = self._knapsack()
        turns = [False, True]
        for greedy in turns:
            picks = knapsack.best(room, greedy=greedy)
            picks = knapsack.tidied(picks, _TIDYING * knapsack.error(picks))
            trial = self._log.run(self._choices.plan(picks))
            if trial.is_lesson and len(turns) < 2 + _RETRIES:
                turns.append(greedy)
            # A small weight that several layers share may be stored once more than was counted.
            room -= max(math.ceil(trial.excess), 0)

    def _knapsack(self) -> tuple[Knapsack, Estimates]:
        self._drifts, totals = estimates(
            self._log.evaluator,
            self._formats,
            cancelled=self._log.cancelled,
            progress=lambda share: self._log.report(f"sensitivities, {share:.0%}"),
            ranked=None if self._log.validation else [~flags for flags in self._log.held_out],
            probes=_PROBES,
        )
        return Knapsack(self._choices, self._choices.errors(self._drifts)), totals

    def _screen(self, knapsack: Knapsack, totals: Estimates, limit: float, runs: int) -> None:
        """Run the smallest likely plan, with more room after each failure, then those skipped."""
        room, size = _ROOM * limit, math.inf
        likely = likely_plans(self._choices, knapsack, totals, list(self._formats), room)
        for is_first_pass in (True, False):
            for each in likely if is_first_pass else sorted(likely, key=lambda x: x.drift):
                wanted = each.drift <= room if is_first_pass else each.bytes < size
                if wanted and self._log.runs < runs:
                    drift, picks = each.drift, each.picks
                    tidy = knapsack.tidied(picks, _TIDYING * knapsack.error(picks))
                    plan = self._plan(tidy)
                    self._uncancelled[plan] = math.sqrt(knapsack.error(picks))
                    if self._log.run(plan).holds:
                        room, size = 0, knapsack.bytes(picks) * (1 - _CLOSE_ENOUGH)
                    room = _ROOM * min(drift, _ROOM * room)
