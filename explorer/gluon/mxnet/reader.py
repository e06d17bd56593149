"""Turning a symbol and its parameters into a Graph."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from explorer.errors import ExplorerError, ModelError, UnsupportedError
from explorer.formats.floats import FLOAT32, format_of
from explorer.gluon.mxnet.operators.registry import Builder, as_list, parse_dtype
from explorer.gluon.mxnet.places import places_of
from explorer.gluon.mxnet.symbol import CONSTANT_PREFIX, INPUT_KEY, Symbol, SymbolNode
from explorer.graph.builder import GraphBuilder, unsupported
from explorer.graph.graph import Graph, MxnetCall
from explorer.importers.checkpoints.matching import describe_mismatch, without_wrappers
from explorer.importers.checkpoints.reader import Checkpoint
from explorer.ops.calling import OPERATOR_ERRORS

_PARAMETER_NAME = re.compile(r"(^|[_.])(weight|bias|gamma|beta|alpha|(moving|running)_(mean|var))$")
_CONVERTING = ("Cast", "amp_cast", "Embedding", "take", "one_hot")


def without_prefixes(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drop the ``arg:`` and ``aux:`` that an export puts before each name."""
    return {re.sub("^(arg|aux):", "", name): array for name, array in arrays.items()}


def unwrapped(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Strip ``arg:``, and with a note a prefix such as ``module.`` that ``names`` lack."""
    arrays, notes = without_wrappers(without_prefixes(checkpoint.arrays), names)
    return replace(checkpoint, arrays=arrays, notes=(*checkpoint.notes, *notes))


def input_names(symbol: Symbol, arrays: Mapping[str, np.ndarray], source: object) -> list[str]:
    """Return the symbol's inputs, having checked that ``arrays`` are all of its parameters."""
    variables = symbol.variables
    absent = [name for name in variables if name not in arrays]
    missing = [name for name in absent if _is_parameter(variables[name])]
    extra = [name for name in arrays if name not in variables and name not in symbol.unused]
    misshapen: dict[str, str] = {}
    for name, shape in _expected_shapes(symbol):
        if name in arrays and not _fits(arrays[name].shape, shape):
            misshapen.setdefault(name, f"{name} is {arrays[name].shape}, not {shape}")
    if problems := describe_mismatch(missing, extra, list(misshapen.values())):
        saved_by_block = missing and any("." in name for name in extra)
        hint = "A save_parameters file belongs to a Block. " if saved_by_block else ""
        raise ModelError(
            f"{source} is not this model's checkpoint. {problems} {hint}Use the file that was "
            "exported with the symbol."
        )
    # Gluon numbers several inputs by position, and the graph lists them as it first reads them.
    numbered = all(re.fullmatch(r"data\d+", name) for name in absent)
    return sorted(absent, key=lambda name: int(name[4:])) if numbered else absent


def graph_from_symbol(
    symbol: Symbol,
    saved: Mapping[str, np.ndarray],
    source: object,
    output_names: Sequence[str] = (),
) -> Graph:
    arrays, builder = without_prefixes(saved), GraphBuilder()
    for name in input_names(symbol, arrays, source):
        builder.input(name, input_dtype(symbol, name, arrays))
    for name, array in arrays.items():
        if name.startswith(CONSTANT_PREFIX):
            builder.constant(array, name)
        else:
            builder.weight(name, array)

    values = {index: [node.name] for index, node in symbol.nodes.items() if node.op == "null"}
    refused = []
    for index, place in places_of(symbol).items():
        node = symbol.nodes[index]
        builder.enter(place)
        inputs = [_output(symbol, values, *edge) for edge in node.inputs]
        try:
            values[index] = node.translation(Builder(builder), inputs, node.attributes)
        except UnsupportedError as error:
            # A stand-in lets the rest be read, so that all that is unsupported is listed at once.
            refused.append(str(error))
            values[index] = (inputs[:1] or [builder.constant(np.zeros(1))]) * 3
        except ExplorerError:
            raise
        except OPERATOR_ERRORS as error:
            raise ModelError(f"The attributes of {node.name!r} are not valid: {error}.") from error
        builder.calls += _calls(node, inputs, values[index], builder)
    if refused:
        raise unsupported(refused)

    outputs: dict[str, str] = {}
    for index, position in symbol.heads:
        name = f"{symbol.nodes[index].name}_output{position if len(values[index]) > 1 else ''}"
        name = f"{name}_{len(outputs)}" if name in outputs else name
        outputs[name] = _output(symbol, values, index, position)
    return builder.build(dict(zip(output_names or outputs, outputs.values(), strict=True)))


def _calls(
    node: SymbolNode, inputs: list[str], outputs: list[str], builder: GraphBuilder
) -> list[MxnetCall]:
    if node.op in ("amp_cast", "amp_multicast"):
        pairs = zip(inputs, outputs, strict=False)
        return [MxnetCall("Cast", {"dtype": builder.dtype(y).name}, (x,), (y,)) for x, y in pairs]
    attributes = node.translation.relevant(node.attributes)
    return [MxnetCall(node.op, attributes, tuple(inputs), tuple(outputs))]


def _output(symbol: Symbol, values: Mapping[int, list[str]], index: int, position: int) -> str:
    if position >= len(values[index]):
        raise unsupported([f"output {position} of {symbol.nodes[index].op}"])
    return values[index][position]


def _is_parameter(variable: SymbolNode) -> bool:
    return "__init__" in variable.attributes or bool(_PARAMETER_NAME.search(variable.name))


def _expected_shapes(symbol: Symbol) -> list[tuple[str, tuple[int, ...]]]:
    """Return what the symbol says of its variables' shapes. A size of 0 is unknown."""
    shapes = [
        (name, tuple(variable.attributes["__shape__"]))
        for name, variable in symbol.variables.items()
        if isinstance(variable.attributes.get("__shape__"), tuple)
    ]
    for node in symbol.nodes.values():
        given = node.attributes
        shape: tuple[Any, ...] = {
            "Convolution": (given.get("num_filter"), 0, *as_list(given.get("kernel"))),
            "Deconvolution": (0, 0, *as_list(given.get("kernel"))),
            "FullyConnected": (given.get("num_hidden"), 0),
            "Embedding": (given.get("input_dim"), given.get("output_dim")),
        }.get(node.op, ())
        if shape:
            shapes.append((symbol.nodes[node.inputs[1][0]].name, shape))
    return shapes


def _fits(shape: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    return not expected or (
        len(shape) == len(expected)
        and all(wanted in (size, 0, -1) for size, wanted in zip(shape, expected, strict=True))
    )


def input_dtype(symbol: Symbol, name: str, arrays: Mapping[str, np.ndarray]) -> np.dtype[Any]:
    """Return an input's dtype: that of the weights it meets, as MXNet converts nothing itself."""
    if stated := symbol.variables[name].attributes.get(INPUT_KEY):
        return parse_dtype(stated)
    reached = {index for index, node in symbol.nodes.items() if node.name == name}
    for index, node in symbol.nodes.items():
        if not reached.intersection(source for source, _ in node.inputs):
            continue
        if node.translation.name in _CONVERTING:
            continue
        reached.add(index)
        for source, _ in node.inputs:
            weight = arrays.get(symbol.nodes[source].name)
            fmt = None if weight is None else format_of(weight.dtype)
            # BatchNorm's float32 parameters say nothing of the data.
            if fmt and (node.translation.name != "BatchNorm" or fmt.bits > 32):
                return fmt.dtype
    return FLOAT32.dtype
