"""A plan's drift, or a language model's KL divergence, before it is run."""

import functools
import math
from collections.abc import Mapping

from explorer.analysis.result import Result
from explorer.analysis.sensitivity.sensitivity import name_of
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision, narrow_fields


@functools.cache
def parts_of(precision: Precision, reference: Precision) -> dict[str, Precision]:
    """Return each way in which a Precision leaves the reference's, by its name as a sensitivity."""
    parts = [] if precision.dtype is reference.dtype else [Precision(precision.dtype)]
    parts += [Precision(None, **{field: fmt}) for field, fmt in narrow_fields(precision).items()]  # type: ignore[arg-type]
    return {name_of(part): part for part in parts}


def forecast(
    graph: Graph,
    sensitivities: Mapping[tuple[str, str], float],
    plan: Plan,
    *,
    reference: Result,
    latest: Result,
) -> float | None:
    """Take the layers' errors to be independent. None if a format has no sensitivity.

    The layers that are as in ``latest`` keep their share of the error that it measured.
    """
    is_kl = reference.kl_p99 is not None  # Divergences add up as they are, and drifts as squares.

    def additive(value: float) -> float:
        return value if is_kl else value * value  # `**` raises where this gives infinity.

    floor, measured = (
        additive((each.kl_divergence or 0) if is_kl else each.drift) for each in (reference, latest)
    )
    operands = operands_of(graph)

    def errors(of: Plan) -> dict[str, float]:
        return {
            path: sum(
                max(additive(sensitivities.get((path, name), math.nan)) - floor, 0)
                for name in parts_of(operands.effective(path, precision), reference.plan[path])
            )
            for path, precision in of.items()
        }

    before, after = errors(latest.plan), errors(plan)
    expected = sum(before.values())
    is_informative = 0 < expected < math.inf and math.isfinite(measured)
    correction = max(measured - floor, 0) / expected if is_informative else 1
    total = sum(
        error * (correction if plan[path] == latest.plan[path] else 1)
        for path, error in after.items()
    )
    return None if math.isnan(total) else (floor + total) ** (1 if is_kl else 0.5)
