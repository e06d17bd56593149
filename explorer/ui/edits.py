"""The clicks that change the plan."""

from collections.abc import Sequence

from explorer.precision.layer import Precision
from explorer.precision.plan import Plan
from explorer.ui import state
from explorer.ui.backend import Backend


class Edits:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def set(self, layers: Sequence[int], field: str, value: str | None) -> None:
        """Change one field of each layer's Precision, and keep the other two."""

        def change(plan: Plan) -> Plan:
            paths = list(plan)
            changes = {paths[i]: _with_field(plan[paths[i]], field, value) for i in layers}
            # As with `ex.set`, only choosing a dtype ends an upcast.
            return plan.updated(Plan(changes, upcasts=() if field == "dtype" else plan.upcasts))

        self._backend.change(change)

    def apply(self, key: str) -> None:
        """Take the plan of a point on the frontier's plot."""
        points = (point for each in self._backend.journal.points().values() for point in each)
        if chosen := next((point for point in points if state.key_of(point) == key), None):
            self._backend.change(lambda _: chosen.plan)

    def restore(self, name: str) -> None:
        self._backend.change(lambda _: self._backend.journal.kept[name].plan)

    def undo(self) -> None:
        self._backend.undo()

    def reset(self) -> None:
        self._backend.change(lambda _: self._backend.model.graph.plan)


def _with_field(precision: Precision, field: str, value: str | None) -> Precision:
    return Precision(*(value if f == field else getattr(precision, f) for f in state.FIELDS))
