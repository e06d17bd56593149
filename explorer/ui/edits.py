"""The clicks that change the plan, its target or its pins."""

from collections.abc import Sequence

from explorer.errors import PlanError, listing
from explorer.plan.plan import Plan
from explorer.ui import state
from explorer.ui.backend import Backend
from explorer.ui.limits import Limits, has_effect, with_field


class Edits:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._paths = backend, list(backend.editor.plan)
        self._limits = Limits(backend.model.graph)

    def set(self, layers: Sequence[int], field: str, value: str | None) -> state.State:
        """Change one field of each layer's Precision, where the target can hold the new value."""
        chosen = [self._paths[place] for place in layers]
        refused = self._limits.refusals(self._backend.editor.plan, chosen, field, value)
        paths, reason = [x for x in chosen if x not in refused], next(iter(refused.values()), None)
        if reason and not any(has_effect(self._backend.model.graph, x, field) for x in paths):
            raise PlanError(reason)

        def change(plan: Plan) -> Plan:
            changes = {path: with_field(plan[path], field, value) for path in paths}
            # As with `ex.set`, only choosing a dtype ends an upcast.
            return plan.updated(Plan(changes, upcasts=() if field == "dtype" else plan.upcasts))

        self._backend.editor.change(change, paths, refused)
        return {"remark": reason and f"Left out {listing(refused, 3)}: {reason}"}

    def limits(
        self, layers: Sequence[int], field: str, formats: Sequence[str | None]
    ) -> state.State:
        """Say what the target makes of each format that a menu offers for these layers."""
        paths = [self._paths[place] for place in layers]
        return {"limits": self._limits.of(self._backend.editor.plan, paths, field, formats)}

    def retarget(self, target: str | None) -> None:
        self._backend.retarget(target)

    def set_kv_cache(self, value: str | None) -> None:
        self._backend.set_kv_cache(value)

    def pin(self, layers: Sequence[int], pinned: bool) -> None:
        self._backend.editor.pin([self._paths[place] for place in layers], pinned)

    def apply(self, key: str) -> state.State:
        """Take the plan of a point on the frontier's plot."""
        known = self._backend.history.points(self._backend.editor.plan.target)
        points = (point for each in known.values() for point in each)
        chosen = next((point for point in points if state.key_of(point) == key), None)
        return {"remark": chosen and self._backend.apply(chosen.plan)}

    def restore(self, name: str) -> state.State:
        return {"remark": self._backend.apply(self._backend.history.kept_as(name).plan)}
