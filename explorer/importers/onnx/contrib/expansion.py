"""The table of expansions, and what one writes its nodes with."""

import inspect
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from explorer.errors import UnsupportedError
from explorer.graph.builder import GraphBuilder, unsupported
from explorer.importers.onnx.ranks import Ranks
from explorer.importers.onnx.structure import Operation
from explorer.importers.onnx.tensors import CODES
from explorer.ops import OPSET
from explorer.ops.registry import call_objection

# It takes an Expander, the inputs, and the attributes as keywords. An input that is annotated
# `str` is required. It returns the outputs, with None for one that it does not compute.
Expansion = Callable[..., str | Sequence[str | None]]
_Function = TypeVar("_Function", bound=Expansion)
EXPANSIONS: dict[tuple[str, str], Expansion] = {}  # By domain and operator.


def expands(*ops: str, domain: str = "com.microsoft") -> Callable[[_Function], _Function]:
    def register(expansion: _Function) -> _Function:
        EXPANSIONS.update({(domain, op): expansion for op in ops})
        return expansion

    return register


def misfit(call: Operation) -> str | None:
    """Say why a node does not fit its expansion's inputs and attributes, if it does not."""
    expansion = EXPANSIONS[call.domain, call.op]
    if call.bodies or not any(call.outputs):
        return "with a graph" if call.bodies else "without outputs"
    parameters = list(inspect.signature(expansion).parameters.values())[1:]
    for name, parameter in zip(call.inputs, parameters, strict=False):
        is_input = parameter.kind is not parameter.KEYWORD_ONLY
        if is_input and not name and parameter.annotation is str:
            return f"without {parameter.name}"
    attributes = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    if inputs := call.attributes.keys() & {each.name for each in parameters} - attributes:
        return f"with the attribute {min(inputs)!r}"
    return call_objection(expansion, 1 + len(call.inputs), tuple(call.attributes))


class Expander:
    """Adds the nodes that stand for one node of a file."""

    def __init__(self, builder: GraphBuilder, call: Operation, ranks: Ranks) -> None:
        self.op, self.dtype, self.ranks = call.op, builder.dtype, ranks
        self._builder, self._call = builder, call
        self._names = (f"{max(call.outputs)}%{number}" for number in itertools.count())

    def expand(self, attributes: Mapping[str, Any], used: Container[str]) -> None:
        call = self._call
        inputs = (name or None for name in call.inputs)
        made = EXPANSIONS[call.domain, call.op](self, *inputs, **attributes)
        results = dict(enumerate([made] if isinstance(made, str) else made))
        for index, name in enumerate(call.outputs):
            if name and (result := results.get(index)):
                self._builder.add("Identity", [result], [name], {})
                self.ranks.pass_on(result, name)
            elif name in used:
                raise self.refusal(f"with its output {index + 1}, {name!r}")

    def refusal(self, form: str) -> UnsupportedError:
        return unsupported([f"{'.'.join(filter(None, (self._call.domain, self.op)))} {form}"])

    def refuse_any(self, **given: object) -> None:
        """Refuse the first of these inputs or attributes that is present and not zero."""
        for name, value in given.items():
            if value:
                raise self.refusal(f"with {name}")

    def emit(self, op: str, *inputs: str | None, **attributes: Any) -> str:
        return self.emit_all(op, 1, *inputs, **attributes)[0]

    def emit_all(
        self, op: str, count: int, *inputs: str | None, opset: int = OPSET, **attributes: Any
    ) -> list[str]:
        names, outputs = [x or "" for x in inputs], list(itertools.islice(self._names, count))
        while not names[-1]:
            names.pop()
        self._builder.add(op, names, outputs, attributes, opset)
        return outputs

    def constant(self, value: np.ndarray) -> str:
        return self._builder.constant(value)

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: float, like: str) -> str:
        return self.constant(np.array(value, self.dtype(like)))

    def cast(self, x: str, dtype: np.dtype[Any] | type) -> str:
        return x if self.dtype(x) == dtype else self.emit("Cast", x, to=CODES[np.dtype(dtype)])

    def plus(self, x: str, other: str | None) -> str:
        return self.emit("Add", x, other) if other else x

    def times(self, x: str, factor: float) -> str:
        return x if factor == 1 else self.emit("Mul", x, self.scalar(factor, x))

    def reshaped(self, x: str, *sizes: int) -> str:
        return self.emit("Reshape", x, self.integers(*sizes))

    def regrouped(self, x: str, dropped: int, *sizes: int) -> str:
        """Reshape the last ``dropped`` axes, however many come before them."""
        leading = self.emit("Shape", x, end=-dropped)
        return self.emit("Reshape", x, self.emit("Concat", leading, self.integers(*sizes), axis=0))

    def length(self, x: str, axis: int) -> str:
        """Return an axis's length, as a vector of one value."""
        return self.emit("Gather", self.emit("Shape", x), self.integers(axis))

    def positions(self, x: str, axis: int) -> str:
        """Return 0, 1, 2 and so on, for the length of an axis."""
        count = self.emit("Squeeze", self.length(x, axis))
        return self.emit("Range", self.scalar(0, count), count, self.scalar(1, count))

    def shortened(self, x: str, length: str) -> str:
        """Keep the start of the last axis."""
        return self.emit("Slice", x, self.integers(0), length, self.integers(-1))
