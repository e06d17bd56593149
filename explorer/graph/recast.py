"""The model as it is deployed: its weights really stored in the formats of a plan."""

from dataclasses import replace

import numpy as np

from explorer.devices import CPU
from explorer.formats.floats import FloatFormat, format_of
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan


def recast(graph: Graph, plan: Plan) -> Graph:
    """Return a graph whose loaded plan is ``plan``."""
    nodes = tuple(
        node
        if node.layer is None or node.layer in plan.upcasts
        else replace(node, dtype=plan[node.layer].dtype)
        for node in graph.nodes
    )
    return replace(graph, nodes=nodes, plan=plan)


def lossy_formats(graph: Graph) -> list[str]:
    """Name the formats below float32 in which a graph's weights were loaded."""
    formats = {format_of(array.dtype) for array in graph.weights.values()}
    names = {fmt.name for fmt in formats if fmt and fmt.bits < 32}
    names |= {each.name for _, each in graph.prequantized}
    return sorted(names - {"float32", "float64"})


def is_quantised(graph: Graph) -> bool:
    """Whether another tool has turned some weights into codes."""
    integer_ops = ("QLinearConv", "QLinearMatMul")
    return bool(roles_of(graph).codes) or any(node.op in integer_ops for node in graph.nodes)


def stored_as(graph: Graph, name: str, fmt: FloatFormat) -> np.ndarray:
    """Round once and saturate, exactly as a run does. The cast that follows loses nothing."""
    array: np.ndarray = graph.prequantized.get((name, fmt), graph.stored[name])
    if array.dtype == fmt.dtype and fmt.is_native:
        return array
    with np.errstate(invalid="ignore"):
        return np.asarray(CPU.round(array, fmt, saturate=True), fmt.dtype)
