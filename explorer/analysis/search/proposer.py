"""Choosing which plan to try next: a knapsack predicts, and the trials so far correct it."""

import math
from collections.abc import Callable, Generator

from explorer.analysis.search.choices import Choices, Picks
from explorer.analysis.search.knapsack import Knapsack
from explorer.analysis.search.screening import likely_plans
from explorer.analysis.search.trials import Proposal, Trial, TrialLog
from explorer.analysis.sensitivity.estimates import Estimates
from explorer.analysis.sensitivity.sensitivity import Errors, Formats
from explorer.plan.plan import Plan

_MAX_RUNS = 12
_ROOM = 0.93  # For what a first-order prediction misses.
_NEAR_LEAST = 1.01  # So near the smallest plan of all, little is left to gain.
_CLOSE_ENOUGH = 0.002  # A saving smaller than this share of the bytes is worth no run.
_RETRIES = 2  # After a broken run has ruled some choices out.
_TIDYING = 1.02  # So much more squared error is a fair price for fewer conversions.
_PLAUSIBLE = 2  # A uniform plan is not run if its predicted error is so many times the budget.

Strategy = Generator[Proposal, None, None]  # Each proposal is in the history when it resumes.


class Proposer:
    def __init__(
        self,
        choices: Choices,
        formats: Formats,
        max_error: float | None,
        max_bytes: float | None,
        estimate: Callable[[], tuple[Errors, Estimates]],
    ) -> None:
        """``estimate`` gives the sensitivities. It is called at most once, if they are needed."""
        self._choices, self._formats, self._estimate = choices, formats, estimate
        self._max_error, self._max_bytes = max_error, max_bytes
        self.uncancelled: dict[Plan, float] = {}  # The error to expect if no errors cancelled.
        self._errors: Errors = {}
        self._picks: dict[Plan, Picks] = {}
        self._pruning: set[Plan] = set()  # Those that broke, and so ruled some choices out.
        self._strategy = self._search()

    def propose(self, history: TrialLog) -> Proposal | None:
        """Return the next plan to try, or None at the end. ``history`` has all earlier ones."""
        self._history = history
        return next(self._strategy, None)

    def _search(self) -> Strategy:
        base = yield from self._try(self._choices.base)
        by_size = Knapsack(self._choices)
        for _ in range(1 + _RETRIES):
            smallest = yield from self._try(self._choices.plan(by_size.smallest()))
            if smallest.plan not in self._pruning:
                break
        if self._max_bytes is not None:
            if not base.holds:
                yield from self._within_bytes(smallest, by_size, self._max_bytes)
        elif not smallest.holds and base.holds:
            runs = _MAX_RUNS - min(len(self._formats), _MAX_RUNS // 3)
            yield from self._within_quality(smallest, runs)
            yield from self._uniform_pairs()
        yield from self._uniform_plans()

    def _try(self, plan: Plan, eligible: bool = True) -> Generator[Proposal, None, Trial]:
        if plan not in self._history.tried:
            yield Proposal(plan, eligible)
            for layers, dtype in self._history.tried[plan].culprits:
                if self._choices.rule_out(layers, dtype):
                    self._pruning.add(plan)
        return self._history.tried[plan]

    def _uniform_pairs(self) -> Strategy:
        """Try a dtype with a narrow format throughout, which can pass against the estimates."""
        free = [path for group in self._choices.groups for path in group.layers]
        limit, plans = _PLAUSIBLE * (self._max_error or math.inf), []
        for precision, names in self._choices.candidates.items():
            plan, eligible = self._choices.uniform(precision)
            predicted = math.hypot(*(self._errors[path, name] for path in free for name in names))
            if len(names) > 1 and eligible and predicted <= limit:
                plans.append(plan)
        for plan in sorted(plans, key=self._choices.bytes, reverse=True):
            singles = (self._choices.uniform(each) for each in self._formats.values())
            owed = sum(eligible and self._could_win(each) for each, eligible in singles)
            if self._history.runs + owed < _MAX_RUNS and self._could_win(plan):
                yield from self._try(plan)

    def _could_win(self, plan: Plan) -> bool:
        is_new = plan not in self._history.tried
        return is_new and self._choices.bytes(plan) < self._history.best.point.bytes

    def _uniform_plans(self) -> Strategy:
        """Try each format throughout. If the runs are too few, those that could win come first."""
        limit = self._max_bytes or self._history.best.point.bytes

        def order(proposal: Proposal) -> tuple[bool, int]:
            size = self._choices.bytes(proposal.plan)
            return not proposal.eligible or size > limit, -size

        uniform = (Proposal(*self._choices.uniform(each)) for each in self._formats.values())
        for proposal in sorted(uniform, key=order):
            if self._history.runs < _MAX_RUNS:
                yield from self._try(*proposal)

    def _within_quality(self, smallest: Trial, runs: int) -> Strategy:
        """Narrow a bracket on the predicted error, between plans that hold and that do not."""
        knapsack, totals = self._knapsack()
        if totals.has_signs and self._max_error:
            yield from self._screen(knapsack, totals, self._max_error, runs - 2)
        latest, predicted = smallest, knapsack.error(knapsack.smallest())
        low, high, greedy = 0.0, predicted, False
        for _ in range(3 * runs):
            best = self._history.best.point.bytes
            if self._history.runs >= runs or best < smallest.point.bytes * _NEAR_LEAST:
                break
            allowed = self._corrected(predicted, latest)
            if not low < allowed < high:
                allowed = math.sqrt(low * high) if low else high / 16
            picks = knapsack.tidied(knapsack.smallest(allowed, greedy=greedy), allowed)
            plan = self._plan(picks)
            if self._choices.bytes(plan) > best * (1 - _CLOSE_ENOUGH):
                low = allowed
            else:
                latest, predicted = (yield from self._try(plan)), knapsack.error(picks)
                if plan not in self._pruning:
                    low, high = (allowed, high) if latest.holds else (low, allowed)
            if high < low * 1.02:
                # Errors can add up or cancel, so other plans of this size may do better.
                greedy, high = not greedy, high * 1.3
        # The best plan's run shows how much of the budget is really left for fewer conversions.
        if self._history.runs < runs and (chosen := self._picks.get(self._history.best.plan)):
            allowed = self._corrected(knapsack.error(chosen), self._history.best)
            if allowed > 0:
                yield from self._try(self._choices.plan(knapsack.tidied(chosen, allowed)))

    def _plan(self, picks: Picks) -> Plan:
        plan = self._choices.plan(picks)
        self._picks[plan] = picks
        return plan

    def _corrected(self, predicted: float, trial: Trial) -> float:
        """Return the predicted error that would just meet the budget, if it scales as it did."""
        limit, floor, error = self._max_error, self._history.base.error, trial.error
        if limit is None or not floor < error < math.inf or (error <= limit and not trial.holds):
            return math.nan
        return predicted * (limit**2 - floor**2) / (error**2 - floor**2) * 0.99

    def _within_bytes(self, smallest: Trial, by_size: Knapsack, max_bytes: float) -> Strategy:
        """Try the plans with the least predicted error that fit."""
        room = int(max_bytes) - (smallest.point.bytes - by_size.bytes(by_size.smallest()))
        if room < by_size.least_bytes:
            yield from self._try(self._choices.plan(by_size.best(room)))
            return
        knapsack, _ = self._knapsack()
        attempts = [False, True]
        for greedy in attempts:
            picks = knapsack.best(room, greedy=greedy)
            picks = knapsack.tidied(picks, _TIDYING * knapsack.error(picks))
            trial = yield from self._try(self._choices.plan(picks))
            if trial.plan in self._pruning and len(attempts) < 2 + _RETRIES:
                attempts.append(greedy)
            # A small weight that several layers share may be stored once more than was counted.
            room -= max(math.ceil(trial.excess), 0)

    def _knapsack(self) -> tuple[Knapsack, Estimates]:
        self._errors, totals = self._estimate()
        return Knapsack(self._choices, self._choices.errors(self._errors)), totals

    def _screen(self, knapsack: Knapsack, totals: Estimates, limit: float, runs: int) -> Strategy:
        """Try the smallest likely plan, with more room after each failure, then those skipped."""
        room, size = _ROOM * limit, math.inf
        likely = likely_plans(self._choices, knapsack, totals, list(self._formats), room)
        for is_first_pass in (True, False):
            for each in likely if is_first_pass else sorted(likely, key=lambda x: x.error):
                wanted = each.error <= room if is_first_pass else each.bytes < size
                if wanted and self._history.runs < runs:
                    predicted = knapsack.error(picks := each.picks)
                    plan = self._plan(knapsack.tidied(picks, _TIDYING * predicted))
                    self.uncancelled[plan] = math.sqrt(predicted)
                    if (yield from self._try(plan)).holds:
                        room, size = 0, each.bytes * (1 - _CLOSE_ENOUGH)
                    room = _ROOM * min(each.error, _ROOM * room)
