"""The quantised formats that have a name. A new one is one more entry in ``PRESETS``."""

import numbers
import re
from dataclasses import replace

from explorer.errors import PlanError
from explorer.formats.elements import E4M3, TF32_ELEMENT, floats, integers
from explorer.formats.floats import nearest_spelling, spelling_of
from explorer.formats.quantized import POWER_SCALE, TWO_LEVEL_SCALE, QuantFormat

TF32 = QuantFormat("tf32", TF32_ELEMENT, None)
PRESETS = {
    fmt.name: fmt
    for fmt in (
        TF32,
        QuantFormat("float8_e4m3fn", E4M3, "tensor"),
        QuantFormat("float8_e5m2", floats("float8_e5m2"), "tensor"),
        QuantFormat("int8", integers(8), "channel"),
        QuantFormat("int4", integers(4), "block", 32, resizable=True),
        QuantFormat("mxfp8", E4M3, "block", 32, POWER_SCALE),
        QuantFormat("mxfp6", floats("float6_e2m3fn"), "block", 32, POWER_SCALE),
        QuantFormat("mxfp4", floats("float4_e2m1fn"), "block", 32, POWER_SCALE),
        QuantFormat("nvfp4", floats("float4_e2m1fn"), "block", 16, TWO_LEVEL_SCALE),
    )
}
_ALIASES = {
    alias: name
    for name, aliases in {
        "tf32": ("tensorfloat32", "tfloat32"),
        "float8_e4m3fn": ("fp8", "float8", "e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "f8_e4m3"),
        "float8_e5m2": ("e5m2", "fp8_e5m2", "f8_e5m2"),
        "int8": ("i8", "qint8"),
        "int4": ("i4",),
        "mxfp8": ("mxfp8_e4m3",),
        "mxfp6": ("mxfp6_e2m3",),
        "mxfp4": ("mxfp4_e2m1",),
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
    return _preset(key)


def preset_of(fmt: QuantFormat) -> QuantFormat:
    """Return the format without the size of group that was chosen for it."""
    return PRESETS[fmt.name.partition("_g")[0]] if fmt.resizable else fmt


def in_groups_of(fmt: QuantFormat, size: object) -> QuantFormat:
    if not fmt.resizable:
        raise PlanError(f"group_size is for int4. That of {fmt} cannot be set.")
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
        raise PlanError(f"group_size must be a positive whole number, not {size!r}.")
    usual = preset_of(fmt)
    return (
        usual if size == usual.block else replace(usual, name=f"{usual}_g{size}", block=int(size))
    )


def unknown_format(spelling: object, *, dtypes: bool) -> PlanError:
    names = ", ".join(PRESETS)
    hint = nearest_spelling(spelling, [*PRESETS, *_ALIASES], dtypes=dtypes)
    if dtypes:
        return PlanError(
            f"Unknown dtype {spelling_of(spelling)!r}. Use float64, float32, float16 or "
            f"bfloat16, or for the weights alone one of {names}.{hint}"
        )
    return PlanError(f"{spelling_of(spelling)!r} is no narrow format. Use one of {names}.{hint}")


def _preset(name: str) -> QuantFormat | None:
    return PRESETS.get(_ALIASES.get(name, name))
