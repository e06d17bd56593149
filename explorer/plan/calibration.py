"""The ranges from which the fixed scales of `inputs` formats follow."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field

from explorer.errors import PlanError

# For each activation that enters a layer's products, in order. None if it saw nothing but zeros.
Ranges = Mapping[str, tuple[float | None, ...]]


@dataclass(frozen=True)
class Calibration:
    percentile: float = 100  # Of the magnitudes; 100 is the largest.
    fingerprint: str = ""  # Of the weights and the percentile with which the ranges were measured.
    ranges: Ranges = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        given: object = self.percentile
        if (
            isinstance(given, bool)
            or not isinstance(given, numbers.Real)
            or not 50 <= float(given) <= 100
        ):
            raise PlanError(f"percentile must be from 50 to 100, such as 99.9, not {given!r}.")
        object.__setattr__(self, "percentile", float(given))
