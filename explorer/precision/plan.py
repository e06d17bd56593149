"""The precision of a whole model."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from explorer.errors import PlanError, UnknownLayerError
from explorer.files import PathLike, read_bytes, write_atomically
from explorer.precision import plan_json
from explorer.precision.calibration import Calibration
from explorer.precision.layer import Precision as Precision
from explorer.precision.layer import as_precision, changed, keeps_dtype
from explorer.precision.patterns import check_named, select_each, unknown_layer

_UNCALIBRATED = Calibration()


class Plan(Mapping[str, Precision]):
    """An immutable map from layer path to Precision.

    A plan written by hand may use containers and globs, of which later ones win:
    ``Plan({"*": "float16", "head": "float32"})``. Plans that differ only in their measured
    ranges are equal.
    """

    def __init__(
        self,
        layers: Mapping[str, object],
        *,
        upcasts: Iterable[str] = (),
        calibration: Calibration = _UNCALIBRATED,
    ) -> None:
        if not isinstance(layers, Mapping):
            raise PlanError(f"A plan maps layer paths to dtypes, but got {type(layers).__name__}.")
        self._layers = {path: _precision(path, value) for path, value in layers.items()}
        self._upcasts = frozenset(upcasts)
        self._calibration = calibration

    @property
    def upcasts(self) -> frozenset[str]:
        """The layers that keep the wider operators of their file, until they are set."""
        return self._upcasts

    @property
    def calibration(self) -> Calibration:
        """The percentile and the measured ranges that give int8 and float8 inputs their scales."""
        return self._calibration

    def set(
        self,
        pattern: str,
        dtype: object = None,
        *,
        weights: object = None,
        inputs: object = None,
        group_size: int | None = None,
    ) -> "Plan":
        """Return a plan in which a layer, a container or a glob's matches have these formats."""
        check_named(pattern)
        given = {"dtype": dtype, "weights": weights, "inputs": inputs, "group_size": group_size}
        alone = (weights, inputs, group_size) == (None, None, None)
        return self.updated({pattern: dtype if alone else given})

    def updated(self, changes: Mapping[str, object]) -> "Plan":
        """Return this plan with each entry of ``changes`` set in turn."""
        wanted = changes if isinstance(changes, Plan) else Plan(changes)
        layers, upcasts = dict(self._layers), set(self._upcasts)
        selections = select_each(self._layers, wanted)
        for (pattern, precision), paths in zip(wanted.items(), selections, strict=True):
            for path in paths:
                layers[path] = changed(layers[path], precision)
                as_loaded = pattern in wanted.upcasts and precision.dtype is self[path].dtype
                if not as_loaded and not keeps_dtype(precision):
                    upcasts.discard(path)
        for field, named in (("upcasts", wanted.upcasts), ("ranges", wanted.calibration.ranges)):
            if strays := sorted(named - layers.keys()):
                raise UnknownLayerError(f'In "{field}": {unknown_layer(layers, strays[0])}')
        source = self if wanted.calibration == _UNCALIBRATED else wanted
        return Plan(layers, upcasts=upcasts, calibration=source.calibration)

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON."""
        write_atomically(path, plan_json.to_text(plan_to_json(self)).encode())

    @staticmethod
    def load(path: PathLike) -> "Plan":
        """Read a plan that ``save`` wrote, or a person edited."""
        return plan_from_json(plan_json.from_text(read_bytes(path), str(path)), source=str(path))

    def __getitem__(self, path: str) -> Precision:
        if path not in self:
            check_named(path)
            if any(p.startswith(path + ".") for p in self._layers):
                raise UnknownLayerError(f"{path!r} is a container. Name one of its layers.")
            raise unknown_layer(self._layers, path)
        return self._layers[path]

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and path in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        return (self._layers, self._upcasts, self._calibration.percentile) == (
            other._layers,
            other._upcasts,
            other._calibration.percentile,
        )

    def __hash__(self) -> int:
        return hash((frozenset(self._layers.items()), self._upcasts))

    def __repr__(self) -> str:
        return f"<Plan: {describe(self)}>"


def describe(plan: Plan) -> str:
    """Count the layers of each precision: ``3 float32, 9 float16 + int8 weights``."""
    counts = Counter(plan.values())
    return ", ".join(f"{count} {each}" for each, count in counts.most_common()) or "no layers"


def with_calibration(plan: Plan, calibration: Calibration) -> Plan:
    same = plan.calibration == calibration
    return plan if same else Plan(plan, upcasts=plan.upcasts, calibration=calibration)


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return plan_json.to_document(plan_json.Content(plan, plan.upcasts, plan.calibration))


def plan_from_json(document: Any, *, source: str) -> Plan:
    layers, upcasts, calibration = plan_json.from_document(document, source)
    return Plan(layers, upcasts=upcasts, calibration=calibration)


def _precision(path: str, value: object) -> Precision:
    check_named(path)
    try:
        return as_precision(value)
    except PlanError as error:
        raise PlanError(f"Cannot set {path!r}: {error}") from None
