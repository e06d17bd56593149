"""The values that a quantised format stores, before they are scaled."""

import functools
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from explorer.formats.floats import FloatFormat

TF32_VALUES = FloatFormat(exponent_bits=8, mantissa_bits=10)


@dataclass(frozen=True, kw_only=True)
class Element:
    """A set of values. Integers are modelled as subnormals, so one kernel rounds both kinds."""

    name: str
    bits: int  # As stored.
    mantissa_bits: int
    smallest_normal: float
    lowest: float
    max: float
    dtype: np.dtype[Any]  # Holds one value, in a whole byte at least.
    is_integer: bool = False
    has_nan: bool = False
    table: tuple[int, ...] = ()  # Its only values, rising, if they are not evenly spaced.

    @functools.cached_property
    def nearest_by_halves(self) -> np.ndarray:
        """The table's nearest value, for each step of a half from the lowest. Empty without one."""
        table = np.array(self.table, np.float32)
        halves = np.arange(self.lowest, self.max + 0.5, 0.5) if self.table else table
        return table[np.searchsorted((table[1:] + table[:-1]) / 2, halves, "right")]

    @property
    def is_unsigned(self) -> bool:
        return self.lowest == 0

    @property
    def smallest(self) -> float:
        """The smallest positive value."""
        return float(self.smallest_normal * 2.0**-self.mantissa_bits)


def integers(bits: int, *, signed: bool = True) -> Element:
    """Return integers of 2 to 8 bits."""
    digits, prefix = bits - signed, "" if signed else "u"
    return Element(
        name=f"{prefix}int{bits}",
        bits=bits,
        mantissa_bits=digits,
        smallest_normal=2.0**digits,
        lowest=-(2.0**digits) if signed else 0.0,
        max=2.0**digits - 1,
        dtype=np.dtype(getattr(ml_dtypes, f"{prefix}int4") if bits == 4 else f"{prefix}int8"),
        is_integer=True,
    )


def floats(name: str) -> Element:
    """Return the small float of ``ml_dtypes`` that has this name."""
    dtype = np.dtype(getattr(ml_dtypes, name))
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Element(
        name=name,
        bits=info.bits,
        mantissa_bits=info.nmant,
        smallest_normal=float(info.smallest_normal),
        lowest=-float(info.max),
        max=float(info.max),
        dtype=dtype,
        has_nan=info.bits == 8,
    )


E4M3 = floats("float8_e4m3fn")
TF32_ELEMENT = Element(
    name="tf32",
    bits=32,
    mantissa_bits=TF32_VALUES.mantissa_bits,
    smallest_normal=TF32_VALUES.smallest_normal,
    lowest=-TF32_VALUES.max,
    max=TF32_VALUES.max,
    dtype=np.dtype(np.float32),
    has_nan=True,
)
