"""``Explorer.search``: checking what the user asks for, and starting the search."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.fix import checked_headroom
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.result import SearchResult
from explorer.analysis.search.search import search as run_search
from explorer.analysis.search.trials import Report
from explorer.analysis.sensitivity.sensitivity import Formats, named_formats
from explorer.errors import InputError, PlanError, listing
from explorer.formats.floats import FLOAT32, FLOAT64
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.runtime.worker import Cancel
from explorer.targets.registry import target_named

MoreData = Callable[[Any, Any], Evaluator]  # The same model, on other inputs and labels.


@dataclass(frozen=True, kw_only=True)
class Request:
    formats: object
    budget: Budget
    pinned: frozenset[str]
    target: str | None = None
    validate: Any = None
    validate_labels: Any = None
    headroom: float = 2


def least_bytes(evaluator: Evaluator, plan: Plan, request: Request) -> int:
    """Return the parameter bytes of the smallest plan that a search may choose."""
    choices = _choices([evaluator], plan, request, _formats(evaluator, request))
    sizes = ([option.bytes for option in group.options] for group in choices.groups)
    smallest = choices.plan([each.index(min(each)) for each in sizes])
    return choices.bytes(smallest)


def search(
    evaluator: Evaluator,
    plan: Plan,
    request: Request,
    more_data: MoreData,
    cancelled: Cancel,
    report: Report,
) -> SearchResult:
    """Pinned layers keep what they have in ``plan``."""
    request.budget.check_searchable()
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
    return run_search(evaluators, choices, formats, request.budget, cancelled, report)


def _check_measurable(evaluator: Evaluator, budget: Budget, labels: str) -> None:
    reference = evaluator.run(evaluator.reference_plan)
    if math.isnan(reference.drift):
        raise InputError(evaluator.diagnostics.coverage.blank_note())
    budget.check_measurable(reference, labels)


def _formats(evaluator: Evaluator, request: Request) -> Formats:
    formats = named_formats(request.formats)
    held = {precision.dtype for precision in evaluator.reference_plan.values()}
    if held == {FLOAT64} and any(each.dtype is FLOAT32 for each in evaluator.graph.plan.values()):
        return named_formats(FLOAT32) | formats  # No layer must grow to stay as it is.
    return formats


def _choices(
    evaluators: Sequence[Evaluator], plan: Plan, request: Request, formats: Formats
) -> Choices:
    graph, pinned = evaluators[0].graph, request.pinned
    target = None if request.target is None else target_named(request.target)

    def allowed(path: str, precision: Precision) -> bool:
        return target is None or not target.objection(graph, path, precision)

    headroom = checked_headroom(request.headroom)
    choices = Choices(evaluators, formats, plan, pinned, headroom, allowed)
    if beyond := [path for path in plan if not allowed(path, choices.base[path])]:
        remedy = "Change or unpin them" if pinned.issuperset(beyond) else "Choose another target"
        raise PlanError(
            f"The target {request.target!r} cannot hold {listing(beyond, 3)} in "
            f"{choices.base[beyond[0]]}. {remedy}."
        )
    return choices
