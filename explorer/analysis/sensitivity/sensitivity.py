"""The error that each layer would cause in each format, if only it left the reference."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from explorer.analysis.evaluator import Evaluator, Probing
from explorer.analysis.fix import misfits
from explorer.analysis.sensitivity.estimates import Estimates
from explorer.analysis.sensitivity.estimator import Progress
from explorer.analysis.sensitivity.job import probed
from explorer.errors import PlanError
from explorer.graph.operands import operands_of
from explorer.plan.plan import Plan, with_calibration
from explorer.plan.precision import Precision, as_precision, keeps_dtype
from explorer.runtime.worker import Cancel, never

Errors = dict[tuple[str, str], float]  # By layer and by the name of the format.
Formats = Mapping[str, Precision]

USUAL_FORMATS = ("float16", "bfloat16", "int8", "int4")
PROBES = 4
_DIRECTIONS = 16  # Each sample counts as one, so few samples need more probes.
_SEED_VALUES = 2**24  # As long as the seeds of all probes stay this small.


def named_formats(given: object) -> dict[str, Precision]:
    """Take a list of formats or Precisions, or one alone, and name each canonically."""
    several = isinstance(given, Iterable) and not isinstance(given, str | dict | type)
    precisions = [_precision(each) for each in (given if several else [given])]  # type: ignore[attr-defined]
    if not precisions:
        raise PlanError(f"Name at least one format, such as {list(USUAL_FORMATS)}.")
    return {name_of(each): each for each in precisions}


def _precision(given: object) -> Precision:
    """Also take a pair such as "int8+uint8", of formats for the weights and for the inputs."""
    if isinstance(given, str) and given.count("+") == 1:
        weights, inputs = (each.strip() or None for each in given.split("+"))
        return Precision(weights=weights, inputs=inputs)
    return as_precision(given)


def name_of(precision: Precision) -> str:
    is_alone = precision.weights and precision == Precision(precision.weights)
    return str(precision.weights if is_alone else precision)


def sensitivity(
    probing: Probing, formats: Formats, *, exact: bool, cancelled: Cancel, progress: Progress
) -> Errors:
    """Return each layer's measure in each format: infinite if it overflows, NaN if unmeasured."""
    evaluator = probing.evaluator
    keys = [(path, name) for path in evaluator.graph.layers for name in formats]
    unseen = evaluator.diagnostics.coverage.unmeasured
    unmeasured = {(p, f) for p, f in keys if p in unseen and _matters(evaluator, p, formats[f])}
    measured = [key for key in keys if key not in unmeasured]
    found = (_swept if exact else _estimated)(probing, formats, measured, cancelled, progress)
    return {key: probing.objective.measure_of(found.get(key, math.nan)) for key in keys}


def _estimated(
    probing: Probing,
    formats: Formats,
    keys: list[tuple[str, str]],
    cancelled: Cancel,
    progress: Progress,
) -> Errors:
    evaluator = probing.evaluator
    plans = [
        evaluator.engine.calibrator.calibrated(probing.base.set("*", each))
        for each in (formats.values() if evaluator.graph.layers else ())
    ]
    found = estimates(probing, formats, plans, cancelled=cancelled, progress=progress)
    # Where a Transpose before a product is a layer of its own, setting either narrows the weight.
    for index, slots in operands_of(evaluator.graph).weights.items():
        reader = evaluator.graph.nodes[index].layer
        for product in {each for weight in slots.values() for each in weight.products} - {reader}:
            for name in (name for name, each in formats.items() if each.weights and reader):
                found[product, name] = math.hypot(found[product, name], found[str(reader), name])
    base = _base_error(probing)
    return {key: math.hypot(found[key], base) for key in keys}


def estimates(
    probing: Probing,
    formats: Formats,
    plans: Sequence[Plan],
    *,
    cancelled: Cancel,
    progress: Progress,
    probes: int = PROBES,
) -> Errors:
    """Return the error that each layer adds: from gradients where they tell, and else from a run.

    ``plans`` has each format throughout, with its ranges and any fits.
    """
    evaluator, totals = probing.evaluator, Estimates(probing.directions)
    layers, probes = evaluator.graph.layers, max(probes, _probes_for_few_samples(probing))
    for projections in probed(probing, plans, probes, cancelled, progress):
        totals.add(projections)
    found, errors = totals.errors(probing.samples / evaluator.samples), {}
    for position, (name, precision) in enumerate(formats.items()):
        too_large = set() if keeps_dtype(precision) else misfits(evaluator, precision.dtype, 1)
        for path in layers:
            errors[path, name] = math.inf if path in too_large else found.get((path, position), 0.0)
    if unknown := [key for key, error in errors.items() if math.isnan(error)]:
        base, known = _base_error(probing), dict(zip(formats, plans, strict=True))
        for key, error in _swept(probing, formats, unknown, cancelled, progress, known).items():
            errors[key] = math.sqrt(max(0, error * error - base * base))
    return errors


def _base_error(probing: Probing) -> float:
    """Return the error with no layer narrowed: not 0 if the reference is an export's original."""
    (error,) = probing.errors([probing.evaluator.reference_plan], never, lambda _done: None)
    return error


def _probes_for_few_samples(probing: Probing) -> int:
    evaluator = probing.evaluator
    samples = probing.samples if evaluator.has_samples else len(probing.states)
    size = sum(evaluator.output_size(port) for port in probing.objective.ports)
    return min(_DIRECTIONS // max(samples, 1), _SEED_VALUES // max(size, 1))


def _matters(evaluator: Evaluator, path: str, change: Precision) -> bool:
    operands = operands_of(evaluator.graph)
    return bool(
        not keeps_dtype(change)
        or (change.weights and path in operands.weighted)
        or (change.inputs and path in operands.counts)
    )


def _swept(
    probing: Probing,
    formats: Formats,
    keys: list[tuple[str, str]],
    cancelled: Cancel,
    progress: Progress,
    uniform: Mapping[str, Plan] = {},
) -> Errors:
    """Run the model for each layer and format. ``uniform`` plans lend their ranges and fits."""
    evaluator = probing.evaluator

    def alone(path: str, name: str) -> Plan:
        plan = probing.base.set(path, formats[name])
        plan = with_calibration(plan, uniform.get(name, plan).calibration)
        return evaluator.engine.calibrator.calibrated(plan)

    run = [(path, name) for path, name in keys if _matters(evaluator, path, formats[name])]
    found = probing.errors(
        itertools.starmap(alone, run), cancelled, lambda n: progress(n / len(run))
    )
    errors = dict.fromkeys(keys, _base_error(probing) if len(run) < len(keys) else 0.0)
    return errors | dict(zip(run, found, strict=True))
