"""Tracing: a Block runs as usual, and each operator that it calls is added to a symbol."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from explorer.errors import ModelError
from explorer.gluon.mxnet.symbol import (
    CONSTANT_PREFIX,
    INPUT_KEY,
    PATH_KEY,
    Edge,
    Symbol,
    SymbolNode,
)
from explorer.gluon.nd.tensor import Tensor
from explorer.gluon.parameters.parameter import Parameter
from explorer.gluon.state import STATE
from explorer.gluon.tensors.base import is_array
from explorer.graph.naming import join


class Traceable(Protocol):
    """What tracing needs of a Block."""

    def collect_params(self) -> dict[str, Parameter]: ...
    def _walk_blocks(self) -> Iterable[tuple[str, object]]: ...
    def _calling(self, arguments: Any) -> contextlib.AbstractContextManager[Any]: ...
    def _run(self, *args: Any, **kwargs: Any) -> Any: ...


class Tracer:
    """Builds the symbol of one call of a Block."""

    def __init__(self, root: Traceable) -> None:
        self.variables: dict[str, Tensor] = {}  # Parameters and constants, by name.
        self.inputs: list[str] = []
        self.reads_shapes = False  # If so, sizes of these inputs may be built into the symbol.
        # False once the Block has done something that running the symbol would not repeat.
        self.replayable = True
        self.unrepeatable = ""  # Set if that changes even its outputs for these parameters.
        self.structure: Any = None  # How the outputs were nested.
        self.symbol = Symbol({}, ())
        self._mode = STATE.recording, STATE.training
        self._nodes: dict[int, SymbolNode] = {}
        self._from_inputs: set[int] = set()
        self._variable_nodes: dict[int, int] = {}  # By the id of the tensor.
        self._paths = {id(block): path for path, block in reversed(list(root._walk_blocks()))}
        self._names = {id(p): name for name, p in reversed(root.collect_params().items())}

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Call ``function``, whose arguments are Tensors, perhaps nested, and return its result."""
        given = leaves(arguments)
        # Copies, so that the same tensor may be passed twice, or be in another trace.
        inputs = [x.copy() for x in given]
        for position, x in enumerate(inputs):
            name = f"data{position}" if len(inputs) > 1 else "data"
            index = self._append(SymbolNode("null", name, {INPUT_KEY: x.dtype.name}))
            x._edge = self, (index, 0)
            self._from_inputs.add(index)
            self.inputs.append(name)
        edges = [x._edge for x in inputs]
        with STATE.using(tracer=self):
            result = function(*nested_like(arguments, inputs))
            heads = tuple(map(self._edge_of, leaves(result)))
        for original, x, edge in zip(given, inputs, edges, strict=True):
            if x._edge is not edge and original._parameter is None:
                # The Block changed its argument in place, which its caller may see.
                original._values, original._origin = x._values, x._origin
                self.replayable = False
        if not heads:
            raise ModelError(f"The Block returned {type(result).__name__}, not Tensors.")
        self.symbol = Symbol(self._nodes, heads)
        self.structure = nested_like(result, [Tensor(None, x.dtype) for x in leaves(result)])
        return result

    def add(
        self,
        op: str,
        attributes: Mapping[str, Any],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        """Append an operator that has just run."""
        if self._mode != (STATE.recording, STATE.training):
            self.replayable = False
            if STATE.training and op in ("BatchNorm", "Dropout"):
                self.unrepeatable = f"runs {op} in training mode"
        edges, scope = tuple(map(self._edge_of, inputs)), STATE.scope
        path = self._paths.get(id(scope.block), "") if scope else ""
        path = join(path, scope.inner) if scope and scope.inner else path
        name = f"{join(path, op.strip('_'))}_{len(self._nodes)}"
        index = self._append(SymbolNode(op, name, {**attributes, PATH_KEY: path}, edges))
        if any(source in self._from_inputs for source, _ in edges):
            self._from_inputs.add(index)
        for position, y in enumerate(outputs):
            y._edge = self, (index, position)

    def depends_on_inputs(self, x: Tensor) -> bool:
        return x._edge is not None and x._edge[0] is self and x._edge[1][0] in self._from_inputs

    def read(self, x: Tensor) -> None:
        """Note that Python reads the values of ``x``."""
        if self.depends_on_inputs(x):
            raise ModelError(
                "The Block reads a tensor's values in Python, which a graph cannot hold. "
                "Compute with the operators of F, such as F.where."
            )
        self.replayable = False

    def overwrite(self, x: Tensor) -> None:
        """Note that ``x`` is about to change in place. A constant keeps the values it had."""
        if x._parameter is not None:
            raise ModelError(
                f"The Block changes {x._parameter.name} in place, which a graph cannot hold."
            )
        if (index := self._variable_nodes.pop(id(x), None)) is not None:
            self.variables[self._nodes[index].name] = x._detached()
            self.replayable = False

    def _edge_of(self, x: Any) -> Edge:
        if not isinstance(x, Tensor):
            raise ModelError("The Block computes with NumPy itself, which a graph cannot hold.")
        if x._edge is not None and x._edge[0] is self:
            return x._edge[1]
        if id(x) not in self._variable_nodes:
            name = f"{CONSTANT_PREFIX}{len(self.variables)}"
            if x._parameter is not None:
                if id(x._parameter) not in self._names:
                    raise ModelError(
                        f"{x._parameter.name} is used but is not one of the Block's parameters. "
                        "Hold its Block in an attribute or a Sequential, not in a list or a dict."
                    )
                name = self._names[id(x._parameter)]
            self.variables[name] = x
            self._variable_nodes[id(x)] = self._append(SymbolNode("null", name, {}))
        return self._variable_nodes[id(x)], 0

    def _append(self, node: SymbolNode) -> int:
        self._nodes[len(self._nodes)] = node
        return len(self._nodes) - 1


def leaves(nested: Any) -> list[Any]:
    """Return the arrays in nested lists, tuples and dicts."""
    if isinstance(nested, list | tuple | dict):
        items = nested.values() if isinstance(nested, dict) else nested
        return [leaf for item in items for leaf in leaves(item)]
    return [nested] if is_array(nested) else []


def nested_like(nested: Any, replacements: Iterable[Any]) -> Any:
    """Return ``nested`` with each of its arrays replaced in turn."""
    remaining = iter(replacements)

    def rebuild(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: rebuild(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return getattr(item, "_make", type(item))(map(rebuild, item))
        return next(remaining) if is_array(item) else item

    return rebuild(nested)
