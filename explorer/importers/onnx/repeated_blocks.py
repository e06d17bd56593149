"""Writing out the blocks that were not traced, as copies of the nodes of one that was.

ENTER marks each input of the traced block, and LEAVE its outputs. COPY stands for another block.
"""

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import onnx

from explorer.importers.onnx.scopes import SCOPES_KEY

DOMAIN = "explorer.tracing"
ENTER, LEAVE, COPY = "Enter", "Leave", "Copy"
_REARRANGING = "Concat", "Reshape", "Squeeze", "Unsqueeze"
_INT64 = onnx.TensorProto.INT64


def expand(model: onnx.ModelProto, weights: Collection[str]) -> None:
    """Replace all marks. Nodes have their module as their scope, and weights their own names."""
    graph, nodes = model.graph, list[onnx.NodeProto]()
    marks = [node for node in graph.node if node.domain == DOMAIN]
    if not marks:
        return
    sizes = _sizes_in(graph, weights)
    blocks = {
        _attribute(mark, "block"): _Block(graph.node, mark, weights, sizes)
        for mark in marks
        if mark.op_type == LEAVE
    }
    aliases: dict[str, str] = {}
    for node in graph.node:
        if node.domain != DOMAIN:
            nodes.append(node)
            continue
        sources: Sequence[str] = node.input
        if node.op_type == COPY:
            copies, sources = blocks[_attribute(node, "first")].copied(node)
            nodes += copies
        aliases |= {y: aliases.get(x, x) for x, y in zip(sources, node.output, strict=True)}
    for node in (each for outer in nodes for each in _with_nested(outer)):
        node.input[:] = [aliases.get(name, name) for name in node.input]
    needed = _needed(nodes, [value.name for value in graph.output])
    kept = [onnx.NodeProto.FromString(node.SerializeToString()) for node in needed]
    del graph.node[:]
    graph.node.extend(kept)
    for opset in [each for each in model.opset_import if each.domain == DOMAIN]:
        model.opset_import.remove(opset)


class _Block:
    def __init__(
        self,
        nodes: Sequence[onnx.NodeProto],
        leave: onnx.NodeProto,
        weights: Collection[str],
        sizes: Collection[str],
    ) -> None:
        self._path, self._outputs = _attribute(leave, "block"), list(leave.input)
        self._slots = {
            node.output[0]: _attribute(node, "slot")
            for node in nodes
            if (node.domain, node.op_type) == (DOMAIN, ENTER)
            and _attribute(node, "block") == self._path
        }
        self._weights = [name for name in weights if self._holds(name)]
        # What reads nothing of it serves the copies too, if it is outside it or is a size.
        own, self._nodes = {*self._slots, *self._weights}, []
        for node in _needed([each for each in nodes if each.domain != DOMAIN], self._outputs):
            is_inside = self._holds(_module_of(node)) and node.output[0] not in sizes
            if is_inside or not own.isdisjoint(node.input):
                self._nodes.append(node)
                own.update(node.output)

    def copied(self, mark: onnx.NodeProto) -> tuple[list[onnx.NodeProto], list[str]]:
        """Return the nodes that a mark stands for, and their outputs."""
        path, copies = _attribute(mark, "block"), []
        names = {name: mark.input[slot] for name, slot in self._slots.items()}
        names |= {name: path + name.removeprefix(self._path) for name in self._weights}
        for node in self._nodes:
            names |= {name: f"{name}@{path}" for name in node.output if name}
            copies.append(copy := onnx.NodeProto.FromString(node.SerializeToString()))
            copy.name = f"{node.name}@{path}"
            copy.input[:] = [names.get(name, name) for name in node.input]
            copy.output[:] = [names.get(name, name) for name in node.output]
            if self._holds(module := _module_of(node)):
                scopes = [path + module.removeprefix(self._path), node.op_type]
                copy.metadata_props[0].value = repr(scopes)
        return copies, [names.get(name, name) for name in self._outputs]

    def _holds(self, name: str) -> bool:
        return f"{name}.".startswith(f"{self._path}.")


def _sizes_in(graph: onnx.GraphProto, weights: Collection[str]) -> set[str]:
    """Return the lists of integers that come from shapes and literals. They are half the nodes."""
    found = {x.name for x in graph.initializer if x.data_type == _INT64 and x.name not in weights}
    for node in graph.node:
        values = {each.name: each for each in node.attribute}
        if node.op_type == "Constant":
            is_size = "value" not in values or values["value"].t.data_type == _INT64
            is_size &= values.keys() <= {"value", "value_int", "value_ints"}
        elif node.op_type == "Cast":
            is_size = values["to"].i == _INT64 and node.input[0] in found
        else:
            is_size = node.op_type == "Shape" or (
                node.op_type in _REARRANGING and found.issuperset(node.input)
            )
        found.update(node.output if is_size else ())
    return found


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Collection[str]) -> list[onnx.NodeProto]:
    wanted, found = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            found.append(node)
            wanted.update(name for each in _with_nested(node) for name in each.input if name)
    return found[::-1]


def _with_nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _with_nested(inner)


def _module_of(node: onnx.NodeProto) -> str:
    (scopes,) = (entry.value for entry in node.metadata_props if entry.key == SCOPES_KEY)
    return str(ast.literal_eval(scopes)[0])


def _attribute(node: onnx.NodeProto, name: str) -> Any:
    value = onnx.helper.get_node_attr_value(node, name)
    return value.decode() if isinstance(value, bytes) else value
