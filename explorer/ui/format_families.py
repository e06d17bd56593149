"""The narrow formats in families, each of which is one line of a menu."""

from typing import Any, NamedTuple

from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.presets import PRESETS
from explorer.formats.quantized import POWER_SCALE, POWER_UP_SCALE, QuantFormat


class Family(NamedTuple):
    title: str
    hint: str


_SIGNED = Family("int", "Signed integers, by their bits")
_UNSIGNED = Family("uint", "Unsigned integers with a zero point, by their bits")
_FLOAT8 = Family("float8", "With one scale for the tensor")
_PER_TOKEN = Family("per token", "With a scale for each token, taken as the model runs")
_MX = Family("MX", "Blocks of 32 share a power of two, rounded down as in OCP's rule")
_MX_CEIL = Family("MX ceil", "Blocks of 32 share a power of two, rounded up so that nothing clips")
_GGUF = Family("GGUF", "llama.cpp's types, for rows that are a multiple of 32")
_GGUF_K = Family("GGUF K", "llama.cpp's types, for rows that are a multiple of 256")
_OTHER = Family("other", "")
_ORDER = (_SIGNED, _UNSIGNED, _FLOAT8, _PER_TOKEN, _MX, _MX_CEIL, _GGUF, _GGUF_K, _OTHER)

# The pairs of formats for weights and for inputs that the search's menu offers.
PAIRS = ("int8+uint8", "int8+int8", "int8+int8_dynamic")


def families(*, with_gguf: bool) -> list[dict[str, Any]]:
    """Return every preset once, as JSON. A family's ``formats`` maps their names to labels."""
    members: dict[Family, dict[str, str]] = {family: {} for family in _ORDER}
    for fmt in (*PRESETS.values(), *(GGUF_TYPES.values() if with_gguf else ())):
        family, label = _place_of(fmt)
        members[family][fmt.name] = label
    return [
        {
            **family._asdict(),
            "formats": formats,
            "is_integer": family in (_SIGNED, _UNSIGNED),
            "inputs_only": family is _PER_TOKEN,
            "weights_only": family in (_GGUF, _GGUF_K),
        }
        for family, formats in members.items()
    ]


def usual_groups() -> dict[str, int]:
    """Return the group size of each format that can take another. 0 is by channel."""
    return {name: fmt.block for name, fmt in PRESETS.items() if fmt.resizable}


def _place_of(fmt: QuantFormat) -> tuple[Family, str]:
    element = fmt.element
    if fmt.super_block:
        return _GGUF_K if fmt.scale.levels else _GGUF, fmt.name
    if fmt.per_token:
        return _PER_TOKEN, element.name.replace("_", " ")
    if fmt.scale in (POWER_SCALE, POWER_UP_SCALE):
        return _MX if fmt.scale == POWER_SCALE else _MX_CEIL, f"fp{element.bits}"
    if fmt.name == element.name and element.is_integer:
        return _UNSIGNED if fmt.has_zero_point else _SIGNED, str(element.bits)
    if fmt.name.startswith("float8_"):
        return _FLOAT8, fmt.name.removeprefix("float8_")
    return _OTHER, fmt.name.replace("_", " ")
