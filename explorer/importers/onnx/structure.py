"""An ONNX graph with its functions inlined, its names unique and its nodes in order.

It refers to the file's tensors without copying or serialising them, so their size is no limit.
"""

import graphlib
import heapq
from collections import ChainMap, Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from explorer.errors import ModelError, listing
from explorer.graph.graph import DEEPEST_REGION

_DEEPEST_CALL = 64  # Functions and subgraphs together.
_MOST_NODES = 1_000_000  # With every call inlined.

Opsets = Mapping[str, int]
Attributes = Mapping[str, onnx.AttributeProto]
_Key = tuple[str, str, str]  # A function's domain, name and overload.


@dataclass(eq=False)
class Operation:
    op: str
    domain: str  # "" for ONNX's own.
    opset: int
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, onnx.AttributeProto]
    bodies: dict[str, "Body"]
    label: onnx.NodeProto  # Has the name and the metadata from which its layer is named.

    def reads(self) -> set[str]:
        """Its inputs, and everything that its bodies read."""
        return {name for name in self.inputs if name}.union(
            *(body.reads() for body in self.bodies.values())
        )


@dataclass(eq=False)
class Body:
    inputs: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)
    outputs: list[tuple[str, onnx.ValueInfoProto]] = field(default_factory=list)
    initializers: dict[str, onnx.TensorProto] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)

    def reads(self) -> set[str]:
        return {name for name, _ in self.outputs}.union(*(o.reads() for o in self.operations))


def walk(operations: Iterable[Operation]) -> Iterator[Operation]:
    for operation in operations:
        yield operation
        for body in operation.bodies.values():
            yield from walk(body.operations)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]  # From the file's names to unique ones.
    opsets: Opsets
    arguments: Attributes = field(default_factory=dict)  # Of the function being inlined.
    call: onnx.NodeProto | None = None
    depth: int = 0  # Of subgraphs.


class Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._extents: dict[_Key, tuple[int, int]] = {}

    def main(self, held: Collection[str] = ()) -> Body:
        """Return the main graph, which may also read the tensors that ``held`` names."""
        self._taken.update(held)
        size, _ = self._extent(self._model.graph.node, ())
        if size > _MOST_NODES:
            raise ModelError(
                f"The model has {size:,} nodes with its functions inlined. The limit is "
                f"{_MOST_NODES:,}."
            )
        scope = _Scope(ChainMap({name: name for name in held}), opsets_of(self._model.opset_import))
        return self._body(self._model.graph, scope)

    def inline(
        self, function: onnx.FunctionProto, call: Operation, depth: int = 0
    ) -> list[Operation]:
        """Return the operations that a call stands for."""
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelError(f"The function {call.op} is called with too many inputs or outputs.")
        if call.bodies:
            raise ModelError(f"The function {call.op} takes a graph, which is not supported.")
        names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, call.inputs, strict=False))
        results = [pair for pair in zip(function.output, call.outputs, strict=False) if pair[1]]
        made = _made_by(function.node)
        for inner, outer in results:
            if inner in made:
                names.setdefault(inner, outer)
        stem = call.label.name or call.op
        names |= {name: self._unique(f"{stem}/{name}") for name in made if name not in names}
        scope = _Scope(
            ChainMap(names),
            {**opsets_of(self._model.opset_import), **opsets_of(function.opset_import)},
            {each.name: each for each in function.attribute_proto} | call.attributes,
            call.label,
            depth,
        )
        operations = self._operations(function.node, scope)
        for inner, outer in results:
            if (source := _find(inner, scope)) != outer:
                label = onnx.NodeProto(op_type="Identity")
                operations.append(Operation("Identity", "", 1, [source], [outer], {}, {}, label))
        return _in_order(operations)

    def _extent(self, nodes: Iterable[onnx.NodeProto], calls: tuple[str, ...]) -> tuple[int, int]:
        """Count nodes and levels without inlining, which could take for ever."""
        size = deepest = 0
        for node in nodes:
            inner = [
                self._extent(a.g.node, (*calls, "")) for a in node.attribute if a.HasField("g")
            ]
            if (key := _key(node)) in self._functions:
                if str(key) in calls:
                    raise ModelError(f"The function {node.op_type} calls itself, in a cycle.")
                if key not in self._extents and len(calls) <= _DEEPEST_CALL:
                    self._extents[key] = self._extent(self._functions[key].node, (*calls, str(key)))
                inner.append(self._extents.get(key, (0, 0)))
            size += 1 + sum(count for count, _ in inner)
            deepest = max([deepest, *(1 + levels for _, levels in inner)])
        if len(calls) + deepest > _DEEPEST_CALL:
            raise ModelError(f"The model's functions are nested more than {_DEEPEST_CALL} deep.")
        return size, deepest

    def _body(self, graph: onnx.GraphProto, outer: _Scope) -> Body:
        if outer.depth > DEEPEST_REGION:
            raise ModelError(f"The model's subgraphs are nested more than {DEEPEST_REGION} deep.")
        if graph.sparse_initializer:
            raise ModelError("The model has sparse initializers, which are not supported.")
        stored = {tensor.name: tensor for tensor in graph.initializer}
        # Old files list their weights among the inputs too.
        inputs = [value for value in graph.input if value.name not in stored]
        own = [*(value.name for value in inputs), *stored, *_made_by(graph.node)]
        if repeated := [name for name, count in Counter(own).items() if count > 1]:
            raise ModelError(f"The graph has two tensors named {repeated[0]!r}.")
        names = outer.names.new_child({name: self._unique(name) for name in own})
        scope = _Scope(names, outer.opsets, outer.arguments, outer.call, outer.depth + 1)
        return Body(
            {names[value.name]: value for value in inputs},
            [(_find(value.name, scope), value) for value in graph.output],
            {names[name]: tensor for name, tensor in stored.items()},
            _in_order(self._operations(graph.node, scope)),
        )

    def _operations(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> list[Operation]:
        operations = []
        for node in nodes:
            attributes = {
                each.name: scope.arguments[each.ref_attr_name] if each.ref_attr_name else each
                for each in node.attribute
                if not each.ref_attr_name or each.ref_attr_name in scope.arguments
            }
            graphs = {name: each.g for name, each in attributes.items() if each.HasField("g")}
            inputs = [name and _find(name, scope) for name in node.input]
            operation = Operation(
                node.op_type,
                _domain(node.domain),
                scope.opsets.get(_domain(node.domain), 0),
                inputs,
                [name and scope.names[name] for name in node.output],
                {name: each for name, each in attributes.items() if name not in graphs},
                {name: self._body(graph, scope) for name, graph in graphs.items()},
                _label(node, inputs, scope.call),
            )
            function = self._functions.get(_key(node))
            operations += self.inline(function, operation, scope.depth) if function else [operation]
        return operations

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            self._repeats[name] += 1
            unique = f"{name}#{self._repeats[name]}"
        self._taken.add(unique)
        return unique


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def _key(node: onnx.NodeProto) -> _Key:
    return _domain(node.domain), node.op_type, node.overload


def _made_by(nodes: Iterable[onnx.NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def _find(name: str, scope: _Scope) -> str:
    if name not in scope.names:
        raise ModelError(f"The graph reads {name!r}, which nothing before it produces.")
    return scope.names[name]


def _label(node: onnx.NodeProto, inputs: list[str], call: onnx.NodeProto | None) -> onnx.NodeProto:
    """Return a node's label. A function's are named beneath its call, and in its module."""
    if call is None:
        return node
    name = f"{call.name or call.op_type}/{node.name.lstrip('/') or node.op_type}"
    metadata = call.metadata_props or node.metadata_props
    return onnx.NodeProto(name=name, op_type=node.op_type, input=inputs, metadata_props=metadata)


def _in_order(operations: Sequence[Operation]) -> list[Operation]:
    """Sort topologically, moving as little as possible: converters often append their Casts."""
    producers = {name: i for i, each in enumerate(operations) for name in each.outputs if name}
    sorter = graphlib.TopologicalSorter(
        {
            index: [producers[name] for name in each.reads() if name in producers]
            for index, each in enumerate(operations)
        }
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = listing(operations[i].label.name or operations[i].op for i in error.args[1])
        raise ModelError(f"The graph has a cycle: {cycle}.") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        ordered.append(operations[index])
        sorter.done(index)
    return ordered
