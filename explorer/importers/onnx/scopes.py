"""Recovering a model's modules from what exporters leave in its nodes."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx

from explorer.graph.naming import Place

SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def places_of(nodes: Sequence[onnx.NodeProto], weights: Collection[str]) -> list[Place]:
    """Return each node's module. Without modules, each node is a layer under its own name."""
    if any(entry.key == SCOPES_KEY for node in nodes for entry in node.metadata_props):
        return [Place(_recorded_module(node)) for node in nodes]
    if any(node.name.startswith("/") for node in nodes):
        modules = [_module_in_name(node.name) for node in nodes]
        return [Place(module) for module in _merge_repeated_calls(modules, nodes, weights)]
    return [Place(name=node.name.strip("./").replace("/", ".")) for node in nodes]


def _recorded_module(node: onnx.NodeProto) -> str:
    """Return the innermost module of the scopes that PyTorch's dynamo exporter recorded."""
    text = next((entry.value for entry in node.metadata_props if entry.key == SCOPES_KEY), "")
    try:
        return str(ast.literal_eval(text)[-2])
    except (ValueError, SyntaxError, IndexError, TypeError, KeyError, RecursionError):
        return ""


def _module_in_name(name: str) -> str:
    """Turn ``/layer1/layer1.0/conv1/Conv`` into ``layer1.0.conv1``."""
    parts: list[str] = []
    for part in name.split("/")[1:-1] if name.startswith("/") else ():
        if parts and part.startswith(parts[-1] + "."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _merge_repeated_calls(
    modules: list[str], nodes: Sequence[onnx.NodeProto], weights: Collection[str]
) -> list[str]:
    """Give a second call, which is written ``relu_1``, the module of the first.

    A module may have that name too, so it must have the first one's operators and weights.
    """
    contents: dict[str, set[str]] = defaultdict(set)
    # The exporter hands a second call its weights through an Identity.
    sources = {name: name for name in weights}
    for module, node in zip(modules, nodes, strict=True):
        read = [sources[name] for name in node.input if name in sources]
        if node.op_type == "Identity" and read:
            sources[node.output[0]] = read[0]
        elif node.op_type not in ("Constant", "Cast"):
            contents[module] |= {node.op_type, *read}
    firsts = {module: re.sub(r"_\d+$", "", module) for module in modules}
    return [
        firsts[module]
        if firsts[module] in contents and contents[firsts[module]] == contents.get(module)
        else module
        for module in modules
    ]
