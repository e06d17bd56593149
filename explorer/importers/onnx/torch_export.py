"""Tidying what PyTorch's exporter makes of a wrapped module, and reading it with its weights."""

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from explorer.graph.graph import Graph
from explorer.importers.onnx.reader import graph_from_model
from explorer.importers.onnx.repeated_blocks import expand
from explorer.importers.onnx.scopes import SCOPES_KEY
from explorer.importers.onnx.views import View


def without_weights(
    exported: Any,
    wrapper: str,
    held: Collection[str],
    view_of: Callable[[Any], View | None],
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> bytes:
    """Serialise an ``onnx_ir`` model under the module's own names, less the module's tensors.

    Those are ``held``, and ``view_of`` says which of them a tensor is, or is a view of. The names
    of other stored tensors get a ``%`` before them, to tell them from a ``state_dict``'s.
    """
    import onnx_ir

    names, views = {}, {}
    for name, value in list(exported.graph.initializers.items()):
        if view := view_of(value.const_value.raw):
            views[name] = view
            del exported.graph.initializers[name]
        else:
            names[name] = f"%{name.removeprefix(f'{wrapper}.')}"
    model = onnx_ir.to_proto(exported)
    graph = model.graph
    names |= {
        node.output[0]: f"%{node.output[0]}%" for node in graph.node if node.op_type == "Constant"
    }
    names |= {name: view.owner for name, view in views.items() if view.is_whole}
    names |= {value.name: name for value, name in zip(graph.input, input_names, strict=True)}
    # A name such as `weight` or `input` may already be that of another tensor.
    taken = {*held, *input_names}
    names |= {name: f"{name}%" for name in {*taken, *output_names} - names.keys() - views.keys()}
    ends = [names.get(value.name, value.name) for value in graph.output]
    _rename(graph, names, wrapper)
    for value, end, name in zip(graph.output, ends, output_names, strict=True):
        value.name = f"{name}_out" if name in taken else name
        graph.node.append(onnx.helper.make_node("Identity", [end], [value.name]))
    _spell_out(graph, {name: view for name, view in views.items() if not view.is_whole})
    expand(model, held)
    _fold_transposed_weights(graph, held)
    return model.SerializeToString()


def graph_with_weights(content: bytes, weights: Mapping[str, np.ndarray]) -> Graph:
    return graph_from_model(onnx.load_model_from_string(content), Path(), weights)


def _rename(graph: onnx.GraphProto, names: Mapping[str, str], wrapper: str) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
    del graph.value_info[:]
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        _keep_only_scopes(node, wrapper)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names, wrapper)


def _keep_only_scopes(node: onnx.NodeProto, wrapper: str) -> None:
    """Drop a node's other metadata, whose stack traces hold the paths of the user's files."""
    texts = [entry.value for entry in node.metadata_props if entry.key == SCOPES_KEY]
    scopes = ast.literal_eval(texts[0]) if texts else []
    module = f"{scopes[-2]}.".removeprefix(f"{wrapper}.")[:-1] if len(scopes) > 1 else ""
    del node.metadata_props[:]
    node.metadata_props.add(key=SCOPES_KEY, value=repr([module, node.op_type]))


def _spell_out(graph: onnx.GraphProto, views: Mapping[str, View]) -> None:
    """Put the nodes that take a view from its owner before each reader, in its layer."""
    nodes = []
    for node in graph.node:
        for slot, name in enumerate(node.input):
            if name in views:
                steps = _steps(views[name], f"{node.output[0]}%{slot}")
                for step in steps:
                    step.metadata_props.extend(node.metadata_props)
                nodes += steps
                node.input[slot] = steps[-1].output[0]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _spell_out(attribute.g, views)
        nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)


def _steps(view: View, stem: str) -> list[onnx.NodeProto]:
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(onnx.helper.make_node(op, inputs, [f"{stem}.{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def sizes(values: Sequence[int]) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.int64)))

    x = add("Reshape", view.owner, sizes([-1])) if view.flatten else view.owner
    if view.bounds is not None:
        x = add("Slice", x, *map(sizes, zip(*view.bounds, strict=True)))
    if view.shape is not None:
        x = add("Reshape", x, sizes(view.shape))
    if view.axes is not None:
        add("Transpose", x, perm=view.axes)
    return nodes


def _fold_transposed_weights(graph: onnx.GraphProto, held: Collection[str]) -> None:
    """Make each Linear read its weight as stored, and not a copy transposed in every run."""
    sources = {name: (name, 0) for name in held}  # The weight, and whether it was transposed.
    for node in graph.node:
        attributes = {each.name: each for each in node.attribute}
        if node.op_type == "Transpose" and node.input[0] in sources:
            if "perm" in attributes and list(attributes["perm"].ints) == [1, 0]:
                weight, turned = sources[node.input[0]]
                sources[node.output[0]] = weight, 1 - turned
        elif node.op_type in ("MatMul", "Gemm") and node.input[1] in sources:
            node.input[1], turned = sources[node.input[1]]
            if turned and "transB" in attributes:
                attributes["transB"].i ^= 1
            elif turned:
                node.op_type = "Gemm"
                node.attribute.append(onnx.helper.make_attribute("transB", 1))
