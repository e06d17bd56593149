"""A plan's drift before it is run, from the sensitivities of its layers."""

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

    The layers that are as in ``latest`` keep their share of the drift that it measured.
    """
    operands, floor = operands_of(graph), _square(reference.drift)

    def errors(of: Plan) -> dict[str, float]:
        return {
            path: sum(
                max(_square(sensitivities.get((path, name), math.nan)) - floor, 0)
                for name in parts_of(operands.effective(path, precision), reference.plan[path])
            )
            for path, precision in of.items()
        }

    before, after = errors(latest.plan), errors(plan)
    expected = sum(before.values())
    is_informative = 0 < expected < math.inf and math.isfinite(latest.drift)
    correction = max(_square(latest.drift) - floor, 0) / expected if is_informative else 1
    total = sum(
        error * (correction if plan[path] == latest.plan[path] else 1)
        for path, error in after.items()
    )
    return None if math.isnan(total) else math.sqrt(floor + total)


def _square(value: float) -> float:
    return value * value  # `**` raises where this gives infinity.
