"""Probing a study's batches, wherever they are run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from explorer.analysis.reruns.station import Cancel, Case, Station
from explorer.analysis.sensitivities.probing import Moves, Prober, Progress
from explorer.analysis.study import Study
from explorer.precision.plan import Plan


def probed(
    study: Study, plans: Sequence[Plan], probes: int, cancelled: Cancel, progress: Progress
) -> Iterator[Moves]:
    """Yield what each batch shows, in order."""
    reference, done, count = study.reference_plan, 0, len(study.cases)
    job = _ProbeJob(reference, plans, probes, study.run(reference).reference)
    if study.site is study.station:
        job.progress = lambda share: progress((done + share) / count)
    for moves in study.site.map([job], study.cases, cancelled):
        done += 1
        progress(done / count)
        yield moves


@dataclass
class _ProbeJob:
    reference: Plan
    plans: Sequence[Plan]
    probes: int
    outputs: Mapping[str, np.ndarray]
    progress: Progress | None = None  # Through one batch.
    prober: Prober | None = None  # Made by the station, for its first batch.

    def __call__(self, station: Station, case: Case, cancelled: Cancel) -> Moves:
        self.prober = self.prober or Prober(
            station.executor, self.reference, self.plans, case.padding, self.probes, self.outputs
        )
        return self.prober.probe(case.number, case.feeds, cancelled, self.progress or _ignore)


def _ignore(_share: float) -> None:
    pass
