"""Writing a symbol and its parameters as MXNet 1.9 reads them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import CorruptFileError, FileAccessError, UnsupportedError
from explorer.files import PathLike, as_path, replacing
from explorer.io.mxnet.params import CODES, read_params, write_params
from explorer.io.mxnet.symbol import INPUT_KEY, LABELLED, Symbol, SymbolNode, read_symbol

_VARIADIC = ("Concat", "stack", "add_n", "UpSampling", "Crop")
_OPTIONAL_BIAS = ("FullyConnected", "Convolution", "Deconvolution")


def export_paths(prefix: PathLike, epoch: int = 0) -> tuple[Path, Path]:
    stem = as_path(prefix)
    return Path(f"{stem}-symbol.json"), Path(f"{stem}-{epoch:04d}.params")


def write_export(
    paths: tuple[Path, Path], symbol: Symbol, arrays: Mapping[str, np.ndarray]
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
    with replacing(paths[0]) as symbol_file, replacing(paths[1]) as params_file:
        symbol_file.write_text(text)
        write_params(params_file, saved)
        if not _holds(symbol_file, text, params_file, saved):
            raise FileAccessError(f"{paths[0]} did not read back as written. Nothing was changed.")


def _holds(symbol: Path, text: str, params: Path, arrays: Mapping[str, np.ndarray]) -> bool:
    try:
        read_symbol(symbol)
        found = read_params(params)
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
