"""What the widget needs from the Explorer that it shows."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from explorer.analysis.changes import Change
from explorer.analysis.detail import Detail
from explorer.analysis.faults.fix import Repair
from explorer.analysis.journal import Journal
from explorer.analysis.reruns.station import Cancel
from explorer.analysis.result import Result
from explorer.analysis.search.found import Found
from explorer.analysis.search.ledger import Report
from explorer.analysis.sensitivities.sensitivity import Drifts
from explorer.analysis.study import Study
from explorer.io.models import Model
from explorer.precision.plan import Plan


class Written(Protocol):
    @property
    def paths(self) -> tuple[Path, ...]: ...


class Backend(Protocol):
    model: Model
    name: str
    study: Study
    journal: Journal

    @property
    def plan(self) -> Plan: ...
    @property
    def can_undo(self) -> bool: ...
    def change(self, change: Callable[[Plan], Plan]) -> None: ...
    def undo(self) -> None: ...
    def run(self, plan: Plan, cancelled: Cancel = ...) -> Result: ...
    def fix(self, *, cancelled: Cancel) -> Repair: ...
    def sensitivity(self, formats: object, report: Report, cancelled: Cancel) -> Drifts: ...
    def search(self, report: Report, cancelled: Cancel, **request: Any) -> Found: ...
    def detail(self, plan: Plan, layer: str, cancelled: Cancel = ...) -> Detail: ...
    def changes(self, plan: Plan, count: int, cancelled: Cancel) -> list[Change]: ...
    def keep(self, name: str) -> None: ...
    def export(self, path: str) -> Written: ...
