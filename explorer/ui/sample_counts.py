"""How many samples a plan's figures are of."""

import functools

from explorer.analysis.evaluator import Evaluator
from explorer.plan.plan import Plan


class SampleCounts:
    """Gives ``evaluator.measuring(plan).samples`` without the engine's lock, which a job holds."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def of(self, plan: Plan) -> int:
        """Return the count for the plan of a Result, which has its fits."""
        is_fitted = any(fit.key and fit.methods for fit in plan.calibration.refinement.fits)
        return self._unfitted if is_fitted else self._evaluator.samples

    @functools.cached_property
    def _unfitted(self) -> int:
        refiner = self._evaluator.engine.calibrator.refiner
        return sum(int(refiner.unfitted(batch).sum()) for batch in self._evaluator.batches)
