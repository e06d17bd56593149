"""A refined plan's balancing factors and inputs' ranges, as a checkpoint holds them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from explorer.formats.balance import FACTOR_DTYPE, Balance
from explorer.formats.layout import QuantLayout
from explorer.formats.presets import find_quant_format
from explorer.formats.quantized import QuantFormat
from explorer.graph.graph import Graph
from explorer.graph.operands import Place
from explorer.graph.weight_uses import uses_of
from explorer.plan.calibration import METHODS
from explorer.quantize.fit import Fit
from explorer.runtime.compile import compile_formats

Names = Mapping[bytes, str]  # The tensor that holds each set of factors.
Tensors = Mapping[str, np.ndarray]


def balance_to_json(balance: Balance, names: Names) -> dict[str, Any]:
    return {"factors": names[balance.content], "axis": balance.axis, "groups": balance.groups}


def balance_from_json(entry: Any, factors: Tensors) -> Balance | None:
    if entry is None:
        return None
    values, axis, groups = factors[entry["factors"]], entry["axis"], entry["groups"]
    is_usable = values.dtype == FACTOR_DTYPE and ((values > 0) & np.isfinite(values)).all()
    if not is_usable or type(axis) is not int or type(groups) is not int or groups < 1:
        raise ValueError(f"{entry['factors']} is no set of balancing factors")
    return Balance.of(values, axis, groups)


def fits_to_json(fits: Sequence[Fit], names: Names) -> list[dict[str, Any]]:
    def layout(each: QuantLayout) -> dict[str, Any]:
        balance = each.balance and balance_to_json(each.balance, names)
        return {"axes": each.axes, "range": each.range, "low": each.low, "balance": balance}

    return [
        {
            "weight": fit.name,
            "layers": fit.layers,
            "methods": fit.methods,
            "operands": [
                {"node": node, "slot": slot, "format": fmt and fmt.name}
                | ({"input": layout(fit.inputs[node, slot])} if (node, slot) in fit.inputs else {})
                for (node, slot), fmt in fit.formats.items()
            ],
        }
        for fit in fits
    ]


def fits_from_json(entries: Any, factors: Tensors, graph: Graph) -> list[Fit]:
    """Rebuild the fits. Inconsistent ones raise ValueError, KeyError or TypeError."""
    fits, steps = [], compile_formats(graph, graph.plan).steps if entries else ()
    for entry in entries:
        formats: dict[tuple[int, int], QuantFormat | None] = {}
        inputs = {}
        for operand in entry["operands"]:
            place, fmt = (operand["node"], operand["slot"]), find_quant_format(operand["format"])
            if place[0] not in range(len(graph.nodes)) or type(place[0]) is not int:
                raise ValueError(f"the fit of {entry['weight']} names no node")
            is_weight = graph.nodes[place[0]].inputs[place[1] :][:1] == (entry["weight"],)
            formats[place] = fmt = fmt if fmt is None or is_weight else fmt.for_inputs
            plain = steps[place[0]].narrows.get(place[1])
            if fmt != (plain and plain.format) or (fmt is None) != (operand["format"] is None):
                raise ValueError(
                    f"the fit of {entry['weight']} is for other formats than the plan's"
                )
            if plain and "input" in operand:
                inputs[place] = layout = _layout(plain.format, operand["input"], factors)
                if layout.axes != plain.axes or not _suits(graph, entry["weight"], place, layout):
                    raise ValueError(f"the fit of {entry['weight']} does not suit its input")
        methods = tuple(each for each in METHODS if each in entry["methods"])
        if not (methods and formats):
            raise ValueError(f"the fit of {entry['weight']} is empty")
        layers = tuple(map(str, entry["layers"]))
        fits.append(Fit("", entry["weight"], "", formats, layers, methods, inputs=inputs))
    return fits


def _suits(graph: Graph, name: str, place: Place, layout: QuantLayout) -> bool:
    """Whether a fitted layout is for the activation that meets this weight at this place."""
    uses = (use for use in uses_of(graph).of.get(name, ()) if (use.node, use.slot) == place)
    if not (use := next(uses, None)):
        return False
    shape, balance = graph.weights[name].shape, layout.balance
    channels = shape[0] if use.summed_first else shape[1] * use.groups
    return not balance or (balance.axis, balance.groups, balance.factors.size) == (
        use.axis,
        1,
        channels,
    )


def _layout(fmt: QuantFormat, entry: Any, factors: Tensors) -> QuantLayout:
    high, low = None if entry["range"] is None else float(entry["range"]), float(entry["low"])
    if (high is None) == fmt.is_static or not -math.inf < low <= 0 <= (high or 0) < math.inf:
        raise ValueError(f"an input has the range {low} to {high}")
    balance = balance_from_json(entry["balance"], factors)
    return QuantLayout(fmt, tuple(map(int, entry["axes"])), high, low, balance)
