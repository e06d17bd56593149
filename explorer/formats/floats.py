"""The float formats in which a layer can be held."""

import functools
import math
import numbers
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from explorer.errors import PlanError, did_you_mean

_NATIVE = {
    (11, 52): np.dtype(np.float64),
    (8, 23): np.dtype(np.float32),
    (5, 10): np.dtype(np.float16),
    (8, 7): np.dtype(ml_dtypes.bfloat16),
}
_INSTANCES: dict[tuple[int, int], "FloatFormat"] = {}


@dataclass(frozen=True, init=False, repr=False, eq=False)
class FloatFormat:
    """A signed binary format with subnormals, infinities and NaN, laid out as in IEEE 754.

    ``FloatFormat(exponent_bits=5, mantissa_bits=10)`` is float16. Any other, such as
    ``float_e5m6``, is emulated.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int  # Stored bits: the implicit leading one is not counted.
    dtype: np.dtype[Any]  # Of the arrays that hold it on a GPU: its own, if it is native.

    def __new__(cls, *, exponent_bits: int, mantissa_bits: int) -> "FloatFormat":
        key = (
            _bits("exponent_bits", exponent_bits, 2, 11),
            _bits("mantissa_bits", mantissa_bits, 1, 52),
        )
        native = _NATIVE.get(key)
        holder = np.dtype(np.float32 if key[0] <= 8 and key[1] <= 23 else np.float64)
        fmt = super().__new__(cls)
        vars(fmt).update(
            name="float_e{}m{}".format(*key) if native is None else native.name,
            exponent_bits=key[0],
            mantissa_bits=key[1],
            dtype=holder if native is None else native,
        )
        # Formats are compared by identity.
        return _INSTANCES.setdefault(key, fmt)

    @functools.cached_property
    def is_native(self) -> bool:
        """Whether NumPy and hardware have it."""
        return (self.exponent_bits, self.mantissa_bits) in _NATIVE

    @functools.cached_property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @functools.cached_property
    def smallest_normal(self) -> float:
        return float(2.0 ** (2 - 2 ** (self.exponent_bits - 1)))

    @functools.cached_property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * 2.0**-self.mantissa_bits

    @functools.cached_property
    def max(self) -> float:
        return float((2 - 2.0**-self.mantissa_bits) * 2.0 ** (2 ** (self.exponent_bits - 1) - 1))

    @functools.cached_property
    def arithmetic(self) -> np.dtype[Any]:
        """The dtype in which a layer of this format computes and accumulates."""
        return self.dtype if self.dtype.itemsize > 2 else np.dtype(np.float32)

    def bytes(self, shape: tuple[int, ...]) -> int:
        return -(-math.prod(shape) * self.bits // 8)

    def holds(self, other: "FloatFormat") -> bool:
        """Whether every value of ``other`` is a value of this format."""
        return (
            self.exponent_bits >= other.exponent_bits and self.mantissa_bits >= other.mantissa_bits
        )

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return find_format, (self.name,)


def _bits(field: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        raise PlanError(f"{field} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)


FLOAT64 = FloatFormat(exponent_bits=11, mantissa_bits=52)
FLOAT32 = FloatFormat(exponent_bits=8, mantissa_bits=23)
FLOAT16 = FloatFormat(exponent_bits=5, mantissa_bits=10)
BFLOAT16 = FloatFormat(exponent_bits=8, mantissa_bits=7)
FORMATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)

_BY_DTYPE = {fmt.dtype: fmt for fmt in FORMATS}
_SPELLINGS = {fmt.name: fmt for fmt in FORMATS} | {
    **dict.fromkeys(("fp64", "f64", "double"), FLOAT64),
    **dict.fromkeys(("fp32", "f32", "single"), FLOAT32),
    **dict.fromkeys(("fp16", "f16", "half"), FLOAT16),
    **dict.fromkeys(("bf16", "bfloat"), BFLOAT16),
}


def spelling_of(given: object) -> str:
    """Return a name, or that of a NumPy or PyTorch dtype, in the form in which it is looked up."""
    try:
        name = np.dtype(given).name if isinstance(given, type) else str(given)
    except TypeError:  # An abstract type, such as np.floating.
        name = str(given)
    return name.strip().lower().removeprefix("torch.")


def find_format(spelling: object) -> FloatFormat | None:
    """Return the float format, native or custom, that a spelling stands for, if there is one."""
    if isinstance(spelling, FloatFormat):
        return spelling
    key = spelling_of(spelling)
    if custom := re.fullmatch(r"float_e(\d{1,3})m(\d{1,3})", key):
        return FloatFormat(exponent_bits=int(custom[1]), mantissa_bits=int(custom[2]))
    return _SPELLINGS.get(key)


def parse_format(spelling: object) -> FloatFormat:
    """Return the native format that a spelling stands for."""
    fmt = find_format(spelling)
    if fmt is None or not fmt.is_native:
        problem = (
            f"{fmt} is only emulated, in a plan"
            if fmt
            else f"Unknown dtype {spelling_of(spelling)!r}"
        )
        raise PlanError(
            f"{problem}. Use float64, float32, float16 or bfloat16.{nearest_spelling(spelling, ())}"
        )
    return fmt


def nearest_spelling(spelling: object, others: Iterable[str], *, dtypes: bool = True) -> str:
    return did_you_mean(spelling_of(spelling), [*(_SPELLINGS if dtypes else ()), *others], 0.75)


def format_of(dtype: np.dtype[Any]) -> FloatFormat | None:
    """Return the format of a float dtype, and None for any other dtype."""
    return _BY_DTYPE.get(dtype)


def widest(formats: Iterable[FloatFormat]) -> FloatFormat:
    """Return the narrowest format that holds them all: float16 with bfloat16 gives float32."""
    return functools.reduce(_wider, formats)


def _wider(a: FloatFormat, b: FloatFormat) -> FloatFormat:
    return next(fmt for fmt in (a, b, FLOAT32, FLOAT64) if fmt.holds(a) and fmt.holds(b))
