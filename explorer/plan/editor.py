"""The plan in force and its pinned layers, with the steps that Undo takes back."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from explorer.errors import PlanError, listing
from explorer.plan.code import as_code
from explorer.plan.plan import Plan, same_formats, with_target
from explorer.plan.ties import Tie, carried


class _Step(NamedTuple):
    plan: Plan  # Plans share what they have in common, so a step costs only its changes.
    toggled: frozenset[str] = frozenset()  # The layers that it pinned or unpinned.
    automatic: tuple[str, ...] = ()


class PlanEditor:
    """Changes the plan in force, from any thread. No change reaches a pinned layer."""

    def __init__(
        self,
        loaded: Plan,
        calibrated: Callable[[Plan], Plan],
        target: str | None,
        ties: Sequence[Tie] = (),
    ) -> None:
        self._loaded, self._calibrated, self._ties = loaded, calibrated, ties
        self._steps, self._lock = [_Step(with_target(loaded, target))], threading.RLock()
        self._pinned = set[str]()
        self.on_change: Callable[[], None] = lambda: None

    @property
    def plan(self) -> Plan:
        """The plan in force. It may lack its ranges, so compare it with ``are_equal``."""
        return self._steps[-1].plan

    @property
    def loaded(self) -> Plan:
        """The plan that the model came with, for the target in force."""
        return with_target(self._loaded, self.plan.target)

    @property
    def pinned(self) -> frozenset[str]:
        with self._lock:
            return frozenset(self._pinned)

    @property
    def automatic(self) -> tuple[str, ...]:
        """The layers that the latest Fix or search changed."""
        return self._steps[-1].automatic

    @property
    def can_undo(self) -> bool:
        return len(self._steps) > 1

    @property
    def can_reset(self) -> bool:
        with self._lock:
            return not self.are_equal(self._with_pins_held(self.loaded), self.plan)

    def are_equal(self, a: Plan, b: Plan) -> bool:
        """Whether two plans are equal once each has just the ranges that it needs."""
        # Ranges take a run to measure, so the cheap tests come first.
        settings = {(x.calibration.percentile, x.calibration.refinement.methods) for x in (a, b)}
        if len(settings) > 1 or a.target != b.target or not same_formats(a, b):
            return False
        return a.calibration == b.calibration or self._calibrated(a) == self._calibrated(b)

    def change(
        self,
        change: Callable[[Plan], Plan],
        layers: Collection[str] = (),
        spared: Collection[str] = (),
    ) -> None:
        """Change the plan, but for its pinned layers. If all of ``layers`` are, it is refused.

        Those that share a weight with ``layers`` follow them, unless they are ``spared``.
        """
        with self.editing():
            if layers and self._pinned.issuperset(layers):
                verb, them = ("are", "them") if len(layers) > 1 else ("is", "it")
                raise PlanError(f"{listing(layers, 3)} {verb} pinned. Unpin {them} first.")
            plan = self._with_pins_held(change(self.plan))
            plan = carried(self.plan, plan, self._ties, layers, self._pinned.union(spared))
            self._push(plan, self.automatic)

    def completed(self, given: Mapping[str, object]) -> Plan:
        """Return a whole plan, in which the layers that are left out are as loaded.

        Those that share a weight follow a dict's layers. A Plan may have been saved, and keeps its
        meaning.
        """
        loaded = self.loaded
        plan = loaded.updated(given)
        if isinstance(given, Plan) or not self._ties:
            return plan
        named = [path for pattern in given for path in loaded.select(pattern)]
        return carried(loaded, plan, self._ties, named, self.pinned)

    def apply(self, plan: Plan, *, is_searched: bool) -> str | None:
        """Put a whole plan in force. Return a sentence if pins kept some layers from it."""
        with self.editing():
            held = self._with_pins_held(plan)
            self._push(held, held.differences(self.plan) if is_searched else self.automatic)
        spared = held.differences(plan)
        return f"Pinned layers kept their formats: {listing(spared, 3)}." if spared else None

    def propose(self, plan: Plan, start: Plan) -> bool:
        """Apply what Fix or a search made of ``start``, unless the user has moved on from it."""
        with self.editing():
            if is_due := self.plan is start and self._with_pins_held(plan) is plan:
                self._push(plan, plan.differences(start))
        return is_due

    def retarget(self, target: str | None) -> None:
        self.change(lambda plan: with_target(plan, target))

    def reset(self) -> None:
        with self.editing():
            self._push(self._with_pins_held(self.loaded), ())

    def pin(self, paths: Iterable[str], pinned: bool) -> None:
        with self.editing():
            self._toggle_pins(path for path in paths if (path in self._pinned) != pinned)

    def pin_only(self, paths: Iterable[str]) -> None:
        with self.editing():
            self._toggle_pins(self._pinned.symmetric_difference(paths))

    def undo(self) -> None:
        with self.editing():
            if self.can_undo:
                self._pinned ^= self._steps.pop().toggled

    def code(self, plan: Plan) -> str:
        """Return the calls that rebuild a plan and the pins."""
        return as_code(plan, self._loaded, self.pinned, self._ties)

    def resume(self, earlier: "PlanEditor", convert: Callable[[Plan], Plan]) -> None:
        """Take over another editor's pins and steps, with each of its plans converted."""
        self._steps = [step._replace(plan=convert(step.plan)) for step in earlier._steps]
        self._pinned = set(earlier.pinned)

    @contextlib.contextmanager
    def editing(self) -> Iterator[None]:
        """Keep other threads' changes out, and then call ``on_change``."""
        with self._lock:
            yield
        self.on_change()

    def _with_pins_held(self, plan: Plan) -> Plan:
        """Return the plan with the pinned layers as they are now."""
        current = self.plan
        moved = self._pinned.intersection(plan.differences(current)) if self._pinned else ()
        if not moved:
            return plan
        held = plan.updated({path: current[path] for path in moved})
        if upcasts := current.upcasts.intersection(moved):
            return Plan(
                held,
                upcasts=held.upcasts | upcasts,
                calibration=held.calibration,
                target=held.target,
                kv_cache=held.kv_cache,
            )
        return held

    def _toggle_pins(self, paths: Iterable[str]) -> None:
        if toggled := frozenset(paths):
            self._pinned ^= toggled
            self._steps.append(self._steps[-1]._replace(toggled=toggled))

    def _push(self, plan: Plan, automatic: Iterable[str]) -> None:
        if not self.are_equal(plan, self.plan):
            self._steps.append(_Step(plan, automatic=tuple(automatic)))
