"""Writing a symbol and its parameters as MXNet 1.9 reads them."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import CorruptFileError, FileAccessError, UnsupportedError
from explorer.gluon.mxnet.symbol import (
    INPUT_KEY,
    LABELLED,
    PATH_KEY,
    Symbol,
    SymbolNode,
    read_symbol,
)
from explorer.importers.checkpoints.mxnet import CODES, PARAMS, read_params, write_params
from explorer.storage.destinations import Destination, Kind, writing
from explorer.storage.files import PathLike, as_path, read_bytes

SUFFIX = "-symbol.json"
_VARIADIC = ("Concat", "stack", "add_n", "UpSampling", "Crop")
_OPTIONAL_BIAS = ("FullyConnected", "Convolution", "Deconvolution")


def block_destinations(
    prefix: PathLike, epoch: int, overwrite: bool
) -> tuple[Destination, Destination]:
    """Return the files of ``Block.export``, which replaces any symbol and parameters."""
    symbol, params = _paths(prefix, epoch)
    any_symbol = Kind("an MXNet symbol", lambda path: {"nodes", "heads"} <= _parsed(path).keys())
    return Destination(symbol, any_symbol, overwrite), Destination(params, PARAMS, overwrite)


def symbol_destinations(path: Path) -> tuple[Destination, Destination]:
    """Return the files of ``Explorer.export``, for a path that ends in ``-symbol.json``."""
    params = _paths(str(path)[: -len(SUFFIX)], 0)[1]
    its_params = Kind(
        "the weights of an earlier export",
        lambda file: _is_export(path) and _are_params_of(file, path),
        is_model=True,
    )
    own = Kind("an earlier export", _is_export, is_model=True)
    return Destination(path, own), Destination(params, its_params)


def write_export(
    destinations: Sequence[Destination], symbol: Symbol, arrays: Mapping[str, np.ndarray]
) -> None:
    """Write both files, and replace neither until both are whole."""
    # An input that nothing reads stays, so that the Block's callers can still pass it.
    needed = symbol.pruned().nodes
    nodes = {i: n for i, n in symbol.nodes.items() if i in needed or INPUT_KEY in n.attributes}
    symbol = Symbol(nodes, symbol.heads)
    statistics = {
        symbol.nodes[source].name
        for node in symbol.nodes.values()
        if node.op != "null" and node.translation.name == "BatchNorm"
        for source, _ in node.inputs[3:]
    }
    saved = {
        f"{'aux' if name in statistics else 'arg'}:{name}": arrays[name]
        for name in symbol.variables
        if name in arrays
    }
    text = json.dumps(_document(symbol, arrays), indent=1)
    with writing(*destinations) as (symbol_file, params_file):
        symbol_file.write_text(text)
        write_params(params_file, saved)
        if not _reads_back(symbol_file, text, params_file, saved):
            raise FileAccessError(
                f"{destinations[0].path} did not read back as written. Nothing was changed."
            )


def _paths(prefix: PathLike, epoch: int) -> tuple[Path, Path]:
    stem = as_path(prefix)
    return Path(f"{stem}{SUFFIX}"), Path(f"{stem}-{epoch:04d}.params")


def _parsed(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or an empty one."""
    with contextlib.suppress(ValueError, RecursionError):
        if path.is_file() and read_bytes(path, 64).lstrip().startswith(b"{"):
            return json.loads(read_bytes(path))
    return {}


def _is_export(path: Path) -> bool:
    """Whether ``symbol_from_graph`` made a symbol, and MXNet has not saved it again since.

    It alone names each operator after its layer. ``Block.export`` adds the operator's type.
    """
    document = _parsed(path)
    try:
        named = [(n["name"], n.get("attrs", {}).get(PATH_KEY)) for n in document["nodes"]]
        alike = {name.rpartition("_")[0] == layer for name, layer in named if layer}
    except (KeyError, TypeError, AttributeError):
        return False
    return alike == {True} and "node_row_ptr" not in document


def _are_params_of(params: Path, symbol: Path) -> bool:
    declared = {
        name: (node.attributes["__shape__"], node.attributes.get("__dtype__"))
        for name, node in read_symbol(symbol).variables.items()
        if "__shape__" in node.attributes
    }
    found = read_params(params, may_map=False).items()
    return declared == {name.partition(":")[2]: (x.shape, CODES[x.dtype]) for name, x in found}


def _reads_back(symbol: Path, text: str, params: Path, arrays: Mapping[str, np.ndarray]) -> bool:
    try:
        read_symbol(symbol)
        found = read_params(params, may_map=False)
    except CorruptFileError:
        return False
    return (
        symbol.read_text() == text
        and list(found) == list(arrays)
        and all(
            (found[name].dtype, found[name].tobytes()) == (array.dtype, array.tobytes())
            for name, array in arrays.items()
        )
    )


def _document(symbol: Symbol, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    entries: list[dict[str, Any]] = []
    positions: dict[int, int] = {}
    for index, node in symbol.nodes.items():
        inputs = [[positions[source], output, 0] for source, output in node.inputs]
        if node.op != "null" and node.translation.name in LABELLED:
            inputs[1:] = [[len(entries), 0, 0]]
            entries.append({"op": "null", "name": f"{node.name}_label", "inputs": []})
        attributes = {key: _text(value) for key, value in _attributes(node, arrays).items()}
        positions[index] = len(entries)
        entries.append({"op": node.op, "name": node.name, "attrs": attributes, "inputs": inputs})
    return {
        "nodes": entries,
        "arg_nodes": [position for position, entry in enumerate(entries) if entry["op"] == "null"],
        "heads": [[positions[source], output, 0] for source, output in symbol.heads],
        "attrs": {"mxnet_version": ["int", 10901]},
    }


def _attributes(node: SymbolNode, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Add what MXNet needs to be told, and the engine sees for itself."""
    attributes = dict(node.attributes)
    if node.op == "null":
        if (array := arrays.get(node.name)) is not None:
            if array.dtype not in CODES:
                raise UnsupportedError(f"MXNet cannot hold {node.name}, which is {array.dtype}.")
            attributes |= {"__shape__": array.shape, "__dtype__": CODES[array.dtype]}
        return attributes
    if node.translation.name in _VARIADIC:
        attributes["num_args"] = len(node.inputs)
    if node.translation.name in _OPTIONAL_BIAS and len(node.inputs) < 3:
        attributes["no_bias"] = True
    if node.translation.name == "take" and attributes.get("mode") == "raise":
        # MXNet's "raise" refuses negative indices. On all valid ones, "wrap" agrees with ours.
        attributes["mode"] = "wrap"
    if node.translation.name == "transpose" and (axes := attributes.get("axes")):
        attributes["axes"] = tuple(axis % len(axes) for axis in axes)
    if node.translation.name == "Pad":
        widths = attributes["pad_width"]
        if len(widths) not in (8, 10) or any(widths[:4]):
            raise UnsupportedError(
                f"MXNet's Pad takes 4 or 5 axes and leaves the first two alone, so it cannot run "
                f"pad_width={widths}. Concatenate zeros instead."
            )
    defaults = node.translation.signature.parameters
    return {
        key: value
        for key, value in attributes.items()
        if value is not None or defaults[key].default is not None
    }


def _text(value: Any) -> str:
    return str(tuple(value) if isinstance(value, list) else value)
