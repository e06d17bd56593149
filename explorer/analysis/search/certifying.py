"""Deciding whether a plan keeps its budget on new inputs: by a bound, or else by a margin."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from explorer.analysis.search.split import FEWEST, Split
from explorer.analysis.search.trials import Trial
from explorer.objectives.sample_reducer import AMPLIFICATIONS, amplified
from explorer.objectives.samplewise import DRIFT, KL, Losses

RISK = 0.05  # That a search's bound is wrong, over all the plans that it tests.
# On so few samples, the error of further ones is within these multiples 19 times in 20, as
# benchmarks/margins.py measures. For a KL divergence, they are of its root.
_COUNTS = 1, 2, 4, 8, 15
_OF_TWO_VALUES, _OF_MANY_VALUES = (90, 21, 9, 5, 3.5), (1.8, 1.5, 1.3, 1.25, 1.2)
_OF_ONE_DISTRIBUTION = 2000, 400, 130, 50, 23
_FEW, _MANY = 2, 256  # Values in a sample's output. Between these, the margin is interpolated.
_HEAVIEST = 10  # For two values and n samples, the margin is 1 plus this over the root of n.
_LEAST_MARGIN = 2  # For a metric that is no mean over samples.
_SATURATING = 0.2  # With more wrong answers than this share, larger errors add few.
_LAST_BITS = 1e-12  # A drop is a difference of two means, which must not fail by these.


def drift_bound(losses: Losses, risk: float, values: int) -> float:
    """Bound a drift, for outputs of so many values a sample.

    With few values, samples that look alike may hide a heavy tail, so a margin is the least. And a
    tail is never extrapolated beyond the margin for the heaviest that was measured.
    """
    least, most = (
        losses.value * (1 + _HEAVIEST * _FEW / max(each, _FEW) / math.sqrt(losses.count))
        for each in (values, _FEW)
    )
    return max(replace(losses, tail=0).upper(risk), least, min(losses.upper(risk), most))


class Certifier:
    def __init__(self, limits: Mapping[str, float], split: Split, base: Trial, values: int) -> None:
        """``values`` is how many one sample's outputs have."""
        self.limits, self._split, self._values = limits, split, values
        self.margins: dict[str, float] = {}
        if split.held_out is None:
            few, many, rare = (
                np.interp(math.log(split.distinct), np.log(_COUNTS), np.log(each))
                for each in (_OF_TWO_VALUES, _OF_MANY_VALUES, _OF_ONE_DISTRIBUTION)
            )
            drift = np.interp(math.log(max(values, 1)), np.log([_FEW, _MANY]), [few, many])
            is_rare = KL in base.losses[0] and base.losses[0][KL].tail > 1
            self.margins = {DRIFT: math.exp(drift), KL: math.exp(2 * (rare if is_rare else drift))}

    def held_out(self, trial: Trial, measure: str) -> Losses:
        """Return the losses of the samples that had no part in choosing, or of all if none."""
        losses, flags = trial.losses[self._split.evaluator][measure], self._split.held_out
        return losses if flags is None else losses.of(flags)

    def bound(self, trial: Trial, measure: str, risk: float) -> float | None:
        losses = self.held_out(trial, measure)
        if not trial.point.drift:
            return losses.value  # It computes what the reference does.
        if self._split.held_out is None or losses.is_pooled:
            return None
        return drift_bound(losses, risk, self._values) if measure == DRIFT else losses.upper(risk)

    def passes(self, trial: Trial, share: float) -> bool:
        """Test a plan, at a share of the risk."""
        return self.holds_here(trial) and all(
            self._with_caution(trial, name, RISK * share) <= limit + _LAST_BITS * ("drop" in name)
            for name, limit in self.limits.items()
        )

    def holds_here(self, trial: Trial) -> bool:
        """Whether the budget holds on the samples at hand."""
        return all(
            trial.worst(name) <= limit + _LAST_BITS * ("drop" in name)
            for name, limit in self.limits.items()
        )

    def is_bounded(self, trial: Trial, measure: str) -> bool:
        """Whether there are enough samples for a bound to decide.

        Where losses come in rare steps, even a flawless run has a bound of a few steps.
        """
        losses = self.held_out(trial, measure)
        if self._split.held_out is None or losses.is_pooled:
            return False
        return losses.count >= self.needed(trial, measure)

    def needed(self, trial: Trial, measure: str) -> float:
        """Return about how many held-out samples a bound takes."""
        step, limit = self.held_out(trial, measure).worst, self.limits.get(measure, math.inf)
        return max(FEWEST, (8 * step / limit if limit else math.inf) if step else 0)

    def _with_caution(self, trial: Trial, measure: str, risk: float) -> float:
        if not trial.point.drift or self.is_bounded(trial, measure):
            return self.bound(trial, measure, risk) or 0
        if measure in (DRIFT, KL):
            return trial.worst(measure) * self.margins[measure]
        step = self.held_out(trial, measure).worst
        if not step:
            return trial.worst(measure) * max(self.margins.get(DRIFT, 1), _LEAST_MARGIN)
        # Too few answers change to tell a rare event's rate. But it falls at least in step with the
        # errors, so a bound under amplified errors is scaled back.
        rates = [math.inf]
        for factor in AMPLIFICATIONS:
            losses = replace(self.held_out(trial, amplified(measure, factor)), worst=step)
            if factor > 1 and losses.value > _SATURATING * step:
                break
            rates.append(losses.upper(RISK) / factor)
        return min(rates)
