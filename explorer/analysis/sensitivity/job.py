"""Probing an evaluator's batches, wherever they are run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from explorer.analysis.evaluator import Probing
from explorer.analysis.sensitivity.estimator import Progress, Projections, SensitivityEstimator
from explorer.graph.graph import Port
from explorer.objectives.base import Directions
from explorer.plan.plan import Plan
from explorer.runtime.worker import BatchState, Cancel, LocalWorker


def probed(
    probing: Probing,
    plans: Sequence[Plan],
    probes: int,
    cancelled: Cancel,
    progress: Progress,
) -> Iterator[Projections]:
    """Yield what each batch shows, in order."""
    evaluator, done, count = probing.evaluator, 0, len(probing.states)
    ports = probing.objective.ports
    job = _ProbeJob(evaluator.reference_plan, plans, ports, probing.directions, probes)
    if evaluator.engine.backend is evaluator.engine.worker:
        job.progress = lambda share: progress((done + share) / count)
    for projections in evaluator.engine.map([job], probing.states, cancelled):
        done += 1
        progress(done / count)
        yield projections


@dataclass
class _ProbeJob:
    reference: Plan
    plans: Sequence[Plan]
    ports: Sequence[Port]
    directions: Directions
    probes: int
    progress: Progress | None = None  # Through one batch.
    estimator: SensitivityEstimator | None = None  # Made by the worker, for its first batch.

    def __call__(self, worker: LocalWorker, state: BatchState, cancelled: Cancel) -> Projections:
        self.estimator = self.estimator or SensitivityEstimator(
            worker, self.reference, self.plans, self.ports, self.directions, self.probes
        )
        return self.estimator.probe(state, cancelled, self.progress or _ignore)


def _ignore(_share: float) -> None:
    pass
