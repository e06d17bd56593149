"""The magnitudes that each format can hold, to lay beneath a histogram."""

from collections.abc import Collection
from typing import NamedTuple

from explorer.formats.elements import TF32_VALUES
from explorer.formats.floats import BFLOAT16, FLOAT16, FloatFormat
from explorer.plan.precision import Precision
from explorer.ui.appearance import Format

_WIDEST = 70  # Powers of two. Smaller values are drawn at the left edge.


class Span(NamedTuple):
    format: Format
    smallest: float  # Half of this rounds to 0.
    normal: float  # Below it, values have fewer digits.
    largest: float


def window_of(powers: Collection[int]) -> tuple[int, int]:
    """Return the powers of two between which to draw: the values, and float16's upper end."""
    high = max(max(powers) + 4, min(max(powers) + 30, 19))
    return max(min(powers) - 4, high - _WIDEST), high


def spans_for(precision: Precision, field: str, largest: float) -> list[Span]:
    """Return the ranges of a layer's formats for ``field``, and those of the 16-bit floats."""
    formats = [getattr(precision, field), precision.dtype, FLOAT16, BFLOAT16]
    return [_span(fmt, largest) for fmt in dict.fromkeys(formats) if fmt]


def _span(fmt: Format, largest: float) -> Span:
    """Return a format's range. A scaled one has the scale that ``largest`` would give it."""
    if isinstance(fmt, FloatFormat) or not fmt.is_scaled:
        values = fmt if isinstance(fmt, FloatFormat) else TF32_VALUES
        return Span(fmt, values.smallest_subnormal, values.smallest_normal, values.max)
    element, scale = fmt.element, largest / fmt.element.max
    step = scale * element.smallest
    return Span(fmt, step, step if element.is_integer else scale * element.smallest_normal, largest)
