"""From a Block to the Graph that the explorer runs."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from explorer.errors import ExplorerError, InputError, UnsupportedError
from explorer.gluon.calls.conversions import InputDtypeError
from explorer.gluon.mxnet.reader import graph_from_symbol
from explorer.gluon.mxnet.symbol import Symbol
from explorer.gluon.nd.tensor import Tensor, array
from explorer.gluon.state import STATE
from explorer.gluon.symbols.tracer import Traceable, Tracer, leaves, nested_like
from explorer.graph.graph import Graph, Shape


def trace(block: Traceable, arguments: Sequence[Any], keywords: Mapping[str, Any] = {}) -> Tracer:
    """Record a Block in inference mode, giving each input the dtype of its first layer."""
    call = arguments, dict(keywords)
    inputs: list[Tensor] = [array(x) for x in leaves(call)]
    # Integers may go to float32 for a BatchNorm, and then on to the dtype of the next layer.
    converted: set[tuple[int, str]] = set()
    with STATE.using(recording=False, training=False, scope=None, tracer=None):
        while True:
            tracer = Tracer(block)
            try:
                with block._calling(nested_like(call, inputs)) as tensors:
                    tracer.run(lambda given, named: block._run(*given, **named), tensors)
                break
            except InputDtypeError as error:
                wanted = {(position, error.expected.name) for position in error.positions}
                if wanted <= converted:
                    raise
                converted |= wanted
                for position in error.positions:
                    inputs[position] = array(inputs[position], dtype=error.expected)
    if tracer.unrepeatable:
        raise UnsupportedError(f"The Block {tracer.unrepeatable}, which a graph cannot hold.")
    return tracer


def graph_of(block: Traceable, batches: Sequence[Mapping[str, np.ndarray]]) -> Graph:
    """Return a Block's graph. Each batch has the Block's arguments in order, under their names."""
    parameters = block.collect_params()
    has_float64 = any(parameter.dtype == np.float64 for parameter in parameters.values())

    def record(batch: Mapping[str, np.ndarray]) -> Tracer:
        narrow = [x.astype(np.float32) if x.dtype == np.float64 else x for x in batch.values()]
        return trace(block, list(batch.values()) if has_float64 else narrow)

    tracer = record(batches[0])
    shapes: list[Shape | None] = [None] * len(tracer.inputs)
    if tracer.reads_shapes:
        shapes = list(_free_shapes(tracer, batches, record))

    arrays = {name: _host(tensor) for name, tensor in tracer.variables.items()}
    firsts = {id(parameter): name for name, parameter in reversed(parameters.items())}
    # Parameters that no operator reads are kept, so that an export loads back into the Block.
    unread = {
        name: _host(parameters[name]._tensor)
        for name in reversed(firsts.values())
        if name not in arrays and parameters[name]._has_data
    }
    symbol = Symbol(tracer.symbol.nodes, tracer.symbol.heads, frozenset(unread))
    graph = graph_from_symbol(symbol, arrays | unread, "The Block", _output_names(tracer))
    ports = zip(graph.inputs, batches[0], shapes, strict=True)
    return replace(graph, inputs=tuple(replace(p, name=n, shape=s) for p, n, s in ports))


@contextlib.contextmanager
def restoring(block: Traceable) -> Iterator[None]:
    """Put a Block back as it was afterwards. Arrays never change, so references will do."""
    parameters = list(block.collect_params().values())
    owners = [
        *(each for _, each in block._walk_blocks()),
        *parameters,
        *(p._tensor for p in parameters),
    ]
    before = [copy.copy(vars(owner)) for owner in owners]
    try:
        yield
    finally:
        for owner, attributes in zip(owners, before, strict=True):
            vars(owner).clear()
            vars(owner).update(attributes)


def built_in_axes(block: Traceable, first: Tracer, call: tuple[Any, Any]) -> list[int]:
    """Return the axes of the inputs along which another size gives the Block another graph."""
    blanks = leaves(call) if first.reads_shapes else []
    found = set()
    for axis, size in {pair for x in blanks for pair in enumerate(x.shape)}:
        # Inputs that agree on a size, as on the batch, must go on agreeing.
        doubled = (x.repeat(2, axis) if x.shape[axis : axis + 1] == (size,) else x for x in blanks)
        # The Block's own code may refuse the size in any way, and then has no graph to differ.
        with contextlib.suppress(Exception), restoring(block):
            if not _same(first, trace(block, *nested_like(call, doubled))):
                found.add(axis)
    return sorted(found)


def _same(first: Tracer, other: Tracer) -> bool:
    return other.symbol == first.symbol and all(
        np.array_equal(x.asnumpy(), other.variables[name].asnumpy())
        for name, x in first.variables.items()
        if x._parameter is None
    )


def _host(tensor: Tensor) -> np.ndarray:
    is_as_stored = isinstance(tensor._values, np.ndarray) and tensor._values.dtype == tensor.dtype
    return np.asarray(tensor._values, order="C") if is_as_stored else tensor.asnumpy()


def _output_names(tracer: Tracer) -> list[str]:
    count, structure = len(tracer.symbol.heads), tracer.structure
    if isinstance(structure, dict) and len(structure) == count:
        return list(map(str, structure))
    return [f"output{position}" for position in range(count)] if count > 1 else ["output"]


def _free_shapes(
    first: Tracer, batches: Sequence[Mapping[str, np.ndarray]], record: Any
) -> list[Shape]:
    """Return the inputs' shapes, with None for each size seen to leave the Block's graph alone."""
    tried = {tuple(x.shape for x in batch.values()): batch for batch in reversed(batches)}
    for shapes, batch in tried.items():
        if batch is not batches[0] and not _same(first, record(batch)):
            raise InputError(
                f"The Block builds the sizes of its input into its graph, which differs for shapes "
                f"{shapes}. Give batches of one shape, or reshape with 0 and -1."
            )
    longer = {name: np.concatenate([x, x[:1]]) if x.ndim else x for name, x in batches[0].items()}
    with contextlib.suppress(ExplorerError):
        if _same(first, record(longer)):
            tried[tuple(x.shape for x in longer.values())] = longer
    return [
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen, strict=False))
        for seen in zip(*tried, strict=True)
    ]
