"""The drift that each layer would cause in each format, if only it left the reference."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from explorer.analysis.faults.fix import misfits
from explorer.analysis.figures.samples import held_out, separable
from explorer.analysis.sensitivities.directions import Directions
from explorer.analysis.sensitivities.estimates import Estimates
from explorer.analysis.sensitivities.probe_job import probed
from explorer.analysis.sensitivities.probing import Progress
from explorer.analysis.study import Study
from explorer.errors import PlanError
from explorer.graph.operands import operands_of
from explorer.graph.roles import roles_of
from explorer.precision.layer import Precision, as_precision, keeps_dtype

Drifts = dict[tuple[str, str], float]  # By layer and by the name of the format.
Formats = Mapping[str, Precision]

USUAL_FORMATS = ("float16", "bfloat16", "int8", "int4")
SEARCHED_FORMATS = ("float16", "int8", "int4")
PROBES = 4
_DIRECTIONS = 16  # Each sample counts as one, so few samples need more probes.
_SEED_VALUES = 2**24  # As long as the seeds of all probes stay this small.


def named_formats(given: object) -> dict[str, Precision]:
    """Take a list of formats or Precisions, or one alone, and name each canonically."""
    several = isinstance(given, Iterable) and not isinstance(given, str | dict | type)
    precisions = [as_precision(each) for each in (given if several else [given])]  # type: ignore[attr-defined]
    if not precisions:
        raise PlanError(f"Name at least one format, such as {list(USUAL_FORMATS)}.")
    return {name_of(each): each for each in precisions}


def name_of(precision: Precision) -> str:
    is_alone = precision.weights and precision == Precision(precision.weights)
    return str(precision.weights if is_alone else precision)


def sensitivity(
    study: Study,
    formats: Formats,
    *,
    exact: bool,
    cancelled: Callable[[], bool],
    progress: Progress,
) -> Drifts:
    """A layer whose values would not fit is infinite, and one that the data misses is NaN."""
    keys = [(path, name) for path in study.graph.layers for name in formats]
    unseen = study.examiner.coverage.unmeasured
    unmeasured = {(p, f) for p, f in keys if p in unseen and _matters(study, p, formats[f])}
    measured = [key for key in keys if key not in unmeasured]
    found = (_swept if exact else _estimated)(study, formats, measured, cancelled, progress)
    return {key: found.get(key, math.nan) for key in keys}


def _estimated(
    study: Study,
    formats: Formats,
    keys: list[tuple[str, str]],
    cancelled: Callable[[], bool],
    progress: Progress,
) -> Drifts:
    operands = operands_of(study.graph)
    found, _ = estimates(study, formats, cancelled=cancelled, progress=progress)
    # Where a Transpose before a product is a layer of its own, setting either narrows the weight.
    for index, slots in operands.weights.items():
        reader = study.graph.nodes[index].layer
        for product in {each for weight in slots.values() for each in weight.products} - {reader}:
            for name in (name for name, each in formats.items() if each.weights and reader):
                found[product, name] = math.hypot(found[product, name], found[str(reader), name])
    base = study.run(study.reference_plan).drift
    return {key: math.hypot(found[key], base) for key in keys}


def estimates(
    study: Study,
    formats: Formats,
    *,
    cancelled: Callable[[], bool],
    progress: Progress,
    ranked: Sequence[np.ndarray] | None = None,
    probes: int = PROBES,
) -> tuple[Drifts, Estimates]:
    """Return what each layer adds itself, from gradients where they tell, and else from a run.

    ``ranked`` has flags for each batch's samples that count.
    """
    reference, layers = study.reference_plan, study.graph.layers
    plans = (
        [study.calibrator.calibrated(reference.set("*", each)) for each in formats.values()]
        if layers
        else []
    )
    probes = max(probes, _probes_for_few_samples(study))
    floats, statistics = roles_of(study.graph).floats, study.examiner.outputs
    directions = Directions(
        {p.name: statistics[p.name] for p in study.comparison.ports if p.tensor in floats}
    )
    totals = Estimates(directions)
    for number, moves in enumerate(probed(study, plans, directions, probes, cancelled, progress)):
        totals.add(moves, None if ranked is None else ranked[number])
    found = totals.drifts
    drifts = {}
    for position, (name, precision) in enumerate(formats.items()):
        too_large = set() if keeps_dtype(precision) else misfits(study, precision.dtype, 1)
        for path in layers:
            drifts[path, name] = math.inf if path in too_large else found.get((path, position), 0.0)
    unknown = [(p, name) for p in layers for name in formats if math.isnan(drifts[p, name])]
    base = study.run(reference).drift  # Not 0 if the reference is the original of an export.
    for key, drift in _swept(study, formats, unknown, cancelled, progress).items():
        drifts[key] = math.sqrt(max(0, drift * drift - base * base))
    return drifts, totals


def _probes_for_few_samples(study: Study) -> int:
    reference = study.run(study.reference_plan).reference
    outputs = [reference[port.name] for port in study.comparison.ports]
    is_split = separable(held_out(study.batches)[0], outputs)
    samples, size = study.samples if is_split else len(study.batches), sum(y.size for y in outputs)
    return min(_DIRECTIONS // max(samples, 1), _SEED_VALUES // max(size, 1))


def _matters(study: Study, path: str, change: Precision) -> bool:
    operands = operands_of(study.graph)
    return bool(
        not keeps_dtype(change)
        or (change.weights and path in operands.weighted)
        or (change.inputs and path in operands.counts)
    )


def _swept(
    study: Study,
    formats: Formats,
    keys: list[tuple[str, str]],
    cancelled: Callable[[], bool],
    progress: Progress,
) -> Drifts:
    reference = study.reference_plan
    run = [(path, name) for path, name in keys if _matters(study, path, formats[name])]
    plans = (reference.set(path, formats[name]) for path, name in run)
    found = study.sweep(plans, {"all": None}, cancelled, lambda done: progress(done / len(run)))
    drifts = dict.fromkeys(keys, study.run(reference).drift if len(run) < len(keys) else 0.0)
    return drifts | {key: each["all"] for key, each in zip(run, found, strict=True)}
