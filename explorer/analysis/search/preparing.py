"""Giving a search's plans their ranges and fits, from no sample that is to certify them."""

from collections.abc import Sequence

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.refinement.refiner import Refiner
from explorer.analysis.search.split import Split
from explorer.analysis.search.trials import Report
from explorer.plan.calibration import METHODS, Refinement
from explorer.plan.plan import Plan, with_refinement, without_ranges
from explorer.quantize.fit import Fit
from explorer.runtime.worker import Cancel


class Preparer:
    def __init__(
        self,
        evaluator: Evaluator,
        split: Split,
        refiner: Refiner | None,
        cancelled: Cancel,
        report: Report,
    ) -> None:
        self._calibrator = calibrator = evaluator.engine.calibrator
        self._ranger = calibrator.on(split.ranging, split.room) if split.ranging else calibrator
        # Ranges that a plan brings may be of any samples, unless they came with the model.
        self._remeasures = bool(split.ranging) and not evaluator.graph.plan.calibration.ranges
        self._refiner, self._cancelled, self._report = refiner, cancelled, report
        self._fits: list[Fit] = []  # The refiner remembers just those that something holds.

    @property
    def refines(self) -> bool:
        return self._refiner is not None

    def __call__(self, plan: Plan) -> Plan:
        return self._calibrator.calibrated(self._unfitted(plan), self._cancelled, self._progress)

    def all_at_once(self, plans: Sequence[Plan]) -> list[Plan]:
        """Prepare several plans with one pass over the calibration data."""
        if self._refiner:
            ranged = list(map(self._unfitted, plans))
            self._fits += self._refiner.fits(ranged, self._cancelled, self._progress)
        return list(map(self, plans))

    def _unfitted(self, plan: Plan) -> Plan:
        plan = self._ranger.with_ranges(without_ranges(plan) if self._remeasures else plan)
        is_narrow = any(each.weights or each.inputs for each in plan.values())
        return with_refinement(plan, Refinement(METHODS)) if self._refiner and is_narrow else plan

    def _progress(self, share: float) -> None:
        self._report(f"refining, {share:.0%}")
