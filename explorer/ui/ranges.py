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
    normal: float  # Below it, values have fewer digits, or with a zero point may round to 0.
    largest: float


def window_of(powers: Collection[int]) -> tuple[int, int]:
    """Return the powers of two between which to draw: the values, and float16's upper end."""
    high = max(max(powers) + 4, min(max(powers) + 30, 19))
    return max(min(powers) - 4, high - _WIDEST), high


def spans_for(precision: Precision, field: str, largest: float) -> list[Span]:
    """Return the ranges of a layer's formats for ``field``, and those of the 16-bit floats."""
    formats = [getattr(precision, field), precision.dtype, FLOAT16, BFLOAT16]
    return [_span(fmt, field, largest) for fmt in dict.fromkeys(formats) if fmt]


def _span(fmt: Format, field: str, largest: float) -> Span:
    """Return a format's range. A scaled one has the scale that ``largest`` would give it."""
    if isinstance(fmt, FloatFormat) or not fmt.is_scaled:
        values = fmt if isinstance(fmt, FloatFormat) else TF32_VALUES
        return Span(fmt, values.smallest_subnormal, values.smallest_normal, values.max)
    element = fmt.element
    if not element.is_integer:
        scale = largest / element.max
        return Span(fmt, scale * element.smallest, scale * element.smallest_normal, largest)
    if fmt.has_zero_point:
        # Its steps are twice as long if the values reach as far below 0 as above.
        return Span(fmt, largest / element.max, 2 * largest / element.max, largest)
    # A searched scale can put the largest value on the lowest code, which has no positive twin.
    steps = -element.lowest if field == "weights" and fmt.scale.is_searched else element.max
    return Span(fmt, largest / steps, largest / steps, largest)
