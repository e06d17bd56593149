"""Probing a study's batches, wherever they are run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from explorer.analysis.reruns.station import Cancel, Case, Station
from explorer.analysis.sensitivities.directions import Directions
from explorer.analysis.sensitivities.probing import Moves, Prober, Progress
from explorer.analysis.study import Study
from explorer.precision.plan import Plan


def probed(
    study: Study,
    plans: Sequence[Plan],
    directions: Directions,
    probes: int,
    cancelled: Cancel,
    progress: Progress,
) -> Iterator[Moves]:
    """Yield what each batch shows, in order."""
    reference, done, count = study.reference_plan, 0, len(study.cases)
    job = _ProbeJob(reference, plans, directions, probes)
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
    directions: Directions
    probes: int
    progress: Progress | None = None  # Through one batch.
    prober: Prober | None = None  # Made by the station, for its first batch.

    def __call__(self, station: Station, case: Case, cancelled: Cancel) -> Moves:
        self.prober = self.prober or Prober(
            station, self.reference, self.plans, self.directions, self.probes
        )
        return self.prober.probe(case, cancelled, self.progress or _ignore)


def _ignore(_share: float) -> None:
    pass
