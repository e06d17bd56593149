"""Which formats a target cannot hold in some layers, or has no quick kernel for."""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from explorer.formats.floats import FLOAT32
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.targets.registry import target_named
from explorer.ui.state import FIELDS, State
from explorer.ui.targets import title_of


class Limits:
    """Asks the plan's target on demand, and about a narrow format once for each kind of layer."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._kinds: dict[str, Hashable] = {}

    def of(
        self, plan: Plan, paths: Sequence[str], field: str, formats: Sequence[str | None]
    ) -> list[State]:
        """Return for each format how many layers are ``refused`` or ``slow``, and a ``reason``."""
        groups = self._alike(plan, paths, field)
        return [self._limit(plan, groups, field, each) for each in formats]

    def refusals(
        self, plan: Plan, paths: Sequence[str], field: str, fmt: str | None
    ) -> dict[str, str]:
        """Return why the target cannot hold a format, for each layer in which it cannot."""
        groups = self._alike(plan, paths, field) if plan.target else []
        return {
            path: why for group, why in self._refused(plan, groups, field, fmt) for path in group
        }

    def _limit(self, plan: Plan, groups: list[list[str]], field: str, fmt: str | None) -> State:
        refused = list(self._refused(plan, groups, field, fmt))
        slow = 0
        if plan.target and field != "dtype":
            target, firsts = target_named(plan.target), {group[0] for group, _ in refused}
            slow = sum(
                len(group)
                for group in groups
                if (path := group[0]) not in firsts
                and not target.is_quick(self._graph, path, with_field(plan[path], field, fmt))
            )
        return {
            "refused": sum(len(group) for group, _ in refused),
            "reason": refused[0][1] if refused else None,
            "slow": slow,
        }

    def _refused(
        self, plan: Plan, groups: Iterable[list[str]], field: str, fmt: str | None
    ) -> Iterator[tuple[list[str], str]]:
        if not (plan.target and fmt):
            return
        # The field is judged alone, or one that the target refuses would block the other menus.
        target, alone = target_named(plan.target), with_field(Precision(FLOAT32), field, fmt)
        for group in groups:
            if objection := target.objection(self._graph, group[0], alone):
                what = objection.replace("this layer's", "the")  # It may be said of many.
                yield group, f"{title_of(plan.target)} cannot hold {what}."

    def _alike(self, plan: Plan, paths: Sequence[str], field: str) -> list[list[str]]:
        """Group the layers on which the field has an effect, by what the target will say."""
        if field == "dtype":  # That depends on the nodes after a layer too.
            return [[path] for path in paths]
        groups: dict[Hashable, list[str]] = {}
        for path in (path for path in paths if has_effect(self._graph, path, field)):
            groups.setdefault((self._kind(path), plan[path]), []).append(path)
        return list(groups.values())

    def _kind(self, path: str) -> Hashable:
        """Return a layer's operators, with their settings and the shapes of their weights."""
        if path not in self._kinds:
            graph, kind = self._graph, []
            for node in (graph.nodes[index] for index in graph.layers[path]):
                shapes = (graph.stored[x].shape if x in graph.stored else None for x in node.inputs)
                settings = repr(sorted(node.attributes.items()))
                kind.append((node.op, settings, node.within is None, *shapes))
            self._kinds[path] = path in operands_of(graph).weighted, *kind
        return self._kinds[path]


def has_effect(graph: Graph, path: str, field: str) -> bool:
    operands = operands_of(graph)
    return field == "dtype" or path in (
        operands.weighted if field == "weights" else operands.counts
    )


def with_field(precision: Precision, field: str, value: str | None) -> Precision:
    return Precision(*(value if f == field else getattr(precision, f) for f in FIELDS))
