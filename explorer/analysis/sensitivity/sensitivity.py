"""The error that each layer would cause in each format, if only it left the reference."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import misfits
from explorer.analysis.sensitivity.estimates import Estimates
from explorer.analysis.sensitivity.estimator import Progress
from explorer.analysis.sensitivity.job import probed
from explorer.errors import PlanError
from explorer.graph.operands import operands_of
from explorer.plan.precision import Precision, as_precision, keeps_dtype
from explorer.runtime.samples import held_out, separable
from explorer.runtime.worker import Cancel

Errors = dict[tuple[str, str], float]  # By layer and by the name of the format.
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
    evaluator: Evaluator,
    formats: Formats,
    *,
    exact: bool,
    cancelled: Cancel,
    progress: Progress,
) -> Errors:
    """Return each layer's error in each format: infinite if it overflows, NaN if unmeasured."""
    keys = [(path, name) for path in evaluator.graph.layers for name in formats]
    unseen = evaluator.diagnostics.coverage.unmeasured
    unmeasured = {(p, f) for p, f in keys if p in unseen and _matters(evaluator, p, formats[f])}
    measured = [key for key in keys if key not in unmeasured]
    found = (_swept if exact else _estimated)(evaluator, formats, measured, cancelled, progress)
    return {key: found.get(key, math.nan) for key in keys}


def _estimated(
    evaluator: Evaluator,
    formats: Formats,
    keys: list[tuple[str, str]],
    cancelled: Cancel,
    progress: Progress,
) -> Errors:
    operands = operands_of(evaluator.graph)
    found, _ = estimates(evaluator, formats, cancelled=cancelled, progress=progress)
    # Where a Transpose before a product is a layer of its own, setting either narrows the weight.
    for index, slots in operands.weights.items():
        reader = evaluator.graph.nodes[index].layer
        for product in {each for weight in slots.values() for each in weight.products} - {reader}:
            for name in (name for name, each in formats.items() if each.weights and reader):
                found[product, name] = math.hypot(found[product, name], found[str(reader), name])
    base = _base_error(evaluator)
    return {key: math.hypot(found[key], base) for key in keys}


def estimates(
    evaluator: Evaluator,
    formats: Formats,
    *,
    cancelled: Cancel,
    progress: Progress,
    ranked: Sequence[np.ndarray] | None = None,
    probes: int = PROBES,
) -> tuple[Errors, Estimates]:
    """Return what each layer adds itself, from gradients where they tell, and else from a run.

    ``ranked`` has flags for each batch's samples that count.
    """
    reference, layers = evaluator.reference_plan, evaluator.graph.layers
    plans = (
        [
            evaluator.engine.calibrator.calibrated(reference.set("*", each))
            for each in formats.values()
        ]
        if layers
        else []
    )
    probes = max(probes, _probes_for_few_samples(evaluator))
    directions = evaluator.directions()
    totals = Estimates(directions)
    for number, projections in enumerate(
        probed(evaluator, plans, directions, probes, cancelled, progress)
    ):
        totals.add(projections, None if ranked is None else ranked[number])
    found = totals.errors
    errors = {}
    for position, (name, precision) in enumerate(formats.items()):
        too_large = set() if keeps_dtype(precision) else misfits(evaluator, precision.dtype, 1)
        for path in layers:
            errors[path, name] = math.inf if path in too_large else found.get((path, position), 0.0)
    unknown = [(p, name) for p in layers for name in formats if math.isnan(errors[p, name])]
    base = _base_error(evaluator)
    for key, error in _swept(evaluator, formats, unknown, cancelled, progress).items():
        errors[key] = math.sqrt(max(0, error * error - base * base))
    return errors, totals


def _base_error(evaluator: Evaluator) -> float:
    """Return the error with no layer narrowed: not 0 if the reference is an export's original."""
    return evaluator.error(evaluator.run(evaluator.reference_plan))


def _probes_for_few_samples(evaluator: Evaluator) -> int:
    reference = evaluator.run(evaluator.reference_plan).reference
    outputs = [reference[port.name] for port in evaluator.objective.ports]
    is_split = separable(held_out(evaluator.batches)[0], outputs)
    samples, size = (
        evaluator.samples if is_split else len(evaluator.batches),
        sum(y.size for y in outputs),
    )
    return min(_DIRECTIONS // max(samples, 1), _SEED_VALUES // max(size, 1))


def _matters(evaluator: Evaluator, path: str, change: Precision) -> bool:
    operands = operands_of(evaluator.graph)
    return bool(
        not keeps_dtype(change)
        or (change.weights and path in operands.weighted)
        or (change.inputs and path in operands.counts)
    )


def _swept(
    evaluator: Evaluator,
    formats: Formats,
    keys: list[tuple[str, str]],
    cancelled: Cancel,
    progress: Progress,
) -> Errors:
    reference = evaluator.reference_plan
    run = [(path, name) for path, name in keys if _matters(evaluator, path, formats[name])]
    plans = (reference.set(path, formats[name]) for path, name in run)
    found = evaluator.sweep(plans, {"all": None}, cancelled, lambda done: progress(done / len(run)))
    errors = dict.fromkeys(keys, _base_error(evaluator) if len(run) < len(keys) else 0.0)
    return errors | {key: each["all"] for key, each in zip(run, found, strict=True)}
