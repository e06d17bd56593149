"""Quantised formats, for the operands of a layer's products. docs/formats.md has their rules."""

import functools
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from explorer.formats.elements import E4M3, TF32_VALUES, Element
from explorer.formats.floats import FloatFormat


@dataclass(frozen=True, kw_only=True)
class ScaleType:
    """How scales are chosen and stored. ``quantize.scales`` computes each kind, by its name."""

    name: str
    rule: str  # As a saved plan states it. These words are part of the file format.
    dtype: np.dtype[Any]
    has_tensor_scale: bool = False  # A second scale in float32, which multiplies all the others.
    is_searched: bool = False  # A weight's scales are those, of many tried, with the least error.
    levels: Element | None = None  # A block's scale is one of these, times its super-block's.


FLOAT_SCALE = ScaleType(name="float32", rule="float32(absmax / max)", dtype=np.dtype(np.float32))
RANGE_SCALE = ScaleType(
    name="range", rule="float32((high - low) / max)", dtype=np.dtype(np.float32)
)
BEST_HALF_SCALE = ScaleType(
    name="best float16",
    rule="float16 with the least squared error",
    dtype=np.dtype(np.float16),
    is_searched=True,
)
BEST_FLOAT_SCALE = ScaleType(
    name="best float32",
    rule="float32 with the least squared error",
    dtype=np.dtype(np.float32),
    is_searched=True,
)
POWER_SCALE = ScaleType(
    name="e8m0",
    rule="2^(floor(log2 absmax) - floor(log2 max))",
    dtype=np.dtype(ml_dtypes.float8_e8m0fnu),
)
POWER_UP_SCALE = ScaleType(
    name="e8m0 up", rule="2^ceil(log2(absmax / max))", dtype=POWER_SCALE.dtype
)
TWO_LEVEL_SCALE = ScaleType(
    name="e4m3",
    rule="e4m3(absmax / max / t) * t, t = float32(tensor absmax / (448 max))",
    dtype=E4M3.dtype,
    has_tensor_scale=True,
)


@dataclass(frozen=True, repr=False)
class QuantFormat:
    """A value is an element times the scale that it shares with its tensor, channel or block.

    An unsigned element first has a zero point taken away, which is shared like the scale.
    """

    name: str
    element: Element
    granularity: Literal["tensor", "channel", "block"] | None  # None for no scale at all.
    block: int = 0  # How many values share a scale, along the axes that the product sums over.
    scale: ScaleType = FLOAT_SCALE
    resizable: bool = False  # Whether the user may choose `block`.
    per_token: bool = False  # For `inputs` alone: each token is a channel, scaled as it comes.
    super_block: int = 0  # Of a GGUF type alone: how many values are stored together.

    @property
    def super_block_bytes(self) -> int:
        levels = self.scale.levels.bits * self.super_block // self.block if self.scale.levels else 0
        scales = (1 + self.element.is_unsigned) * (8 * self.scale.dtype.itemsize + levels)
        return (self.super_block * self.element.bits + scales) // 8

    @property
    def is_scaled(self) -> bool:
        return self.granularity is not None

    @property
    def has_blocks(self) -> bool:
        """As `inputs`, such a format is dynamic: it scales each batch as it comes."""
        return self.granularity == "block"

    @property
    def is_static(self) -> bool:
        """Whether, as `inputs`, it has one scale for each operand, which is calibrated."""
        return self.is_scaled and not (self.has_blocks or self.per_token)

    @property
    def has_zero_point(self) -> bool:
        return self.element.is_unsigned

    @functools.cached_property
    def for_inputs(self) -> "QuantFormat":
        """The format as activations get it: a runtime has no time to search for their scales."""
        if not self.scale.is_searched:
            return self
        return replace(self, scale=RANGE_SCALE if self.has_zero_point else FLOAT_SCALE)

    @functools.cached_property
    def key(self) -> str:
        """Every field, for the keys of caches."""
        return repr(astuple(self))

    @property
    def rules(self) -> dict[str, Any]:
        """What a plan stores of the format. These words are part of the file format."""
        per = "token" if self.per_token else self.block or self.granularity
        scale = {"scale_per": per, "scale": self.scale.rule}
        return {
            "element": self.element.name,
            **(scale if self.is_scaled else {}),
            "rounding": "nearest even",
            "overflow": "saturate",
        }

    def changes(self, dtype: FloatFormat) -> bool:
        """Whether it can change values that are held in ``dtype``."""
        return self.is_scaled or not TF32_VALUES.holds(dtype)

    def __hash__(self) -> int:
        return hash(self.name)  # Every run looks up many. Equality still compares every field.

    def __repr__(self) -> str:
        return self.name
