"""What PyTorch assumed about sizes while it traced a module. Its ONNX exporter drops that."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from explorer.importers.data.size_conditions import holds

Axes = list[list[int | str]]  # For each input, each axis's size or symbol.


def assumptions(
    program: torch.export.ExportedProgram, shapes: Sequence[Sequence[int]]
) -> tuple[Axes, list[str]]:
    """Return the inputs' axes, and the conditions on their symbols. ``shapes`` were traced."""
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    environment = inputs[0].fake_mode.shape_env
    ranges = environment.var_to_range
    pinned = {symbol: r.lower for symbol, r in ranges.items() if r.lower == r.upper}

    def settled(expression: Any) -> Any:
        return environment.replace(sympy.sympify(expression)).xreplace(pinned)

    guards = [guard.expr for guard in environment.guards]
    guards += [
        each.expr for group in environment.deferred_runtime_asserts.values() for each in group
    ]
    guards = [settled(guard) for guard in guards]
    axes: Axes = []
    sizes: dict[str, int] = {}
    for x, shape in zip(inputs, shapes, strict=True):
        axes.append([])
        for size, traced in zip(x.shape, shape, strict=True):
            symbol = settled(size.node.expr if isinstance(size, torch.SymInt) else size)
            if not symbol.is_Atom:  # It follows from other sizes.
                formula, symbol = symbol, sympy.Symbol(f"s{10_000 + len(sizes)}")
                guards.append(sympy.Eq(symbol, formula))
            elif symbol in ranges:
                lower, upper = ranges[symbol].lower, ranges[symbol].upper
                guards += [sympy.Ge(symbol, lower, evaluate=False)] if lower > 1 else []
                guards += [symbol <= upper] if upper < 2**62 else []
            if symbol.is_Symbol:
                sizes[symbol.name] = traced
            axes[-1].append(symbol.name if symbol.is_Symbol else traced)

    conditions = []
    for guard in guards:
        symbols = sorted(symbol.name for symbol in guard.free_symbols)
        is_implied = isinstance(guard, sympy.Or) and not set(guard.args).isdisjoint(guards)
        # The other symbols are sizes that depend on values, which no branch can have read.
        if symbols and sizes.keys() >= set(symbols) and not is_implied:
            text = _printed(guard)
            conditions += [text] if holds(text, sizes) else [f"{s} == {sizes[s]}" for s in symbols]
    return axes, list(dict.fromkeys(conditions))


def _printed(guard: Any) -> str:
    """Return a guard as Python, and the commonest ones in their simplest form."""
    symbol = next(iter(guard.free_symbols))
    if len(guard.free_symbols) == 1:
        difference = guard.lhs - guard.rhs if isinstance(guard, sympy.Rel) else guard
        if isinstance(guard, sympy.Ne) and (difference / (symbol - 1)).cancel().is_Number:
            return f"{symbol} != 1"
        if isinstance(guard, sympy.Ge) and guard.args == (symbol, 2):
            return f"{symbol} != 1"
        if isinstance(guard, sympy.Eq) and symbol in guard.args:
            other = difference + symbol if guard.rhs == symbol else guard.rhs
            if other.func.__name__ == "Min" and other.args[1:] == (symbol,):
                return f"{symbol} <= {other.args[0]}"
    text = PythonPrinter().doprint(guard).replace("torch.sym_float", "float")
    return f"({text})" if " or " in text else text
