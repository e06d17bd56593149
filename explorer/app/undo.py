"""The plan in force and its pinned layers, with the steps that Undo takes back."""

from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from explorer.plan.plan import Plan


class _Step(NamedTuple):
    plan: Plan  # Plans share what they have in common, so a step costs only its changes.
    toggled: frozenset[str] = frozenset()  # The layers that it pinned or unpinned.
    automatic: tuple[str, ...] = ()


class UndoStack:
    """No change of plan reaches a pinned layer. It is not safe to share between threads."""

    def __init__(self, loaded: Plan) -> None:
        self._steps, self._pinned = [_Step(loaded)], set[str]()

    @property
    def plan(self) -> Plan:
        return self._steps[-1].plan

    @property
    def pinned(self) -> Set[str]:
        return self._pinned

    @property
    def automatic(self) -> tuple[str, ...]:
        """The layers that the latest Fix or search changed."""
        return self._steps[-1].automatic

    @property
    def can_undo(self) -> bool:
        return len(self._steps) > 1

    def with_pins_held(self, plan: Plan) -> Plan:
        """Return the plan with the pinned layers as they are now."""
        current = self.plan
        moved = self._pinned.intersection(plan.differences(current)) if self._pinned else ()
        if not moved:
            return plan
        held = plan.updated({path: current[path] for path in moved})
        if upcasts := current.upcasts.intersection(moved):
            return Plan(held, upcasts=held.upcasts | upcasts, calibration=held.calibration)
        return held

    def change(self, plan: Plan, automatic: tuple[str, ...] | None = None) -> None:
        """Put a plan in force. Without ``automatic``, that of the step before stays."""
        plan, current = self.with_pins_held(plan), self.plan
        if plan != current:
            marked = self.automatic if automatic is None else automatic
            self._steps.append(_Step(plan, automatic=marked))

    def toggle_pins(self, paths: Iterable[str]) -> None:
        if toggled := frozenset(paths):
            self._pinned ^= toggled
            self._steps.append(self._steps[-1]._replace(toggled=toggled))

    def undo(self) -> None:
        if self.can_undo:
            self._pinned ^= self._steps.pop().toggled

    def converted(self, convert: Callable[[Plan], Plan]) -> "UndoStack":
        """Return a copy, with each of its plans converted."""
        other = UndoStack(self.plan)
        other._steps = [step._replace(plan=convert(step.plan)) for step in self._steps]
        other._pinned = set(self._pinned)
        return other
