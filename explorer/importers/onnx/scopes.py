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
    """PyTorch's dynamo exporter lists the modules, outermost first, and then the operator."""
    text = next((entry.value for entry in node.metadata_props if entry.key == SCOPES_KEY), "")
    try:
        return str(ast.literal_eval(text)[-2])
    except (ValueError, SyntaxError, IndexError, TypeError, KeyError, RecursionError):
        return ""


def _module_in_name(name: str) -> str:
    """``/layer1/layer1.0/conv1/Conv`` is in ``layer1.0.conv1``: a list's name is repeated."""
    parts: list[str] = []
    for part in name.split("/")[1:-1] if name.startswith("/") else ():
        if parts and part.startswith(parts[-1] + "."):
            parts.pop()
        parts.append(part)
    return ".".join(parts)


def _merge_repeated_calls(
    modules: list[str], nodes: Sequence[onnx.NodeProto], weights: Collection[str]
) -> list[str]:
    """The second call of ``relu`` is written ``relu_1``, which a module could also be named.

    It is taken for a call if it has the operators and the weights of the first.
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
