"""The clicks that change the plan or its pins."""

from collections.abc import Sequence

from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.ui import state
from explorer.ui.backend import Backend


class Edits:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._paths = backend, list(backend.editor.plan)

    def set(self, layers: Sequence[int], field: str, value: str | None) -> None:
        """Change one field of each layer's Precision, and keep the other two."""
        paths = [self._paths[place] for place in layers]

        def change(plan: Plan) -> Plan:
            changes = {path: _with_field(plan[path], field, value) for path in paths}
            # As with `ex.set`, only choosing a dtype ends an upcast.
            return plan.updated(Plan(changes, upcasts=() if field == "dtype" else plan.upcasts))

        self._backend.editor.change(change, paths)

    def pin(self, layers: Sequence[int], pinned: bool) -> None:
        self._backend.editor.pin([self._paths[place] for place in layers], pinned)

    def apply(self, key: str) -> state.State:
        """Take the plan of a point on the frontier's plot."""
        points = (point for each in self._backend.history.points().values() for point in each)
        chosen = next((point for point in points if state.key_of(point) == key), None)
        return {"remark": chosen and self._backend.apply(chosen.plan)}

    def restore(self, name: str) -> state.State:
        return {"remark": self._backend.apply(self._backend.history.kept_as(name).plan)}


def _with_field(precision: Precision, field: str, value: str | None) -> Precision:
    return Precision(*(value if f == field else getattr(precision, f) for f in state.FIELDS))
