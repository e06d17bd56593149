"""The formats that are narrower than a layer's dtype, for the operands of its products."""

import numbers
import re
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from explorer.errors import PlanError
from explorer.formats.floats import FloatFormat, nearest_spelling, spelling_of


@dataclass(frozen=True, kw_only=True)
class Element:
    """The values that remain after scaling. Integers are a float format's subnormals."""

    name: str
    bits: int  # As stored.
    mantissa_bits: int
    smallest_normal: float
    lowest: float
    max: float
    dtype: np.dtype[Any]  # Holds one value, in a whole byte at least.
    is_integer: bool = False
    has_nan: bool = False


def _integers(bits: int, dtype: Any) -> Element:
    half = 2.0 ** (bits - 1)
    return Element(
        name=f"int{bits}",
        bits=bits,
        mantissa_bits=bits - 1,
        smallest_normal=half,
        lowest=-half,
        max=half - 1,
        dtype=np.dtype(dtype),
        is_integer=True,
    )


def _floats(dtype: Any, *, has_nan: bool) -> Element:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Element(
        name=np.dtype(dtype).name,
        bits=info.bits,
        mantissa_bits=info.nmant,
        smallest_normal=float(info.smallest_normal),
        lowest=-float(info.max),
        max=float(info.max),
        dtype=np.dtype(dtype),
        has_nan=has_nan,
    )


E4M3 = _floats(ml_dtypes.float8_e4m3fn, has_nan=True)
E5M2 = _floats(ml_dtypes.float8_e5m2, has_nan=True)
E2M1 = _floats(ml_dtypes.float4_e2m1fn, has_nan=False)
TF32_VALUES = FloatFormat(exponent_bits=8, mantissa_bits=10)
_TF32 = Element(
    name="tf32",
    bits=32,
    mantissa_bits=TF32_VALUES.mantissa_bits,
    smallest_normal=TF32_VALUES.smallest_normal,
    lowest=-TF32_VALUES.max,
    max=TF32_VALUES.max,
    dtype=np.dtype(np.float32),
    has_nan=True,
)


@dataclass(frozen=True, kw_only=True, repr=False)
class QuantFormat:
    """A value is an element times the scale that it shares with its tensor, channel or block."""

    name: str
    element: Element
    granularity: Literal["tensor", "channel", "block"] | None  # None for no scale at all.
    block: int = 0  # How many values share a scale, along the axes that the product sums over.
    # "float32": the largest magnitude becomes the largest element.
    # "e8m0": OCP's power of two, 2^(floor(log2 absmax) - floor(log2 max)).
    # "e4m3": as float32, held in E4M3 under a second scale for the whole tensor.
    scale: Literal["float32", "e8m0", "e4m3"] = "float32"
    resizable: bool = False  # Whether the user may choose `block`.

    @property
    def is_calibrated(self) -> bool:
        """Whether, for `inputs`, it has one scale a tensor that is fixed beforehand."""
        return self.granularity in ("tensor", "channel")

    @property
    def rules(self) -> dict[str, Any]:
        """What a plan stores of the format. These words are part of the file format."""
        scale = {"scale_per": self.block or self.granularity, "scale": _SCALE_RULES[self.scale]}
        return {
            "element": self.element.name,
            **(scale if self.granularity else {}),
            "rounding": "nearest even",
            "overflow": "saturate",
        }

    def in_groups_of(self, size: object) -> "QuantFormat":
        if not self.resizable:
            raise PlanError(f"group_size is for int4. That of {self} cannot be set.")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
            raise PlanError(f"group_size must be a positive whole number, not {size!r}.")
        usual = _SPELLINGS[self.element.name]
        return (
            usual
            if size == usual.block
            else replace(usual, name=f"{usual}_g{size}", block=int(size))
        )

    def __hash__(self) -> int:
        return hash(self.name)  # Every run looks up many, and the name implies the rest.

    def __repr__(self) -> str:
        return self.name


_SCALE_RULES = {
    "float32": "float32(absmax / max)",
    "e8m0": "2^(floor(log2 absmax) - floor(log2 max))",
    "e4m3": "e4m3(absmax / max / t) * t, t = float32(tensor absmax / (448 max))",
}

TF32 = QuantFormat(name="tf32", element=_TF32, granularity=None)
PRESETS = (
    TF32,
    QuantFormat(name="float8_e4m3fn", element=E4M3, granularity="tensor"),
    QuantFormat(name="float8_e5m2", element=E5M2, granularity="tensor"),
    QuantFormat(name="int8", element=_integers(8, np.int8), granularity="channel"),
    QuantFormat(
        name="int4",
        element=_integers(4, ml_dtypes.int4),
        granularity="block",
        block=32,
        resizable=True,
    ),
    QuantFormat(name="mxfp8", element=E4M3, granularity="block", block=32, scale="e8m0"),
    QuantFormat(name="mxfp4", element=E2M1, granularity="block", block=32, scale="e8m0"),
    QuantFormat(name="nvfp4", element=E2M1, granularity="block", block=16, scale="e4m3"),
)

_SPELLINGS = {fmt.name: fmt for fmt in PRESETS}
_SPELLINGS |= {
    alias: _SPELLINGS[name]
    for name, aliases in {
        "tf32": ("tensorfloat32", "tfloat32"),
        "float8_e4m3fn": ("fp8", "float8", "e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "f8_e4m3"),
        "float8_e5m2": ("e5m2", "fp8_e5m2", "f8_e5m2"),
        "int8": ("i8", "qint8"),
        "int4": ("i4",),
        "mxfp8": ("mxfp8_e4m3",),
        "mxfp4": ("mxfp4_e2m1",),
    }.items()
    for alias in aliases
}


def find_quant_format(spelling: object) -> QuantFormat | None:
    """Return the narrow format that a name or a dtype stands for, if it stands for one."""
    if isinstance(spelling, QuantFormat):
        return spelling
    key = spelling_of(spelling)
    if (grouped := re.fullmatch(r"(\w+)_g(\d{1,99})", key)) and grouped[1] in _SPELLINGS:
        return _SPELLINGS[grouped[1]].in_groups_of(int(grouped[2]))
    return _SPELLINGS.get(key)


def unknown_format(spelling: object, *, dtypes: bool) -> PlanError:
    names = ", ".join(fmt.name for fmt in PRESETS)
    hint = nearest_spelling(spelling, _SPELLINGS, dtypes=dtypes)
    if dtypes:
        return PlanError(
            f"Unknown dtype {spelling_of(spelling)!r}. Use float64, float32, float16 or "
            f"bfloat16, or for the weights alone one of {names}.{hint}"
        )
    return PlanError(f"{spelling_of(spelling)!r} is no narrow format. Use one of {names}.{hint}")
