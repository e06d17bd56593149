"""Collecting ONNX nodes for one opset.

Operators are given in their newest form and with the types that the engine's rules allow. They
are written in the form that the opset has, with the Casts that its schemas ask for.
"""

import contextlib
import re
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from explorer.formats.floats import FLOAT32, FloatFormat, format_of, widest
from explorer.importers.onnx.tensors import CODES
from explorer.ops import find_operator
from explorer.targets.onnx import schemas
from explorer.targets.onnx.schemas import NEWEST, Dtype, Inexpressible, NeedsOpset

MICROSOFT = "com.microsoft"  # The domain of ONNX Runtime's own operators.
_FLOAT = np.dtype(np.float32)
# The input that older opsets have as an attribute. It is the last, and its slot is 1.
_ONCE_ATTRIBUTES = ("axes", "split")


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: Dtype
    array: np.ndarray | None = None  # If it is known.
    is_sequence: bool = False


class NodeEmitter:
    def __init__(self, opset: int, reserved: Iterable[str] = ()) -> None:
        self.opset = opset
        self.layer: str | None = None  # Names the nodes that are added next.
        self.stem = "value"  # Names their outputs.
        self.makers: dict[str, onnx.NodeProto] = {}  # Of each tensor so far.
        self._main: list[onnx.NodeProto] = []
        self._nodes = self._main  # Of the graph that is being written.
        self._literals: dict[Hashable, Value] = {}
        self._shared: ChainMap[Hashable, Value] = ChainMap()
        self._taken = {"", *reserved}
        self._repeats: Counter[str] = Counter()

    def emit(self, op: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.emit_all(op, 1, *inputs, **attributes)[0]

    def emit_all(
        self, op: str, count: int, *inputs: Value | None, **attributes: Any
    ) -> list[Value]:
        """Add a node and return its outputs: in float32 if the operator has no 16-bit form."""
        operator = find_operator(op)
        if operator is None or schemas.schema_of(op) is None:
            raise Inexpressible(op)
        if not schemas.has_modern_meaning(op, self.opset):
            self.require(operator.since)
        typed = self._typed(op, inputs)
        given = _dtypes(typed)
        # A schema may require an output that nothing reads, such as TopK's indices.
        slots = range(max(count, schemas.schema_of(op).min_output))
        dtypes = [operator.output_dtype(index, given, attributes) for index in slots]
        return self.add(op, typed, dtypes, attributes)[:count]

    def add(
        self,
        op: str,
        inputs: Sequence[Value | None],
        dtypes: Sequence[Dtype],
        attributes: Mapping[str, Any],
    ) -> list[Value]:
        """Add a node whose types are settled. Raises NeedsOpset if only a later one has it."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        for opset in range(self.opset, NEWEST + 1):
            operands, settings = _in_form_of(op, opset, inputs, attributes)
            reason = schemas.misfit(op, opset, _dtypes(operands), dtypes, settings)
            if reason is None:
                self.require(opset)
                break
        else:
            raise Inexpressible(reason)
        is_sequence = schemas.makes_sequence(op)
        outputs = [Value(self.name(self.stem), dtype, None, is_sequence) for dtype in dtypes]
        node = onnx.NodeProto(
            op_type=op, attribute=schemas.attribute_protos(op, self.opset, settings)
        )
        self._append(node, operands, outputs)
        return outputs

    def add_microsoft(
        self, op: str, inputs: Sequence[Value | None], dtype: Dtype, **attributes: int
    ) -> Value:
        """Add one of ONNX Runtime's own operators."""
        y, node = (
            Value(self.name(self.stem), dtype),
            onnx.helper.make_node(op, [], [], domain=MICROSOFT),
        )
        node.attribute.extend(onnx.helper.make_attribute(*each) for each in attributes.items())
        self._append(node, _without_absent_last(inputs), [y])
        return y

    def _append(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None], outputs: Sequence[Value]
    ) -> None:
        # Exporters name a node after its module like this, and importers read it so.
        node.name = self.name(f"/{self.layer}/{node.op_type}" if self.layer else node.op_type)
        node.input.extend(x.name if x else "" for x in inputs)
        node.output.extend(y.name for y in outputs)
        self.makers.update(dict.fromkeys(node.output, node))
        self._nodes.append(node)

    def require(self, opset: int) -> None:
        if opset > self.opset:
            raise NeedsOpset(opset)

    def constant(self, value: np.ndarray) -> Value:
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._literals:
            self._literals[key] = Value(self.name("literal"), value.dtype, value)
        return self._literals[key]

    def integers(self, *values: int) -> Value:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: float, dtype: Dtype | type) -> Value:
        with np.errstate(over="ignore"):
            return self.constant(np.array(value).astype(dtype))

    def cast(self, x: Value, dtype: Dtype | type) -> Value:
        """Convert a tensor, once for all its readers."""
        target = np.dtype(dtype)
        if x.dtype == target:
            return x
        return self.shared(
            (x, target), lambda: self.add("Cast", [x], [target], {"to": CODES[target]})[0]
        )

    def widened(self, x: Value) -> Value:
        """Return a tensor in the type in which the engine computes on it."""
        fmt = format_of(x.dtype)
        return self.cast(x, fmt.arithmetic) if fmt else x

    def shared(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Return what was made for ``key`` in this graph or one around it, or else make it."""
        if key not in self._shared:
            with self.naming(None, self.stem):
                self._shared[key] = make()
        return self._shared[key]

    @contextlib.contextmanager
    def naming(self, layer: str | None, stem: str) -> Iterator[None]:
        before, (self.layer, self.stem) = (self.layer, self.stem), (layer, stem)
        try:
            yield
        finally:
            self.layer, self.stem = before

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """Yield the list that receives the nodes of a branch or a body."""
        outer, self._nodes = self._nodes, []
        self._shared = self._shared.new_child()
        try:
            yield self._nodes
        finally:
            self._nodes, self._shared = outer, self._shared.parents

    @contextlib.contextmanager
    def in_main_graph(self) -> Iterator[None]:
        """Write before the If or the Loop that is open, if one is."""
        before = self._nodes, self._shared
        self._nodes, self._shared = self._main, ChainMap(self._shared.maps[-1])
        try:
            yield
        finally:
            self._nodes, self._shared = before

    def name(self, stem: str) -> str:
        # The importer names its own tensors with a leading %.
        unique = stem = re.sub("^%", "t", stem)
        while unique in self._taken:
            self._repeats[stem] += 1
            unique = f"{stem}_{self._repeats[stem]}"
        self._taken.add(unique)
        return unique

    def finish(self, wanted: Iterable[str]) -> list[onnx.NodeProto]:
        """Return the main graph's nodes that lead to some tensors, after the literals they read."""
        read, nodes = set(wanted), []
        for node in reversed(self._main):
            if not read.isdisjoint(node.output):
                nodes.append(node)
                read.update(name for each in nodes_of([node]) for name in each.input)
        with self.subgraph() as literals, self.naming(None, "literal"):
            for x in self._literals.values():
                if x.name in read:
                    self.add("Constant", [], [x.dtype], {"value": x.array})
                    literals[-1].output[0] = x.name
        return [*literals, *reversed(nodes)]

    def _typed(self, op: str, inputs: Sequence[Value | None]) -> list[Value | None]:
        """Widen floats until those that must agree do, and the schema takes them."""
        operator = find_operator(op)
        assert operator is not None
        floats = {slot: fmt for slot, x in enumerate(inputs) if x and (fmt := format_of(x.dtype))}
        if not all(
            schemas.allows(op, slot, fmt.dtype)
            for slot, fmt in floats.items()
            if operator.reads_values(slot)
        ):
            floats = {slot: widest((fmt, FLOAT32)) for slot, fmt in floats.items()}
        groups: dict[str, set[FloatFormat]] = {}
        for slot, fmt in floats.items():
            groups.setdefault(schemas.type_parameter(op, slot), set()).add(fmt)
        typed = list(inputs)
        for slot, x in enumerate(inputs):
            if x and slot in floats:
                dtype = widest(groups[schemas.type_parameter(op, slot)]).dtype
                # Scales and thresholds have only float32.
                if not schemas.allows(op, slot, dtype) and not operator.reads_values(slot):
                    dtype = _FLOAT
                typed[slot] = self.cast(x, dtype)
        return typed


def nodes_of(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g.node)


def _without_absent_last(inputs: Sequence[Value | None]) -> list[Value | None]:
    operands = list(inputs)
    while operands and operands[-1] is None:
        operands.pop()
    return operands


def _dtypes(values: Sequence[Value | None]) -> list[Dtype | None]:
    return [x.dtype if x else None for x in values]


def _in_form_of(
    op: str, opset: int, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> tuple[list[Value | None], dict[str, Any]]:
    operands = list(inputs) if op == "Loop" else _without_absent_last(inputs)
    settings = dict(attributes)
    schema = schemas.schema_of(op, opset)
    last = operands[1].array if schema and len(operands) == 2 and operands[1] else None
    if last is not None and last.size:
        for name in schema.attributes.keys() & _ONCE_ATTRIBUTES:
            if schemas.schema_of(op).inputs[-1].name == name:
                settings.pop("noop_with_empty_axes", None)
                return operands[:1], {**settings, name: last.ravel().tolist()}
    return operands, settings
