"""Giving a Block's layers the dtypes of a Plan."""

import re
from typing import TYPE_CHECKING

from explorer.errors import PlanError, listing
from explorer.formats.floats import FLOAT32, FloatFormat, widest
from explorer.gluon.blocks.scope import Pins
from explorer.gluon.parameters.parameter import Parameter
from explorer.graph.naming import join
from explorer.ops import find_operator
from explorer.plan.patterns import containers_of, covers, unknown_layer
from explorer.plan.plan import Plan
from explorer.plan.precision import is_plain

if TYPE_CHECKING:
    from explorer.gluon.blocks.block import Block


def cast_parameter(parameter: Parameter, fmt: FloatFormat) -> None:
    """Give a parameter the format that it has in a layer of ``fmt``."""
    parameter.cast(widest((fmt, FLOAT32)) if parameter._at_least_float32 else fmt)


def apply_plan(root: "Block", plan: Plan) -> None:
    """A parameter that layers of several formats share takes one that holds them all."""
    if emulated := [path for path, precision in plan.items() if not is_plain(precision)]:
        raise PlanError(
            f"A Block holds float64, float32, float16 and bfloat16, but the plan gives "
            f"{plan[emulated[0]]} to {listing(emulated, 3)}. Run it with explorer.load."
        )
    layers = _layers(root)
    if strays := _strays(layers, plan):
        raise unknown_layer([path for path in layers if path], strays[0])
    everywhere = Pins(plan, "", is_leaf=False)
    wanted: dict[Parameter, list[FloatFormat]] = {}
    for path, parameters in layers.items():
        # A container's own parameters belong to the operators that sit directly in it.
        own = [key for key in plan if _operator_container(key) == path and key not in layers]
        formats = [fmt for key in own or [path] if (fmt := everywhere.format_at(key))]
        for parameter in parameters:
            wanted.setdefault(parameter, []).extend(formats)
    root.collect_params()  # So that a warning can give the structural name.
    for parameter, formats in wanted.items():
        if formats:
            cast_parameter(parameter, widest(formats))
    pin(root, plan)


def plan_fits(root: "Block", plan: Plan) -> bool:
    return not _strays(_layers(root), plan)


def pin(root: "Block", plan: Plan | None) -> None:
    """Make each operator compute in the plan's dtype, or with None follow its inputs again."""
    for path, block in reversed(list(root._blocks())):
        block._pins = None if plan is None else Pins(plan, path, is_leaf=not block._children)
        for parameter in block._own_parameters().values():
            parameter._follows_plan = plan is not None
        if plan is not None:
            block._on_cast(None)


def _layers(root: "Block") -> dict[str, list[Parameter]]:
    return {
        join(path, inner) if inner else path: parameters
        for path, block in root._blocks()
        for inner, parameters in block._layers().items()
    }


def _strays(layers: dict[str, list[Parameter]], plan: Plan) -> list[str]:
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
