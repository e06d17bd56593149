"""The quantised formats that have a name. A new one is one more entry in ``PRESETS``."""

import numbers
import re
from dataclasses import replace

from explorer.errors import PlanError
from explorer.formats.elements import E4M3, TF32_ELEMENT, floats, integers
from explorer.formats.floats import nearest_spelling, spelling_of
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.quantized import (
    BEST_FLOAT_SCALE,
    BEST_HALF_SCALE,
    FLOAT_SCALE,
    POWER_SCALE,
    POWER_UP_SCALE,
    RANGE_SCALE,
    TWO_LEVEL_SCALE,
    QuantFormat,
)

_BY_CHANNEL = "channel"


def _integer_format(bits: int, signed: bool) -> QuantFormat:
    element = integers(bits, signed=signed)
    if bits < 8:
        return QuantFormat(element.name, element, "block", 32, BEST_HALF_SCALE, resizable=True)
    scale = FLOAT_SCALE if signed else RANGE_SCALE
    return QuantFormat(element.name, element, "channel", scale=scale, resizable=True)


TF32 = QuantFormat("tf32", TF32_ELEMENT, None)
_MX = {"mxfp8": E4M3, "mxfp6": floats("float6_e2m3fn"), "mxfp4": floats("float4_e2m1fn")}
PRESETS = {
    fmt.name: fmt
    for fmt in (
        TF32,
        QuantFormat("float8_e4m3fn", E4M3, "tensor"),
        QuantFormat("float8_e5m2", floats("float8_e5m2"), "tensor"),
        *(_integer_format(bits, signed) for signed in (True, False) for bits in range(8, 1, -1)),
        QuantFormat("int4_absmax", integers(4), "block", 32, resizable=True),
        QuantFormat("int8_dynamic", integers(8), "channel", per_token=True),
        QuantFormat("float8_e4m3fn_dynamic", E4M3, "channel", per_token=True),
        *(QuantFormat(name, each, "block", 32, POWER_SCALE) for name, each in _MX.items()),
        *(QuantFormat(f"{n}_ceil", each, "block", 32, POWER_UP_SCALE) for n, each in _MX.items()),
        QuantFormat("nvfp4", floats("float4_e2m1fn"), "block", 16, TWO_LEVEL_SCALE),
    )
}
_LISTED = (
    "int2 to int8, uint2 to uint8, "
    + ", ".join(name for name in PRESETS if not re.fullmatch(r"u?int\d", name))
    + ", and GGUF's types such as q4_k"
)
_ALIASES = {
    alias: name
    for name, aliases in {
        "tf32": ("tensorfloat32", "tfloat32"),
        "float8_e4m3fn": ("fp8", "float8", "e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "f8_e4m3"),
        "float8_e5m2": ("e5m2", "fp8_e5m2", "f8_e5m2"),
        "int8": ("i8", "qint8"),
        "int4": ("i4",),
        "uint8": ("u8", "quint8"),
        "uint4": ("u4",),
        "float8_e4m3fn_dynamic": ("fp8_dynamic", "float8_dynamic"),
        "mxfp8": ("mxfp8_e4m3",),
        "mxfp6": ("mxfp6_e2m3",),
        "mxfp4": ("mxfp4_e2m1",),
        **{f"{name}_ceil": (f"{name}_rceil", f"{name}_up") for name in _MX},
    }.items()
    for alias in aliases
}


def find_quant_format(spelling: object) -> QuantFormat | None:
    """Return the quantised format that a name or a dtype stands for, if it stands for one."""
    if isinstance(spelling, QuantFormat):
        return spelling
    key = spelling_of(spelling)
    if (grouped := re.fullmatch(r"(\w+)_g(\d{1,99})", key)) and (fmt := _preset(grouped[1])):
        return in_groups_of(fmt, int(grouped[2]))
    if key.endswith(suffix := f"_{_BY_CHANNEL}") and (fmt := _preset(key.removesuffix(suffix))):
        return in_groups_of(fmt, _BY_CHANNEL)
    return _preset(key)


def preset_of(fmt: QuantFormat) -> QuantFormat:
    """Return the format without the size of group that was chosen for it."""
    return PRESETS[re.sub(rf"_(g\d+|{_BY_CHANNEL})$", "", fmt.name)] if fmt.resizable else fmt


def in_groups_of(fmt: QuantFormat, size: object) -> QuantFormat:
    """Return an integer format in groups of a size, or with "channel" or -1 by channel."""
    if not fmt.resizable:
        raise PlanError(f"group_size is for integer formats. That of {fmt} cannot be set.")
    usual = preset_of(fmt)
    is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    if (is_whole or isinstance(size, str)) and size in (_BY_CHANNEL, -1):
        if not usual.has_blocks:
            return usual
        scale = BEST_FLOAT_SCALE if usual.scale.is_searched else usual.scale
        name = f"{usual}_{_BY_CHANNEL}"
        return replace(usual, name=name, granularity="channel", block=0, scale=scale)
    if not is_whole or (block := int(str(size))) < 1:
        raise PlanError(
            f"group_size must be a positive whole number or {_BY_CHANNEL!r}, not {size!r}."
        )
    if block == usual.block:
        return usual
    scale = usual.scale if usual.has_blocks else BEST_HALF_SCALE
    return replace(usual, name=f"{usual}_g{block}", granularity="block", block=block, scale=scale)


def unknown_format(spelling: object, *, dtypes: bool) -> PlanError:
    hint = nearest_spelling(spelling, [*PRESETS, *GGUF_TYPES, *_ALIASES], dtypes=dtypes)
    if dtypes:
        return PlanError(
            f"Unknown dtype {spelling_of(spelling)!r}. Use float64, float32, float16 or "
            f"bfloat16, or for the weights alone one of {_LISTED}.{hint}"
        )
    return PlanError(f"{spelling_of(spelling)!r} is no narrow format. Use one of {_LISTED}.{hint}")


def _preset(name: str) -> QuantFormat | None:
    return PRESETS.get(_ALIASES.get(name, name)) or GGUF_TYPES.get(name)
