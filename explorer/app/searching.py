"""``Explorer.search``: checking what the user asks for, and starting the search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import checked_headroom
from explorer.analysis.refinement.refiner import Refiner
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.preparing import Preparer
from explorer.analysis.search.result import SearchResult
from explorer.analysis.search.search import Search, objective_for
from explorer.analysis.search.split import split
from explorer.analysis.search.timing import Timer
from explorer.analysis.search.trials import Report
from explorer.analysis.sensitivity.sensitivity import Formats, named_formats
from explorer.errors import InputError, PlanError, listing
from explorer.formats.floats import FLOAT32, FLOAT64
from explorer.graph.graph import Graph
from explorer.plan.plan import Plan, with_target
from explorer.plan.precision import Precision, changed, keeps_dtype
from explorer.runtime.worker import Cancel
from explorer.targets.base import Target
from explorer.targets.registry import formats_of, target_named

MoreData = Callable[[Any, Any], Evaluator]  # The same model, on other inputs and labels.


@dataclass(frozen=True, kw_only=True)
class Request:
    formats: object
    budget: Budget
    pinned: frozenset[str]
    minimize: str = "bytes"
    target: str | None = None
    validate: Any = None
    validate_labels: Any = None
    headroom: float = 2
    refine: bool = False
    overhead: int = 0  # Bytes of the target's file that count towards `max_bytes` too.


def least_bytes(evaluator: Evaluator, plan: Plan, request: Request) -> int:
    """Return the parameter bytes of the smallest plan that a search may choose."""
    choices = _choices([evaluator], plan, request, _formats(evaluator, request))
    sizes = ([option.bytes for option in group.options] for group in choices.groups)
    smallest = choices.plan([each.index(min(each)) for each in sizes])
    return choices.bytes(smallest) + request.overhead


def search(
    evaluator: Evaluator,
    plan: Plan,
    request: Request,
    more_data: MoreData,
    refiner: Refiner,
    cancelled: Cancel,
    report: Report,
) -> SearchResult:
    """Pinned layers keep what they have in ``plan``."""
    request.budget.check_searchable()
    if not isinstance(request.refine, bool):
        raise InputError(f"refine must be True or False, not {request.refine!r}.")
    target = None if request.target is None else target_named(request.target)
    by_time = _is_by_time(request, target)
    formats = _formats(evaluator, request)
    _check_measurable(evaluator, request.budget, "labels= to load")
    evaluators = [evaluator]
    if request.validate is not None:
        report("the reference on the validation data")
        try:
            evaluators.append(more_data(request.validate, request.validate_labels))
            _check_measurable(evaluators[1], request.budget, "validate_labels=")
        except InputError as error:
            raise InputError(f"In the validation data: {error}") from error
    elif request.validate_labels is not None:
        raise InputError(
            "validate_labels were given without validate, the inputs of which they are."
        )
    choices = _choices(evaluators, plan, request, formats)
    if request.refine:
        evaluators = [each.unfitted for each in evaluators]
    needs_ranges = any(
        each.inputs and each.inputs.is_static
        for each in (*formats.values(), *choices.base.values())
    )
    parts = split(evaluators, evaluator.engine.calibrator.batches if needs_ranges else ())
    prepared = Preparer(evaluator, parts, refiner if request.refine else None, cancelled, report)
    objective = objective_for(evaluators[0], request.budget)
    given = evaluators, choices, formats, request.budget, objective, parts, prepared
    timer = Timer(evaluator, target, prepared) if target and target.can_time else None
    return Search(*given, cancelled, report, timer, by_time, request.overhead).run()


def _is_by_time(request: Request, target: Target | None) -> bool:
    if request.minimize not in ("bytes", "time"):
        raise InputError(f"minimize must be 'bytes' or 'time', not {request.minimize!r}.")
    if request.minimize == "bytes":
        return False
    if request.budget.max_bytes is not None:
        raise InputError(
            "minimize='time' needs a budget of error, such as max_drift, not max_bytes."
        )
    if not (target and target.can_time):
        raise InputError(
            "minimize='time' measures plans in a runtime. It needs the target 'onnxruntime', and "
            "ONNX Runtime installed."
        )
    return True


def _check_measurable(evaluator: Evaluator, budget: Budget, labels: str) -> None:
    reference = evaluator.run(evaluator.reference_plan)
    if math.isnan(reference.drift):
        raise InputError(evaluator.diagnostics.coverage.blank_note())
    budget.check_measurable(reference, labels)


def _formats(evaluator: Evaluator, request: Request) -> Formats:
    given = request.formats
    formats = _paired(named_formats(formats_of(request.target) if given is None else given))
    held = {precision.dtype for precision in evaluator.reference_plan.values()}
    if held == {FLOAT64} and any(each.dtype is FLOAT32 for each in evaluator.graph.plan.values()):
        return {**named_formats(FLOAT32), **formats}  # No layer must grow to stay as it is.
    return formats


def _paired(formats: Formats) -> Formats:
    """Join formats for inputs alone to each format for weights. Alone they save no bytes."""
    inputs = [x for x in formats.values() if keeps_dtype(x) and not x.weights]
    weights = [x for x in formats.values() if keeps_dtype(x) and not x.inputs]
    if not (inputs and weights):
        return formats
    others = [each for each in formats.values() if each not in (*inputs, *weights)]
    return named_formats([*others, *(changed(w, x) for w in weights for x in inputs)])


def _choices(
    evaluators: Sequence[Evaluator], plan: Plan, request: Request, formats: Formats
) -> Choices:
    graph, pinned = evaluators[0].graph, request.pinned
    target = None if request.target is None else target_named(request.target)

    def allowed(path: str, precision: Precision) -> bool:
        return target is None or not target.objection(graph, path, precision)

    # Unless the user names formats, no layer gets one that its runtime would be slow with.
    is_default = formats.keys() == named_formats(formats_of(request.target)).keys()

    widest, fused = None, target.fused_layers(graph) if target else ()
    if target and target.has_one_dtype:
        plan, pinned, widest = _keeping_dtypes(graph, plan, pinned, formats, target)

    def offered(path: str, precision: Precision) -> bool:
        is_slow = target and is_default and not target.is_quick(graph, path, precision)
        return allowed(path, precision) and not is_slow

    headroom, start = checked_headroom(request.headroom), with_target(plan, request.target)
    choices = Choices(evaluators, formats, start, pinned, headroom, offered, fused, widest)
    if beyond := [path for path in plan if not allowed(path, choices.base[path])]:
        remedy = "Change or unpin them" if pinned.issuperset(beyond) else "Choose another target"
        raise PlanError(
            f"The target {request.target!r} cannot hold {listing(beyond, 3)} in "
            f"{choices.base[beyond[0]]}. {remedy}."
        )
    return choices


def _keeping_dtypes(
    graph: Graph, plan: Plan, pinned: frozenset[str], formats: Formats, target: Target
) -> tuple[Plan, frozenset[str], Precision | None]:
    """Return the plan to start from, the layers that stay so, and the others' dtype."""
    if dtypes := [name for name, each in formats.items() if not keeps_dtype(each)]:
        raise PlanError(
            f"The target {target.name!r} has one dtype for the whole model, so a search cannot "
            f'choose {dtypes[0]} by layer. Give it to all layers first, with ex.set("*", ...).'
        )
    plain = {path: plan[path].dtype for path in plan}
    if reasons := target.conflicts(graph, Plan(plain)):
        raise target.refusal(reasons)
    start = plan.updated(Plan({p: plain[p] for p in plan if p not in pinned}, upcasts=plan.upcasts))
    free = [path for path in target.narrowable(graph) if path not in pinned]
    return start, frozenset(plan).difference(free), Precision(plain[free[0]]) if free else None
