"""What a search may give each layer, and what that costs in bytes."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import misfits
from explorer.analysis.memory import parameter_bytes
from explorer.analysis.sensitivity.sensitivity import Errors, Formats
from explorer.formats.floats import FLOAT16, FLOAT32, FloatFormat
from explorer.graph.graph import Graph, Storage
from explorer.graph.operands import operands_of
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision, changed, keeps_dtype, narrow_fields
from explorer.runtime.compile import compile_formats

Allowed = Callable[[str, Precision], bool]
Picks = Sequence[int]  # For each group, the position of its option.


@dataclass(frozen=True)
class Option:
    precision: Precision
    names: tuple[str, ...]  # The formats whose sensitivities make up its own.
    bytes: int


@dataclass(frozen=True)
class Group:
    """Layers that share a weight matrix take one precision, so that it is stored once."""

    layers: tuple[str, ...]
    options: tuple[Option, ...]


class Choices:
    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        formats: Formats,
        start: Plan,
        pinned: Collection[str],
        headroom: float,
        allowed: Allowed,
        fused: Sequence[Sequence[str]] = (),
        widest: Precision | None = None,
    ) -> None:
        """Pinned layers stay as in ``start``. Any other may stay ``widest``, or as the reference.

        Each set of ``fused`` layers gets one precision.
        """
        self._evaluators, evaluator = evaluators, evaluators[0]
        graph, self._operands = evaluator.graph, operands_of(evaluator.graph)
        self._graph, self._allowed, self.headroom = graph, allowed, headroom
        free = [path for path in graph.layers if path not in pinned]
        reference = evaluator.reference_plan[free[0]] if free else Precision(FLOAT32)
        if not all(allowed(path, reference) for path in free):
            reference = Precision(FLOAT32)  # Runtimes lack many kernels in float64.
        self._reference = reference = widest or reference
        self._fused = fused
        self._misfits: dict[FloatFormat, set[str]] = {reference.dtype: set()}
        # What the data says nothing about stays as it was loaded.
        unseen = set().union(*(each.diagnostics.coverage.unmeasured for each in self._evaluators))
        self.unmeasured = [path for path in free if path in unseen]
        loaded = evaluator.engine.worker.reference.graph.plan
        start = start.updated(
            {p: loaded[p] if allowed(p, loaded[p]) else reference for p in self.unmeasured}
        )
        pinned = {*pinned, *self.unmeasured}
        free = [path for path in free if path not in pinned]
        followers = self._followers(start, pinned)
        pinned = {*pinned, *followers}
        free = [path for path in free if path not in followers]
        self.base = start.updated(dict.fromkeys(free, reference) | followers)
        candidates = _candidates(reference, formats)
        self._stored = (
            {each: self._copies(self.base.set("*", each), free) for each in candidates}
            if free
            else {}
        )
        self._paid = set().union(*self._copies(self.base, pinned).values())
        self.groups = [self._group(layers, candidates) for layers in _tied(graph, free, fused)]
        places = {path: place for place, group in enumerate(self.groups) for path in group.layers}
        self.neighbours: Counter[tuple[int, int]] = Counter()
        self.pinned_neighbours: Counter[tuple[int, FloatFormat]] = Counter()
        self._edges = _edges(graph)
        for pair in self._edges:
            ends = sorted(places[path] for path in pair if path in places)
            if len(ends) == 2 and ends[0] != ends[1]:
                self.neighbours[ends[0], ends[1]] += 1
            elif len(ends) == 1:
                (other,) = (path for path in pair if path not in places)
                self.pinned_neighbours[ends[0], self.base[other].dtype] += 1

    def plan(self, picks: Picks) -> Plan:
        chosen = zip(self.groups, picks, strict=True)
        return self.base.updated(
            {
                path: self._operands.effective(path, g.options[pick].precision)
                for g, pick in chosen
                for path in g.layers
            }
        )

    def uniform(self, change: Precision) -> tuple[Plan, bool]:
        """Return the plan with one format throughout, and whether every layer may have it."""
        precision = changed(self._reference, change)
        paths = [path for group in self.groups for path in group.layers]
        plan = self.base.updated(
            {path: self._operands.effective(path, precision) for path in paths}
        )
        return plan, all(self._permits(path, precision) for path in paths)

    def wherever_it_fits(self, precision: Precision) -> Plan:
        groups = (g for g in self.groups if all(self._permits(p, precision) for p in g.layers))
        effective = self._operands.effective
        return self.base.updated({p: effective(p, precision) for g in groups for p in g.layers})

    def offered(self, name: str) -> list[str]:
        """Return the layers that may get a format, by its name among the sensitivities."""
        groups = (g for g in self.groups if any(name in option.names for option in g.options))
        return [path for group in groups for path in group.layers]

    def least_bytes_with(self, narrow: Precision) -> float:
        """Return the size with a format for the weights in float16 layers, where they may be."""
        plan, options = (
            self.base,
            (changed(Precision(FLOAT16), narrow), changed(self._reference, narrow)),
        )
        for group in self.groups:
            if found := [x for x in options if all(self._permits(p, x) for p in group.layers)]:
                plan = plan.updated(dict.fromkeys(group.layers, found[0]))
        is_used = any(plan[path].weights == narrow.weights for path in self._operands.weighted)
        return self.bytes(plan) if is_used else math.inf

    @property
    def loaded_bytes(self) -> int:
        return self.bytes(self._graph.plan)

    def bytes(self, plan: Plan) -> int:
        """Return the bytes of a plan's parameters."""
        return parameter_bytes(compile_formats(self._graph, plan))

    def conversions(self, plan: Plan) -> int:
        return sum(plan[writer].dtype is not plan[reader].dtype for writer, reader in self._edges)

    def rule_out(self, layers: Iterable[str], dtype: FloatFormat) -> bool:
        """Take a dtype from layers that broke a run in it. Return whether that is news."""
        before = self.fitting()
        if dtype is not self._reference.dtype:
            self._misfits_of(dtype).update(layers)
        return self.fitting() != before

    def fitting(self) -> list[bool]:
        """Return a flag for each option of each group, which is False once it is ruled out."""
        return [
            self._misfits_of(option.precision.dtype).isdisjoint(group.layers)
            for group in self.groups
            for option in group.options
        ]

    def errors(self, errors: Errors) -> list[list[float]]:
        """Return each option's squared error, taking the layers' errors to be independent."""
        return [
            [
                sum(errors[path, name] ** 2 for path in g.layers for name in o.names)
                for o in g.options
            ]
            for g in self.groups
        ]

    def _group(
        self, layers: tuple[str, ...], candidates: Mapping[Precision, tuple[str, ...]]
    ) -> Group:
        options: dict[tuple[Precision, ...], Option] = {}
        for precision, names in candidates.items():
            if precision == self._reference or all(self._permits(p, precision) for p in layers):
                copies = (
                    set().union(*(self._stored[precision][path] for path in layers)) - self._paid
                )
                size = sum(
                    storage.bytes(self._graph.weights[name].shape) for name, storage in copies
                )
                effect = tuple(self._operands.effective(path, precision) for path in layers)
                options.setdefault(effect, Option(precision, names, size))
        return Group(layers, tuple(options.values()))

    def _permits(self, path: str, precision: Precision) -> bool:
        fits = path not in self._misfits_of(precision.dtype)
        return fits and self._allowed(path, self._operands.effective(path, precision))

    def _misfits_of(self, dtype: FloatFormat) -> set[str]:
        if dtype not in self._misfits:
            found = (misfits(evaluator, dtype, self.headroom) for evaluator in self._evaluators)
            self._misfits[dtype] = set().union(*found)
        return self._misfits[dtype]

    def _followers(self, start: Plan, pinned: Collection[str]) -> dict[str, Precision]:
        """Return the layers that share a weight with a pinned one, and so take its precision."""
        followers: dict[str, Precision] = {}
        for layers in _tied(self._graph, list(self._graph.layers), self._fused):
            wanted = {start[path] for path in layers if path in pinned}
            free = [path for path in layers if path not in pinned]
            if len(wanted) == 1 and all(self._permits(path, *wanted) for path in free):
                followers |= {path: self._operands.effective(path, *wanted) for path in free}
        return followers

    def _copies(self, plan: Plan, layers: Collection[str]) -> dict[str, set[tuple[str, Storage]]]:
        graph, steps = self._graph, compile_formats(self._graph, plan).steps
        return {
            path: {
                (name, storage)
                for index in graph.layers[path]
                for slot, name in enumerate(graph.nodes[index].inputs)
                if name in graph.weights and (storage := steps[index].storage(slot))
            }
            for path in layers
        }


def _candidates(reference: Precision, formats: Formats) -> dict[Precision, tuple[str, ...]]:
    """Return the Precisions to choose among: each dtype alone, then with each narrow format."""
    whole = {reference: ()} | {
        p: (n,) for n, p in formats.items() if not keeps_dtype(p) and p != reference
    }
    candidates: dict[Precision, tuple[str, ...]] = dict(whole)
    for precision, names in whole.items():
        for name, change in formats.items():
            if keeps_dtype(change) and not narrow_fields(precision):
                candidates.setdefault(changed(precision, change), (*names, name))
    return candidates


def _tied(graph: Graph, free: list[str], fused: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    readers: dict[str, set[str | None]] = {}
    for index, node in enumerate(graph.nodes):
        weights = operands_of(graph).weights.get(index, {})
        for slot, name in enumerate(node.inputs):
            if (
                name in graph.weights
                and graph.weights[name].ndim > 1
                and node.operator.reads_values(slot)
            ):
                products = weights[slot].products if slot in weights else ()
                readers.setdefault(name, set()).update((node.layer, *products))
    from scipy.cluster.hierarchy import DisjointSet

    sets, groups = DisjointSet(free), dict[str, list[str]]()
    for layers in (*readers.values(), *fused):
        for pair in itertools.pairwise(path for path in layers if path in sets):
            sets.merge(*pair)
    for path in free:
        groups.setdefault(sets[path], []).append(path)
    return list(map(tuple, groups.values()))


def _edges(graph: Graph) -> list[tuple[str, str]]:
    """Return the pairs of layers of which one reads what the other computes."""
    sources: dict[str, frozenset[str]] = {}
    edges: set[tuple[str, str]] = set()
    for node in graph.nodes:
        arriving = frozenset().union(*(sources.get(name, ()) for name in node.value_inputs()))
        if node.layer is not None:
            edges.update((path, node.layer) for path in arriving - {node.layer})
            arriving = frozenset([node.layer])
        sources.update(dict.fromkeys(node.outputs, arriving))
    return sorted(edges)
