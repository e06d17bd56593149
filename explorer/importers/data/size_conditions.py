"""The sizes for which a traced graph holds, since a trace keeps one side of each branch.

The condition is among the graph's constants, so every export keeps it. Batches are checked against
axes such as ``"sequence where sequence >= 5"``, which is also how earlier exports hold it.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.graph.graph import Graph, Port

SYMBOL = re.compile(r"\bs\d+\b")  # As PyTorch's exporter names a size.
_WHERE, _CONDITION = " where ", "%size_condition"
_FUNCTIONS: dict[object, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: all,
    ast.Or: any,
    **{function.__name__: function for function in (min, max, abs, float)},
    **{f"math.{function.__name__}": function for function in (math.floor, math.ceil, math.trunc)},
}


def with_condition(graph: Graph, condition: str) -> Graph:
    """Mark a graph as traced. Axes of one name must then be equal, even without a condition."""
    if not any(isinstance(axis, str) for port in graph.inputs for axis in port.shape or ()):
        return graph
    text = np.frombuffer((condition or "True").encode(), np.uint8)
    return replace(graph, constants={**graph.constants, _CONDITION: text})


def traced_inputs(graph: Graph) -> Sequence[Port]:
    """Return the inputs to check batches against: each free axis has the trace's condition."""
    if _CONDITION not in graph.constants:
        return graph.inputs
    condition = graph.constants[_CONDITION].tobytes().decode(errors="replace")

    def marked(port: Port) -> Port:
        axes = [f"{a}{_WHERE}{condition}" if isinstance(a, str) else a for a in port.shape or ()]
        return replace(port, shape=tuple(axes)) if axes else port

    return [marked(port) for port in graph.inputs]


def sizes_of(arrays: Mapping[str, np.ndarray], ports: Sequence[Port]) -> dict[str, int]:
    return {symbol: arrays[name].shape[axis] for symbol, name, axis in _symbols(ports)}


def holds(condition: str, sizes: Mapping[str, int]) -> bool | None:
    """Evaluate a condition, or return None if it is not arithmetic on these sizes."""
    try:
        return bool(_value(ast.parse(condition, mode="eval").body, sizes))
    except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
        return None
    except MemoryError:  # The parser's word for too much nesting.
        return None


def check_sizes(arrays: Mapping[str, np.ndarray], ports: Sequence[Port], where: str) -> None:
    """Refuse arrays of sizes for which the graph was not traced. Their ranks must be right."""
    sizes = sizes_of(arrays, ports)
    spelt = {symbol: f"{name}.shape[{axis}]" for symbol, name, axis in _symbols(ports)}
    broken = [
        f"{name}.shape[{axis}] == {spelt[symbol]}"
        for symbol, name, axis in _symbols(ports)
        if arrays[name].shape[axis] != sizes[symbol]
    ]
    broken += [
        re.sub(r"\w+", lambda word: spelt.get(word[0], word[0]), _broken_part(condition, sizes))
        for axis in {axis for port in ports for axis in port.shape or ()}
        if (condition := str(axis).partition(_WHERE)[2]) and holds(condition, sizes) is False
    ]
    if broken:
        shapes = ", ".join(f"{port.name} {arrays[port.name].shape}" for port in ports)
        raise InputError(
            f"The inputs{where} are {shapes}, but the model was traced for sizes where "
            f"{broken[0]}. For others, load the original module with inputs of those sizes."
        )


def axis_name(axis: object) -> str:
    """Return an axis's name without its condition."""
    return str(axis).partition(_WHERE)[0]


def _broken_part(condition: str, sizes: Mapping[str, int]) -> str:
    node = ast.parse(condition, mode="eval").body
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or) and len(condition) > 100:
        node = node.values[0]
    parts = node.values if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) else [node]
    return ast.unparse(next(part for part in parts if not _value(part, sizes)))


def _symbols(ports: Sequence[Port]) -> list[tuple[str, str, int]]:
    return [
        (symbol, port.name, axis)
        for port in ports
        for axis, size in enumerate(port.shape or ())
        if SYMBOL.fullmatch(symbol := axis_name(size)) or _WHERE in str(size)
    ]


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return sizes[name]
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _FUNCTIONS[type(op)](_value(left, sizes), _value(right, sizes))
        case ast.UnaryOp(sign, operand):
            return _FUNCTIONS[type(sign)](_value(operand, sizes))
        case ast.BoolOp(joint, parts):
            return _FUNCTIONS[type(joint)](_value(part, sizes) for part in parts)
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*(_value(each, sizes) for each in arguments))
    raise ValueError("not arithmetic")
