"""How formats and numbers look, everywhere in the widget."""

import math
import re
from collections import Counter
from typing import NamedTuple

from explorer.formats.floats import FloatFormat
from explorer.formats.presets import preset_of
from explorer.formats.quantized import QuantFormat
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision

Format = FloatFormat | QuantFormat
Outline = tuple[tuple[float, float], ...]

ALARM = "#e0452a"
GREY = "#888888"
UNMEASURED = "unmeasured"  # What a figure that is NaN reads as.


class Look(NamedTuple):
    colour: str
    marker: Outline  # So that no format is told by its colour alone.


def _star(corners: int, turn: float = 0, dent: float = 1) -> Outline:
    """Return a regular polygon, or with a ``dent`` below 1, a star of half as many points."""
    angles = (math.radians(turn) + 2 * math.pi * k / corners for k in range(corners + 1))
    return tuple(
        (round(math.sin(angle) * dent ** (k % 2), 2), round(math.cos(angle) * dent ** (k % 2), 2))
        for k, angle in enumerate(angles)
    )


# The commonest have Okabe and Ito's colours, which colour-blind readers can tell apart.
_LOOKS = {
    "float64": Look("#5b6fb5", _star(6)),
    "float32": Look("#3d9ad1", _star(4, 45)),
    "float16": Look("#e69f00", _star(16, 0)),
    "bfloat16": Look("#009e73", _star(8, 0, 0.45)),
    "tf32": Look("#86bfd6", _star(5, 180)),
    "float8_e4m3fn": Look("#b5651d", _star(3, 90)),
    "float8_e5m2": Look("#c9a27c", _star(3, 270)),
    "int8": Look("#cc79a7", _star(4)),
    "int7": Look("#d98f8f", _star(7)),
    "int6": Look("#c46ac4", _star(6, 30)),
    "int5": Look("#a666d1", _star(10, 180, 0.6)),
    "int4": Look("#8a5fdc", _star(3, 180)),
    "int3": Look("#6a6fe8", _star(3)),
    "int2": Look("#7d8ca3", _star(6, 180, 0.3)),
    "mxfp8": Look("#2ab7b0", _star(5)),
    "mxfp6": Look("#1b7f96", _star(6, 0, 0.4)),
    "mxfp4": Look("#b8306f", _star(10, 0, 0.5)),
    "nvfp4": Look("#8fb821", _star(12, 0, 0.55)),
}
CUSTOM = Look("#a09a55", _star(8, 45, 0.45))


def look_of(fmt: Format) -> Look:
    """Return a format's colour and marker. One element looks alike under any scales."""
    name = preset_of(fmt).name if isinstance(fmt, QuantFormat) else fmt.name
    name = fmt.element.name if isinstance(fmt, QuantFormat) and fmt.super_block else name
    look = _LOOKS.get(re.sub(r"^u|_(absmax|dynamic|ceil)$", "", name), CUSTOM)
    return _unsigned(look) if isinstance(fmt, QuantFormat) and fmt.has_zero_point else look


def _unsigned(look: Look) -> Look:
    """Return the look of a signed integer, darker and with a hole in its marker."""
    darker = bytes(round(0.8 * part) for part in bytes.fromhex(look.colour[1:]))
    hole = ((round(0.45 * x, 2), round(0.45 * y, 2)) for x, y in reversed(look.marker))
    return Look(f"#{darker.hex()}", (*look.marker, *hole))


def leading_format(precision: Precision) -> Format:
    """Return the format that stands for a layer in a plot."""
    return precision.weights or precision.inputs or precision.dtype


def look_of_plan(plan: Plan) -> Look:
    """Return the look of its commonest narrow format, or else of its commonest dtype."""
    counts = Counter(map(leading_format, plan.values()))
    ranked = sorted(counts, key=lambda fmt: (isinstance(fmt, FloatFormat), -counts[fmt]))
    return look_of(ranked[0]) if ranked else CUSTOM


def format_drift(drift: float) -> str:
    if math.isnan(drift):
        return UNMEASURED
    if 0.1 <= drift < 99.5:
        return f"{drift:#.2g}".rstrip(".")
    return _special(drift) or f"{drift:.1e}".replace("e-0", "e-").replace("e+0", "e+")


def format_cosine(cosine: float) -> str:
    if math.isnan(cosine):
        return UNMEASURED
    return "1" if cosine == 1 else f"{min(cosine, 0.999999):.6f}"


def format_size(value: float) -> str:
    return _special(value) or (f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}")


def _special(value: float) -> str:
    return "NaN" if math.isnan(value) else "∞" if math.isinf(value) else "" if value else "0"
