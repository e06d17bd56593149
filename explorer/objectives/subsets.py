"""A run's drift on subsets of its samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from explorer.analysis.runner import Outputs
from explorer.objectives.comparison import Comparison
from explorer.objectives.drift import Parts, add_to, worst

# By name, flags for the samples of each batch, or None for all samples.
Subsets = Mapping[str, Sequence[np.ndarray] | None]
SubsetTotals = dict[str, dict[str, Parts]]  # By subset and by output.


@dataclass(frozen=True)
class SubsetReducer:
    """An output without an axis of samples belongs to each subset that its batch has a share in."""

    subsets: Subsets

    def __call__(self, outputs: Outputs) -> SubsetTotals:
        tally = {}
        for subset, flags in self.subsets.items():
            samples = None if flags is None else flags[outputs.state.number]
            if samples is None or samples.any():
                tally[subset] = {
                    name: layout.compare(outputs.run[name], outputs.reference[name], samples)
                    for name, layout in outputs.layouts.items()
                }
        return tally

    def drifts(self, comparison: Comparison, tallies: Iterable[SubsetTotals]) -> dict[str, float]:
        totals: SubsetTotals = {subset: {} for subset in self.subsets}
        for tally in tallies:
            for subset, statistics in tally.items():
                add_to(totals[subset], statistics)
        return {name: worst(comparison.drifts(each).values()) for name, each in totals.items()}
