"""The formats in which a language model's runtime may keep its keys and values."""

from typing import NamedTuple

from explorer.errors import PlanError
from explorer.formats.floats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FloatFormat,
    find_format,
    spelling_of,
)
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.presets import PRESETS, find_quant_format
from explorer.formats.quantized import QuantFormat

CacheFormat = FloatFormat | QuantFormat

CACHE_FORMATS: dict[str, CacheFormat] = {
    fmt.name: fmt
    for fmt in (
        *(FLOAT32, FLOAT16, BFLOAT16),
        *(PRESETS["float8_e4m3fn"], PRESETS["float8_e5m2"]),
        *(GGUF_TYPES["q8_0"], GGUF_TYPES["q4_0"]),
    )
}
_BY_WIDTH = {"int8": "q8_0", "int4": "q4_0"}


class Cached(NamedTuple):
    """One operand of an attention's product, as it passes through the cache."""

    slot: int
    axis: int  # Of a head's channels. The tokens are along the other of the last two.
    name: str  # Of the format.
    rotation: int = 0  # The most channels that a Hadamard matrix mixes before they are rounded.


def cache_format_named(spelling: object) -> str | None:
    """Return the canonical name of a format for the cache."""
    if spelling is None:
        return None
    fmt = find_format(spelling) or find_quant_format(spelling)
    if fmt is None or (name := _BY_WIDTH.get(fmt.name, fmt.name)) not in CACHE_FORMATS:
        raise PlanError(
            f"The KV cache cannot be {spelling_of(spelling)!r}. Use None or one of "
            f"{', '.join(CACHE_FORMATS)}."
        )
    return name


def vector_bytes(fmt: CacheFormat, channels: int) -> int:
    """Return the size of one head's key or value for one token."""
    if isinstance(fmt, FloatFormat):
        return channels * fmt.bits // 8
    return -(-channels // fmt.block) * fmt.super_block_bytes if fmt.has_blocks else channels
