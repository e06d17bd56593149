"""What a plan takes from data: the ranges of its inputs, and how its weights are refined."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from explorer.errors import PlanError

# The largest magnitude, or for a format with a zero point the lowest and the highest value. None if
# the activation had nothing but zeros.
Range = float | tuple[float, float] | None
Ranges = Mapping[str, tuple[Range, ...]]  # For each activation of a layer's products, in order.

BALANCE, ROUNDING, BIAS = METHODS = ("balance", "gptq", "bias")


@dataclass(frozen=True)
class Refinement:
    methods: tuple[str, ...] = ()  # Each layer keeps those that help it. None for a plain plan.
    source: str = ""  # A fingerprint of the weights and the data to which it was fitted.
    # Each a `quantize.fit.Fit`. They follow from the rest and the formats, and are not saved.
    fits: Sequence[Any] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Calibration:
    percentile: float = 100  # Of the magnitudes; 100 is the largest.
    fingerprint: str = ""  # Of the weights and the percentile with which the ranges were measured.
    ranges: Ranges = field(default_factory=dict, hash=False)
    refinement: Refinement = Refinement()
    # Of each convolution of a layer, where the target's kernel rounds its result to 8 bits.
    outputs: Ranges = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        given: object = self.percentile
        if (
            isinstance(given, bool)
            or not isinstance(given, numbers.Real)
            or not 50 <= float(given) <= 100
        ):
            raise PlanError(f"percentile must be from 50 to 100, such as 99.9, not {given!r}.")
        object.__setattr__(self, "percentile", float(given))
