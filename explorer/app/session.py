"""The state behind an Explorer, which cells and the widget change from their own threads."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from explorer.analysis.changes import Change, changes_of
from explorer.analysis.detail import Detail, detail_of
from explorer.analysis.faults.fix import Repair, fix
from explorer.analysis.journal import Journal
from explorer.analysis.reruns.station import Cancel
from explorer.analysis.result import Result
from explorer.analysis.search.found import Found
from explorer.analysis.search.ledger import Report
from explorer.analysis.sensitivities.sensitivity import Drifts, named_formats, sensitivity
from explorer.analysis.study import Study
from explorer.app.exporting import Export, export
from explorer.app.naming import name_of
from explorer.app.searching import MoreData, Request, search
from explorer.errors import InputError
from explorer.files import PathLike
from explorer.io.models import Model
from explorer.precision.plan import Plan


def never() -> bool:
    return False


class Session:
    def __init__(self, model: Model, study: Study, more_data: MoreData) -> None:
        self.model, self.study, self._more_data = model, study, more_data
        self.name, self.journal = name_of(model), Journal()
        self.on_change: Callable[[], None] | None = None  # Of the plan or the journal.
        self._plans = [model.graph.plan]  # The last is in force, and `undo` returns to the others.
        self._changing = threading.RLock()

    @property
    def plan(self) -> Plan:
        """It may lack its calibration, which takes a run."""
        return self._plans[-1]

    @property
    def can_undo(self) -> bool:
        return len(self._plans) > 1

    def change(self, change: Callable[[Plan], Plan]) -> None:
        with self._changing:
            current = self.plan
            plan = change(current)
            if (plan, plan.calibration) != (current, current.calibration):
                self._plans.append(plan)
        self._announce()

    def undo(self) -> None:
        with self._changing:
            if self.can_undo:
                self._plans.pop()
        self._announce()

    def run(self, plan: Plan, cancelled: Cancel = never) -> Result:
        result = self.study.run(plan, cancelled)
        self._note(lambda journal: journal.with_try(result))
        return result

    def fix(self, headroom: float = 2, cancelled: Cancel = never) -> Repair:
        """A plan that was chosen meanwhile stays in force."""
        start = self.plan
        repair = fix(self.study, self.study.calibrator.calibrated(start), headroom, cancelled)
        self._note(lambda journal: replace(journal.with_try(repair.result), repair=repair))
        self.change(lambda plan: repair.result.plan if plan == start and repair.widened else plan)
        return repair

    def sensitivity(
        self, formats: object, report: Report, cancelled: Cancel = never, exact: bool = False
    ) -> Drifts:
        drifts = sensitivity(
            self.study,
            named_formats(formats),
            exact=exact,
            cancelled=cancelled,
            progress=lambda share: report(f"{share:.0%}"),
        )
        self._note(lambda old: replace(old, sensitivities={**old.sensitivities, **drifts}))
        return drifts

    def search(self, report: Report, cancelled: Cancel = never, **request: Any) -> Found:
        """``request`` holds the fields of a Request."""
        plan = self.study.calibrator.calibrated(self.plan)
        found = search(self.study, plan, Request(**request), self._more_data, cancelled, report)
        self._note(lambda journal: replace(journal, found=found))
        return found

    def detail(self, plan: Plan, layer: str, cancelled: Cancel = never) -> Detail:
        return detail_of(self.study, plan, layer, cancelled)

    def changes(self, plan: Plan, count: int, cancelled: Cancel = never) -> list[Change]:
        return changes_of(self.study, plan, self.model.vocabulary, count, cancelled)

    def keep(self, name: str) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A plan is kept under a name, not under {name!r}.")
        result = self.run(self.plan)
        self._note(lambda journal: replace(journal, kept={**journal.kept, name: result}))

    def export(self, path: PathLike, overwrite: bool = False) -> Export:
        plan = self.study.calibrator.calibrated(self.plan)
        return export(self.model, self.study, plan, path, overwrite=overwrite)

    def free_caches(self) -> None:
        self.study.forget_plans()
        self.study.station.cache.prioritize({})

    def _note(self, learn: Callable[[Journal], Journal]) -> None:
        with self._changing:
            self.journal = learn(self.journal)
        self._announce()

    def _announce(self) -> None:
        if listener := self.on_change:
            listener()
