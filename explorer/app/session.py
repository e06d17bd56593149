"""The state behind an Explorer, which cells and the widget change from their own threads."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from explorer.analysis.evaluator import Evaluator, Watch
from explorer.analysis.fix import Repair, fix
from explorer.analysis.generation import Generation, generate
from explorer.analysis.history import History
from explorer.analysis.refinement.refine import Refined, refine
from explorer.analysis.refinement.refiner import Refiner
from explorer.analysis.result import Result
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.result import SearchResult
from explorer.analysis.search.trials import Report
from explorer.analysis.sensitivity.sensitivity import Errors, named_formats, sensitivity
from explorer.app import exporting, searching
from explorer.app.naming import name_of
from explorer.errors import InputError, PlanError
from explorer.graph.sharing import ties_of
from explorer.importers.models import Model
from explorer.objectives.base import Objective
from explorer.objectives.samplewise import DRIFT, KL
from explorer.plan.calibration import Refinement
from explorer.plan.editor import PlanEditor
from explorer.plan.plan import Plan, with_kv_cache, with_refinement, without_ranges
from explorer.runtime.worker import Cancel, never
from explorer.storage.files import PathLike
from explorer.targets.registry import target_named


class Session:
    """A model with its evaluator, the plan in force, and the history of what has been run."""

    def __init__(
        self,
        model: Model,
        evaluator: Evaluator,
        refiner: Refiner,
        more_data: searching.MoreData,
        target: str | None,
    ) -> None:
        self._refiner, self._loaded_target = refiner, target
        self.model, self.evaluator, self._more_data = model, evaluator, more_data
        self.check_target(target)
        self.name, self.history = name_of(model), History()
        calibrated = evaluator.engine.calibrator.with_ranges
        self.editor = PlanEditor(model.graph.plan, calibrated, target, ties_of(model.graph))

    @property
    def has_work(self) -> bool:
        """Whether the user would lose anything with this session."""
        return bool(self.editor.can_undo or self.history.kept or self.history.found)

    def apply(self, plan: Plan) -> str | None:
        """Put a whole plan in force. Return a sentence if pins kept some layers from it."""
        self.check_target(plan.target)
        self._check_kv_cache(plan)
        if self.evaluator.engine.calibrator.needs_fitting(plan):
            self._refiner.data  # noqa: B018  It raises if there is too little.
        found = self.history.found
        searched = (found.plan, *(point.plan for point in found.frontier)) if found else ()
        is_searched = any(self.editor.are_equal(plan, each) for each in searched)
        return self.editor.apply(plan, is_searched=is_searched)

    def check_target(self, name: object) -> None:
        if name is not None and not target_named(name).takes(self.model.graph):
            raise InputError(f"The target {name!r} cannot hold this model's operators.")

    def retarget(self, name: str | None) -> None:
        """Make runs follow a target, and searches and exports too. Undo takes it back."""
        if name is not None:
            target_named(name).check_model(self.model)
        self.check_target(name)
        self.editor.retarget(name)

    def set_kv_cache(self, fmt: object) -> None:
        self._check_kv_cache(with_kv_cache(self.editor.plan, fmt))
        self.editor.change(lambda plan: with_kv_cache(plan, fmt))

    def _check_kv_cache(self, plan: Plan) -> None:
        if plan.kv_cache and not self.evaluator.has_kv_cache:
            raise PlanError(
                "This model has no KV cache: it is no language model that generates with attention."
            )

    def generate(
        self, plan: Plan, prompt: object, count: int, report: Report, cancelled: Cancel = never
    ) -> Generation:
        return generate(self.model, self.evaluator, plan, prompt, count, cancelled, report)

    def measure(self, plan: Plan) -> exporting.Export:
        return exporting.measure(self.model, self.evaluator, plan)

    def resume(self, earlier: "Session") -> None:
        """Continue a session of the same model on other inputs, and measure its kept plans anew."""

        def anew(plan: Plan) -> Plan:
            """Drop the ranges that were measured on the earlier inputs."""
            if self.model.graph.plan.calibration.ranges:  # They came with the model.
                return plan
            return without_ranges(plan)

        for name, result in earlier.history.kept.items():
            self.keep(anew(result.plan), name)
        self.editor.resume(earlier.editor, anew)
        # The same target as before does not override one that the user has chosen since.
        if self._loaded_target not in (None, earlier._loaded_target):
            self.retarget(self._loaded_target)

    def run(self, plan: Plan, cancelled: Cancel = never, watch: Watch | None = None) -> Result:
        result = self.evaluator.run(plan, cancelled, watch)
        self._update_history(lambda history: history.with_try(result))
        return result

    def fix(self, headroom: float = 2, cancelled: Cancel = never) -> Repair:
        start = self.editor.plan
        repair = fix(self.evaluator, start, headroom, cancelled, self.editor.pinned)
        self._update_history(
            lambda history: replace(history.with_try(repair.result), repair=repair)
        )
        if repair.widened:
            self.editor.propose(repair.result.plan, start)
        return repair

    def refine(self, report: Report, cancelled: Cancel = never) -> Refined:
        start = self.editor.plan
        refined = refine(self.evaluator, self._refiner, start, cancelled, report)
        self._update_history(lambda history: history.with_try(refined.result))
        self.editor.propose(refined.result.plan, start)
        return refined

    def sensitivity(
        self,
        formats: object,
        report: Report,
        cancelled: Cancel = never,
        exact: bool = False,
        objective: str | None = None,
    ) -> Errors:
        target, shown = self.editor.plan.target, self.evaluator.main_measure
        measure = self._objective(shown if objective is None else objective)
        drifts = sensitivity(
            self.evaluator.probing(measure, target=target),
            named_formats(formats),
            exact=exact,
            cancelled=cancelled,
            progress=lambda share: report(f"{share:.0%}"),
        )
        if measure.name == shown:
            self._update_history(lambda history: history.with_sensitivities(target, drifts))
        return drifts

    def search(
        self, report: Report, cancelled: Cancel = never, pinned: Iterable[str] = (), **fields: Any
    ) -> SearchResult:
        """Search with a Request of ``fields``. ``pinned`` adds to the pins, for this search."""
        plan = self.editor.plan
        if self.evaluator.engine.calibrator.needs_fitting(plan):
            plan = with_refinement(plan, Refinement())
        fields["target"] = fields.get("target") or plan.target
        if fields["target"] != plan.target:
            target_named(fields["target"]).check_model(self.model)
        if fields["budget"].max_bytes is not None:
            fields["overhead"] = self._overhead(fields["target"])
        request = searching.Request(pinned=self.editor.pinned.union(pinned), **fields)
        found = searching.search(
            self.evaluator, plan, request, self._more_data, self._refiner, cancelled, report
        )
        self._update_history(lambda history: replace(history, found=found))
        return found

    def least_bytes(self, formats: object) -> int:
        """Return the size of the smallest plan that a search may choose."""
        plan = self.editor.plan
        request = searching.Request(
            formats=formats,
            budget=Budget(),
            pinned=self.editor.pinned,
            target=plan.target,
            overhead=self._overhead(plan.target),
        )
        return searching.least_bytes(self.evaluator, plan, request)

    def keep(self, plan: Plan, name: str) -> None:
        result = self.run(plan)
        self._update_history(lambda history: history.with_kept(name, result))

    def rename_kept(self, name: str, new_name: str) -> None:
        self._update_history(lambda history: history.with_renamed(name, new_name))

    def delete_kept(self, name: str) -> None:
        self._update_history(lambda history: history.without_kept(name))

    def occupants(self, path: PathLike) -> list[str]:
        """Return a sentence on each file that writing to ``path`` would replace."""
        return exporting.occupants(self.model, path, self.editor.plan.target)

    def export(self, plan: Plan, path: PathLike, overwrite: bool) -> exporting.Export:
        return exporting.export(self.model, self.evaluator, plan, path, overwrite=overwrite)

    def report(self, plan: Plan, path: PathLike, overwrite: bool) -> None:
        exporting.report(self.model, self.evaluator, plan, path, overwrite=overwrite)

    def free_caches(self) -> None:
        self.evaluator.forget_plans()
        self.evaluator.engine.worker.cache.prioritize({})

    def _overhead(self, target: str | None) -> int:
        return 0 if target is None else target_named(target).overhead(self.model)

    def _objective(self, name: object) -> Objective[Any]:
        if name == DRIFT:
            return self.evaluator.drift
        if name not in (KL, "kl_divergence"):
            raise InputError(f"objective must be {DRIFT!r} or {KL!r}, not {name!r}.")
        if self.evaluator.divergence is None:
            raise InputError("The KL divergence needs an output of class or token scores.")
        return self.evaluator.divergence

    def _update_history(self, update: Callable[[History], History]) -> None:
        with self.editor.editing():
            self.history = update(self.history)
