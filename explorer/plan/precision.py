"""The precision of one layer."""

from dataclasses import dataclass

from explorer.errors import PlanError, did_you_mean
from explorer.formats.floats import FLOAT32, FloatFormat, find_format
from explorer.formats.presets import PRESETS, TF32, find_quant_format, in_groups_of, unknown_format
from explorer.formats.quantized import QuantFormat


@dataclass(frozen=True, init=False, repr=False)
class Precision:
    """The number formats of one layer.

    ``dtype`` holds the layer's tensors and parameters. ``weights`` and ``inputs`` are narrower
    formats for the operands of its products, and ``group_size`` is for integers: those
    that have groups anyway, or else the weights.

    With a narrow format in the dtype's place, or no dtype, it changes only what it names when
    it is set on a layer.
    """

    dtype: FloatFormat
    weights: QuantFormat | None
    inputs: QuantFormat | None
    _is_partial: bool

    def __init__(
        self,
        dtype: object = None,
        weights: object = None,
        inputs: object = None,
        *,
        group_size: int | str | None = None,
    ) -> None:
        fmt = None if dtype is None else find_format(dtype)
        narrow = [_narrow("weights", weights), _narrow("inputs", inputs)]
        if fmt is None and dtype is not None:
            alone = find_quant_format(dtype)
            if alone is None:
                raise unknown_format(dtype, dtypes=True)
            if alone.per_token:
                narrow = [narrow[0] or PRESETS[alone.element.name], narrow[1] or alone]
            elif narrow[0] not in (None, alone):
                raise PlanError(f"Both {alone} and {narrow[0]} were given for the weights.")
            else:
                narrow = [alone, narrow[1] or (TF32 if alone == TF32 else None)]
        if narrow[0] and narrow[0].per_token:
            raise PlanError(
                f"{narrow[0]} is for inputs. For weights, use {narrow[0].element.name}."
            )
        if narrow[1] and narrow[1].super_block:
            raise PlanError(f"{narrow[1]} is for weights. For inputs, use a format such as int8.")
        if fmt is None and not any(narrow):
            raise PlanError(
                "No format was given. Name float64, float32, float16 or bfloat16, or a narrow "
                "format such as int8."
            )
        if group_size is not None:
            narrow = _in_groups(narrow, group_size)
        vars(self).update(
            dtype=fmt or FLOAT32, weights=narrow[0], inputs=narrow[1], _is_partial=fmt is None
        )

    def __str__(self) -> str:
        parts = [] if self._is_partial else [self.dtype.name]
        parts += [f"{fmt} {field}" for field, fmt in narrow_fields(self).items()]
        return " + ".join(parts)

    def __repr__(self) -> str:
        parts = [] if self._is_partial else [repr(self.dtype.name)]
        parts += [f"{field}={fmt.name!r}" for field, fmt in narrow_fields(self).items()]
        return f"Precision({', '.join(parts)})"


def narrow_fields(precision: Precision) -> dict[str, QuantFormat]:
    fields = {"weights": precision.weights, "inputs": precision.inputs}
    return {field: fmt for field, fmt in fields.items() if fmt}


def is_plain(precision: Precision) -> bool:
    """Whether it is just a dtype that NumPy has."""
    return precision.dtype.is_native and not narrow_fields(precision)


def keeps_dtype(change: Precision) -> bool:
    """Whether it names no dtype, so that a layer on which it is set keeps its own."""
    return change._is_partial


def changed(current: Precision, change: Precision) -> Precision:
    """Return what a layer has after ``change`` is set on it."""
    if not keeps_dtype(change):
        return change
    dtype = None if keeps_dtype(current) else current.dtype
    return Precision(dtype, change.weights or current.weights, change.inputs or current.inputs)


def as_precision(value: object) -> Precision:
    """Take a Precision, a format, or a dict of a Precision's arguments."""
    if isinstance(value, dict):
        fields = ("dtype", "weights", "inputs", "group_size")
        for key in value.keys() - set(fields):
            raise PlanError(f"Unknown key {key!r}.{did_you_mean(str(key), fields)}")
        return Precision(**value)
    return value if isinstance(value, Precision) else Precision(value)


def _in_groups(narrow: list[QuantFormat | None], size: object) -> list[QuantFormat | None]:
    sized = {place: fmt for place, fmt in enumerate(narrow) if fmt and fmt.resizable}
    if not sized:
        raise PlanError("group_size is for integer weights or inputs, and there are none.")
    places = [place for place, fmt in sized.items() if fmt.has_blocks] or [min(sized)]
    return [in_groups_of(sized[p], size) if p in places else fmt for p, fmt in enumerate(narrow)]


def _narrow(field: str, spelling: object) -> QuantFormat | None:
    fmt = None if spelling is None else find_quant_format(spelling)
    if fmt is None and spelling is not None:
        remedy = " A float format is the layer's dtype." if find_format(spelling) else ""
        raise PlanError(f"{field}: {unknown_format(spelling, dtypes=False)}{remedy}")
    return fmt
