"""Giving a Block's parameters the dtypes of a Plan."""

import re

from explorer.errors import PlanError, listing
from explorer.formats.floats import FLOAT32, FloatFormat, widest
from explorer.gluon.parameters.parameter import Parameter
from explorer.gluon.scope import BlockPlan
from explorer.ops import find_operator
from explorer.plan.patterns import containers_of, covers, unknown_layer
from explorer.plan.plan import Plan
from explorer.plan.precision import is_plain


def cast_parameter(parameter: Parameter, fmt: FloatFormat) -> None:
    """Give a parameter the format that it has in a layer of ``fmt``."""
    parameter.cast(widest((fmt, FLOAT32)) if parameter._at_least_float32 else fmt)


def cast_to_plan(layers: dict[str, list[Parameter]], plan: Plan) -> None:
    """Cast each layer's parameters. One that several share takes a format that holds them all."""
    if emulated := [path for path, precision in plan.items() if not is_plain(precision)]:
        raise PlanError(
            f"A Block holds float64, float32, float16 and bfloat16, but the plan gives "
            f"{plan[emulated[0]]} to {listing(emulated, 3)}. Run it with explorer.load."
        )
    if unknown := unknown_entries(layers, plan):
        raise unknown_layer([path for path in layers if path], unknown[0])
    everywhere = BlockPlan(plan, "", is_leaf=False)
    wanted: dict[Parameter, list[FloatFormat]] = {}
    for path, parameters in layers.items():
        # A container's own parameters belong to the operators that sit directly in it.
        own = [key for key in plan if _operator_container(key) == path and key not in layers]
        formats = [fmt for key in own or [path] if (fmt := everywhere.format_at(key))]
        for parameter in parameters:
            wanted.setdefault(parameter, []).extend(formats)
    for parameter, formats in wanted.items():
        if formats:
            cast_parameter(parameter, widest(formats))


def unknown_entries(layers: dict[str, list[Parameter]], plan: Plan) -> list[str]:
    """Return the entries of a plan that name no Block, and no operator in one."""
    paths = {*layers, *(container for path in layers for container in containers_of(path))}
    return [
        pattern
        for pattern in plan
        if pattern not in paths
        and _operator_container(pattern.replace("*", "")) not in paths
        and not any(covers(pattern, path) for path in paths)
    ]


def _operator_container(path: str) -> str | None:
    """Return ``block.1`` for ``block.1.Add_2``, and None for a path that names no operator."""
    container, _, name = path.rpartition(".")
    return container if find_operator(re.sub(r"_\d+$", "", name)) else None
