"""The precision of a whole model."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from explorer.errors import PlanError, UnknownLayerError
from explorer.formats.kv_cache import cache_format_named
from explorer.plan import serialization
from explorer.plan.calibration import Calibration, Refinement
from explorer.plan.patterns import LayerIndex, check_named, unknown_layer
from explorer.plan.precision import Precision as Precision
from explorer.plan.precision import as_precision, changed, keeps_dtype
from explorer.plan.shared_list import SharedList
from explorer.storage.destinations import Destination, Kind
from explorer.storage.files import PathLike

PLAN_FILE = Kind("a saved plan", serialization.is_plan)
_UNCALIBRATED = Calibration()


class _Entry(NamedTuple):
    precision: Precision
    is_upcast: bool


class Plan(Mapping[str, Precision]):
    """An immutable map from layer path to Precision.

    A plan written by hand may use containers and globs, of which later ones win:
    ``Plan({"*": "float16", "head": "float32"})``. Equal plans have the same calibration
    and target too, and so give equal results.
    """

    def __init__(
        self,
        layers: Mapping[str, object],
        *,
        upcasts: Iterable[str] = (),
        calibration: Calibration = _UNCALIBRATED,
        target: str | None = None,
        kv_cache: object = None,
    ) -> None:
        if not isinstance(layers, Mapping):
            raise PlanError(f"A plan maps layer paths to dtypes, but got {type(layers).__name__}.")
        precisions = {path: _precision(path, value) for path, value in layers.items()}
        named = frozenset(upcasts)
        # A plan that is made from this one shares the index, and the entries that it leaves alone.
        self._index = LayerIndex(precisions)
        self._entries = SharedList(_Entry(each, path in named) for path, each in precisions.items())
        self._upcasts: frozenset[str] | None = named  # None until it is next asked for.
        self._other_upcasts = named.difference(precisions)  # Beneath a container or a glob.
        self._calibration: Calibration | Callable[[], Calibration] = calibration
        self._target, self._kv_cache = target, cache_format_named(kv_cache)

    @property
    def kv_cache(self) -> str | None:
        """The format of a language model's cached keys and values. None for their layers' own."""
        return self._kv_cache

    @property
    def target(self) -> str | None:
        """The runtime or file format that it is for, whose arithmetic a run follows."""
        return self._target

    @property
    def upcasts(self) -> frozenset[str]:
        """The layers that keep the wider operators of their file, until they are set."""
        if self._upcasts is None:
            own = (path for path, entry in zip(self, self._entries, strict=True) if entry.is_upcast)
            self._upcasts = self._other_upcasts.union(own)
        return self._upcasts

    @property
    def calibration(self) -> Calibration:
        """The ranges that give inputs their fixed scales, and how the plan is refined."""
        if callable(calibration := self._calibration):
            self._calibration = calibration = calibration()
        return calibration

    def set(
        self,
        pattern: str,
        dtype: object = None,
        *,
        weights: object = None,
        inputs: object = None,
        group_size: int | str | None = None,
    ) -> "Plan":
        """Return a plan in which a layer, a container or a glob's matches have these formats."""
        check_named(pattern)
        given = {"dtype": dtype, "weights": weights, "inputs": inputs, "group_size": group_size}
        alone = (weights, inputs, group_size) == (None, None, None)
        return self.updated({pattern: dtype if alone else given})

    def updated(self, changes: Mapping[str, object]) -> "Plan":
        """Return this plan with each entry of ``changes`` set in turn."""
        wanted = changes if isinstance(changes, Plan) else Plan(changes)
        positions, entries = self._index.positions, dict[int, _Entry]()
        for pattern, (precision, keeps_upcast) in zip(wanted, wanted._entries, strict=True):
            for position in map(positions.__getitem__, self._index.select(pattern)):
                before = self._entries[position]
                current = entries.get(position, before)
                as_loaded = keeps_upcast and precision.dtype is before.precision.dtype
                entries[position] = _Entry(
                    changed(current.precision, precision),
                    current.is_upcast and (as_loaded or keeps_dtype(precision)),
                )
        for field, named in (("upcasts", wanted.upcasts), ("ranges", wanted.calibration.ranges)):
            if stray := sorted(path for path in named if path not in positions):
                raise UnknownLayerError(f'In "{field}": {unknown_layer(self, stray[0])}')
        plan = copy.copy(self)
        entries = {place: new for place, new in entries.items() if new != self._entries[place]}
        plan._entries = self._entries.replaced(entries)
        if any(new.is_upcast != self._entries[place].is_upcast for place, new in entries.items()):
            plan._upcasts = None
        if wanted.calibration != _UNCALIBRATED:
            plan._calibration = wanted.calibration
        plan._target = wanted.target or self.target
        plan._kv_cache = wanted.kv_cache or self.kv_cache
        return plan

    def select(self, pattern: str) -> list[str]:
        """Return the layers that a path, a container or a glob names."""
        return self._index.select(pattern)

    def differences(self, other: "Plan") -> list[str]:
        """Return the layers whose Precision or upcast is not as in ``other``."""
        if self._index is other._index:
            return [self._index.paths[place] for place in self._entries.differences(other._entries)]
        theirs = dict(zip(other, other._entries, strict=True))
        ours = zip(self, self._entries, strict=True)
        return [path for path, entry in ours if entry != theirs.get(path)]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the plan as JSON. Replacing a file that is not a plan needs ``overwrite``."""
        Destination(path, PLAN_FILE, overwrite).write(serialization.to_file(plan_to_json(self)))

    @staticmethod
    def load(path: PathLike) -> "Plan":
        """Read a plan that ``save`` wrote, or a person edited."""
        return plan_from_json(serialization.from_file(path), source=str(path))

    def __getitem__(self, path: str) -> Precision:
        if path not in self:
            check_named(path)
            if any(each.startswith(path + ".") for each in self):
                raise UnknownLayerError(f"{path!r} is a container. Name one of its layers.")
            raise unknown_layer(self, path)
        return self._entries[self._index.positions[path]].precision

    def get(self, path: str, default: Any = None) -> Any:
        # Mapping's own would look for a near name, only to discard the error.
        return self[path] if path in self else default  # noqa: SIM401

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and path in self._index.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.paths)

    def __len__(self) -> int:
        return len(self._index.paths)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        return (
            self.target == other.target
            and same_formats(self, other)
            and (self._calibration is other._calibration or self.calibration == other.calibration)
        )

    def __copy__(self) -> "Plan":
        plan = Plan.__new__(Plan)
        vars(plan).update(vars(self))
        return plan

    def __getstate__(self) -> dict[str, Any]:
        return {"_calibration": self.calibration} | vars(self)

    def __hash__(self) -> int:
        return hash(frozenset(zip(self, self._entries, strict=True)))

    def __repr__(self) -> str:
        return f"<Plan{f' for {self.target}' * bool(self.target)}: {describe(self)}>"


def describe(plan: Plan) -> str:
    """Count the layers of each precision: ``3 float32, 9 float16 + int8 weights``."""
    counts = Counter(plan.values())
    layers = ", ".join(f"{count} {each}" for each, count in counts.most_common()) or "no layers"
    return layers + f"; {plan.kv_cache} KV cache" * bool(plan.kv_cache)


def same_formats(a: Plan, b: Plan) -> bool:
    """Whether two plans are equal, their calibration and target aside."""
    ours, theirs = ((len(each), each._other_upcasts, each.kv_cache) for each in (a, b))
    return ours == theirs and not a.differences(b)


def with_calibration(plan: Plan, calibration: Calibration | Callable[[], Calibration]) -> Plan:
    """Return the plan with another calibration, or with a function that gives it on first use."""
    own = plan._calibration
    if own != calibration or (
        isinstance(own, Calibration)
        and isinstance(calibration, Calibration)
        and own.refinement.fits != calibration.refinement.fits
    ):
        plan = copy.copy(plan)
        plan._calibration = calibration
    return plan


def with_target(plan: Plan, target: str | None) -> Plan:
    if plan.target != target:
        plan = copy.copy(plan)
        plan._target = target
    return plan


def with_kv_cache(plan: Plan, fmt: object) -> Plan:
    if plan.kv_cache != (name := cache_format_named(fmt)):
        plan = copy.copy(plan)
        plan._kv_cache = name
    return plan


def with_refinement(plan: Plan, refinement: Refinement) -> Plan:
    return with_calibration(plan, dataclasses.replace(plan.calibration, refinement=refinement))


def without_ranges(plan: Plan, percentile: float | None = None) -> Plan:
    """Return the plan with its ranges to be measured anew, at its own percentile or another."""
    own = plan.calibration
    wanted = own.percentile if percentile is None else percentile
    return with_calibration(plan, Calibration(wanted, refinement=own.refinement))


def plan_to_json(plan: Plan) -> dict[str, Any]:
    settings = {key: getattr(plan, key) for key in serialization.SETTINGS}
    return serialization.to_document(plan, plan.upcasts, plan.calibration, settings)


def plan_from_json(document: Any, *, source: str) -> Plan:
    layers, upcasts, calibration = serialization.from_document(document, source)
    settings = {key: document.get(key) for key in serialization.SETTINGS}
    return Plan(layers, upcasts=upcasts, calibration=calibration, **settings)


def _precision(path: str, value: object) -> Precision:
    check_named(path)
    try:
        return as_precision(value)
    except PlanError as error:
        raise PlanError(f"Cannot set {path!r}: {error}") from None
