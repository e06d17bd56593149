"""The state behind an Explorer, which cells and the widget change from their own threads."""

import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from explorer.analysis.changes import Change, changes_of
from explorer.analysis.detail import Detail, detail_of
from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import Repair, fix
from explorer.analysis.history import History
from explorer.analysis.result import Result
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.result import SearchResult
from explorer.analysis.search.trials import Report
from explorer.analysis.sensitivity.sensitivity import Errors, named_formats, sensitivity
from explorer.app import exporting, searching
from explorer.app.naming import name_of
from explorer.app.undo import UndoStack
from explorer.errors import PlanError, listing
from explorer.importers.models import Model
from explorer.plan.calibration import Calibration
from explorer.plan.code import as_code
from explorer.plan.plan import Plan, with_calibration
from explorer.runtime.worker import Cancel, never
from explorer.storage.files import PathLike


class Session:
    def __init__(self, model: Model, evaluator: Evaluator, more_data: searching.MoreData) -> None:
        self.model, self.evaluator, self._more_data = model, evaluator, more_data
        self.name, self.history = name_of(model), History()
        self.on_change: Callable[[], None] | None = None  # Of the undo_stack or the history.
        self._undo_stack = UndoStack(model.graph.plan)
        self._changing = threading.RLock()

    @property
    def plan(self) -> Plan:
        """It may lack its calibration, which takes a run."""
        return self._undo_stack.plan

    @property
    def pinned(self) -> frozenset[str]:
        with self._changing:
            return frozenset(self._undo_stack.pinned)

    @property
    def automatic(self) -> tuple[str, ...]:
        """The layers that the latest Fix or search changed."""
        return self._undo_stack.automatic

    @property
    def can_undo(self) -> bool:
        return self._undo_stack.can_undo

    @property
    def can_reset(self) -> bool:
        with self._changing:
            return self._undo_stack.with_pins_held(self.model.graph.plan) != self.plan

    @property
    def has_work(self) -> bool:
        """Whether the user would lose anything with this session."""
        return bool(self.can_undo or self.history.kept or self.history.found)

    def change(self, change: Callable[[Plan], Plan], layers: Collection[str] = ()) -> None:
        """Change the plan, but for its pinned layers. If all of ``layers`` are, it is refused."""
        with self._changing:
            if layers and all(path in self._undo_stack.pinned for path in layers):
                verb, them = ("are", "them") if len(layers) > 1 else ("is", "it")
                raise PlanError(f"{listing(layers, 3)} {verb} pinned. Unpin {them} first.")
            self._undo_stack.change(change(self.plan))
        self._announce()

    def apply(self, plan: Plan) -> str | None:
        """Put a whole plan in force. Return a sentence if pins kept some layers from it."""
        with self._changing:
            held = self._undo_stack.with_pins_held(plan)
            changed = tuple(held.differences(self.plan)) if self.history.has_found(plan) else None
            self._undo_stack.change(held, changed)
        self._announce()
        spared = held.differences(plan)
        return f"Pinned layers kept their formats: {listing(spared, 3)}." if spared else None

    def propose(self, plan: Plan, start: Plan) -> bool:
        """Apply what Fix or a search made of ``start``, unless the user has moved on from it."""
        with self._changing:
            is_due = self.plan is start and self._undo_stack.with_pins_held(plan) is plan
            if is_due:
                self._undo_stack.change(plan, tuple(plan.differences(start)))
        self._announce()
        return is_due

    def reset(self) -> None:
        with self._changing:
            self._undo_stack.change(self.model.graph.plan, automatic=())
        self._announce()

    def pin(self, paths: Iterable[str], pinned: bool) -> None:
        with self._changing:
            undo_stack = self._undo_stack
            undo_stack.toggle_pins(path for path in paths if (path in undo_stack.pinned) != pinned)
        self._announce()

    def pin_only(self, paths: Iterable[str]) -> None:
        with self._changing:
            self._undo_stack.toggle_pins(self.pinned.symmetric_difference(paths))
        self._announce()

    def undo(self) -> None:
        with self._changing:
            self._undo_stack.undo()
        self._announce()

    def code(self, plan: Plan) -> str:
        return as_code(plan, self.model.graph.plan, self.pinned)

    def take_over(self, earlier: "Session") -> None:
        """Continue a session of the same model on other inputs, and measure its kept plans anew."""

        def without_ranges(plan: Plan) -> Plan:
            """Those that came with the model stay. Any others are of the earlier inputs."""
            if self.model.graph.plan.calibration.ranges:
                return plan
            return with_calibration(plan, Calibration(plan.calibration.percentile))

        for name, result in earlier.history.kept.items():
            self.keep(without_ranges(result.plan), name)
        self._undo_stack = earlier._undo_stack.converted(without_ranges)

    def run(self, plan: Plan, cancelled: Cancel = never) -> Result:
        result = self.evaluator.run(plan, cancelled)
        self._note(lambda history: history.with_try(result))
        return result

    def fix(self, headroom: float = 2, cancelled: Cancel = never) -> Repair:
        start = self.plan
        repair = fix(self.evaluator, start, headroom, cancelled, self.pinned)
        self._note(lambda history: replace(history.with_try(repair.result), repair=repair))
        if repair.widened:
            self.propose(repair.result.plan, start)
        return repair

    def sensitivity(
        self, formats: object, report: Report, cancelled: Cancel = never, exact: bool = False
    ) -> Errors:
        drifts = sensitivity(
            self.evaluator,
            named_formats(formats),
            exact=exact,
            cancelled=cancelled,
            progress=lambda share: report(f"{share:.0%}"),
        )
        self._note(lambda old: replace(old, sensitivities={**old.sensitivities, **drifts}))
        return drifts

    def search(
        self, report: Report, cancelled: Cancel = never, pinned: Iterable[str] = (), **fields: Any
    ) -> SearchResult:
        """``fields`` are a Request's. ``pinned`` adds to the pins, for this search."""
        plan = self.plan
        request = searching.Request(pinned=self.pinned.union(pinned), **fields)
        found = searching.search(self.evaluator, plan, request, self._more_data, cancelled, report)
        self._note(lambda history: replace(history, found=found, target=request.target))
        return found

    def least_bytes(self, formats: object, target: str | None) -> int:
        """Return the size of the smallest plan that a search may choose."""
        request = searching.Request(
            formats=formats, budget=Budget(), pinned=self.pinned, target=target
        )
        return searching.least_bytes(self.evaluator, self.plan, request)

    def detail(self, plan: Plan, layer: str, cancelled: Cancel = never) -> Detail:
        return detail_of(self.evaluator, plan, layer, cancelled)

    def changes(self, plan: Plan, count: int, cancelled: Cancel = never) -> list[Change]:
        return changes_of(self.evaluator, plan, self.model.vocabulary, count, cancelled)

    def keep(self, plan: Plan, name: str) -> None:
        result = self.run(plan)
        self._note(lambda history: history.with_kept(name, result))

    def rename_kept(self, name: str, new_name: str) -> None:
        self._note(lambda history: history.with_renamed(name, new_name))

    def delete_kept(self, name: str) -> None:
        self._note(lambda history: history.without_kept(name))

    def occupants(self, path: PathLike) -> list[str]:
        """Return a sentence on each file that writing to ``path`` would replace."""
        return exporting.occupants(self.model, path)

    def export(self, plan: Plan, path: PathLike, overwrite: bool) -> exporting.Export:
        return exporting.export(self.model, self.evaluator, plan, path, overwrite=overwrite)

    def report(self, plan: Plan, path: PathLike, overwrite: bool) -> None:
        exporting.report(self.model, self.evaluator, plan, path, overwrite=overwrite)

    def free_caches(self) -> None:
        self.evaluator.forget_plans()
        self.evaluator.engine.worker.cache.prioritize({})

    def _note(self, learn: Callable[[History], History]) -> None:
        with self._changing:
            self.history = learn(self.history)
        self._announce()

    def _announce(self) -> None:
        if listener := self.on_change:
            listener()
