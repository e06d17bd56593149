"""An objective's value on subsets of a run's samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.objectives.base import Objective
from explorer.runtime.runner import Outputs

# By name, flags for the samples of each batch, or None for all samples.
Subsets = Mapping[str, Sequence[np.ndarray] | None]


@dataclass(frozen=True)
class SubsetReducer:
    """Reduces a batch for each subset. An output without samples counts for all of them."""

    objective: Objective[Any]
    subsets: Subsets

    def __call__(self, outputs: Outputs) -> dict[str, Any]:
        chosen = {n: x if x is None else x[outputs.state.number] for n, x in self.subsets.items()}
        reduce = self.objective.reduce
        return {name: reduce(outputs, x) for name, x in chosen.items() if x is None or x.any()}

    def errors(self, batches: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        """Return the error on each subset, from what each batch was reduced to."""
        combine, error = self.objective.combine, self.objective.error
        return {
            name: error(combine(x[name] for x in batches if name in x)) for name in self.subsets
        }
