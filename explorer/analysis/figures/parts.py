"""A run's drift on parts of its samples."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from explorer.analysis.figures.outputs import compare, drifts_of
from explorer.analysis.figures.samples import counted
from explorer.analysis.reruns.station import Case
from explorer.devices.statistics import Statistics
from explorer.graph.graph import Graph
from explorer.graph.roles import MASK_FLOOR, roles_of

# By name, flags for the samples of each batch, or None for all samples.
Parts = Mapping[str, Sequence[np.ndarray] | None]
PartTally = dict[tuple[str, str], Statistics]  # By part and by output.


@dataclass(frozen=True)
class PartJudge:
    """An output without an axis of samples belongs to each part that its batch has a share in."""

    parts: Parts

    def __call__(
        self, graph: Graph, case: Case, outputs: list[np.ndarray], expected: list[np.ndarray]
    ) -> PartTally:
        tally = {}
        for port, y, reference in zip(graph.outputs, outputs, expected, strict=True):
            real = case.padding.real_positions(case.feeds, port, reference)
            floor = MASK_FLOOR if port.tensor in roles_of(graph).masks else None
            for part, flags in self.parts.items():
                samples = None if flags is None else flags[case.number]
                if samples is None or samples.any():
                    keep = counted(reference.shape, real, samples)
                    tally[part, port.name] = compare(y, reference, keep, floor)
        return tally

    def drifts(self, graph: Graph, tallies: Iterable[PartTally]) -> dict[str, float]:
        totals = {part: {port.name: Statistics() for port in graph.outputs} for part in self.parts}
        for tally in tallies:
            for (part, output), statistics in tally.items():
                totals[part][output] += statistics
        return {part: max(drifts_of(graph, found).values()) for part, found in totals.items()}
