"""A run's measures sample by sample, from which their uncertainty follows."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from explorer.objectives.bounds import lower_bound, upper_bound

# The measures, as budgets name them after "max_".
DRIFT, KL, ACCURACY_DROP, METRIC_DROP = "drift", "kl", "accuracy_drop", "metric_drop"


@dataclass(frozen=True)
class Losses:
    """One measure: a power of the largest ratio of sums among its parts.

    Each part has a row of losses and a row of sizes, with a column for each sample. Where outputs
    cannot be told apart by sample, a batch is one column.
    """

    parts: Mapping[Hashable, np.ndarray] = field(default_factory=dict)
    count: int = 0
    power: float = 1
    worst: float = 0  # If losses come in rare steps, as wrong answers do: the size of one.
    tail: float = 1  # As `upper_bound` takes it.
    is_pooled: bool = (
        False  # The columns are equal shares of their batches, so they have no spread.
    )

    @classmethod
    def joined(cls, batches: Sequence["Losses"]) -> "Losses":
        keys = dict.fromkeys(key for each in batches for key in each.parts)
        parts = {
            key: np.hstack([each.parts.get(key, np.zeros((2, each.count))) for each in batches])
            for key in keys
        }
        steps = [each.worst for each in batches]
        return cls(
            parts,
            sum(each.count for each in batches),
            batches[0].power,
            max(steps) if 2 * np.count_nonzero(steps) >= len(steps) else 0,
            batches[0].tail,
            any(each.is_pooled for each in batches),
        )

    def of(self, flags: np.ndarray) -> "Losses":
        parts = {key: each[:, flags] for key, each in self.parts.items()}
        return replace(self, parts=parts, count=int(flags.sum()))

    @property
    def value(self) -> float:
        return self._worst([losses.sum() / sizes.sum() for losses, sizes in self._sized()])

    def upper(self, risk: float) -> float:
        return self._worst(
            [upper_bound(*each, risk, self.worst, self.tail) for each in self._leading()]
        )

    def lower(self, risk: float) -> float:
        return self._worst([lower_bound(*each, risk) for each in self._leading()])

    def _sized(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(losses, sizes) for losses, sizes in self.parts.values() if sizes.any()]

    def _leading(self, most: int = 8) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the parts that could be the worst. An output may have hundreds."""
        return sorted(self._sized(), key=lambda x: -(x[0].sum() + x[0].max()) / x[1].sum())[:most]

    def _worst(self, ratios: Sequence[float]) -> float:
        if not ratios:
            return math.inf if any(each[0].any() for each in self.parts.values()) else math.nan
        worst = float(np.max(ratios))
        return worst if self.power == 1 else worst**self.power
