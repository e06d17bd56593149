"""Appending layers to an ONNX model, each as a function that is written in ONNX's text syntax."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from explorer.graph.graph import Shape
from explorer.importers.onnx.scopes import SCOPES_KEY
from explorer.importers.onnx.tensors import shape_of

_DOMAIN, _OPSET = "precision_explorer", 20


@dataclass(frozen=True)
class Layer:
    path: str
    body: str  # Nodes that compute `y`.
    inputs: Mapping[str, str]  # The model's tensors, by their names in the body.
    output: str
    weights: Mapping[str, np.ndarray] = field(
        default_factory=dict
    )  # By their names beneath `path`.


# Gives the layers for a model, from the shapes of its inputs and outputs.
Head = Callable[[Mapping[str, Shape | None]], Sequence[Layer]]


def append(model: onnx.ModelProto, head: Head) -> None:
    """Add the layers to a model, and the last one's result to its outputs."""
    graph = model.graph
    layers = head({value.name: shape_of(value) for value in (*graph.input, *graph.output)})
    # The layers are named in the exporter's own way, which decides how all names are read.
    has_scopes = any(each.key == SCOPES_KEY for node in graph.node for each in node.metadata_props)
    root = "/" * any(node.name.startswith("/") for node in graph.node)
    for number, layer in enumerate(layers):
        inputs = dict(layer.inputs)
        for name, array in layer.weights.items():
            tensor = onnx.numpy_helper.from_array(array, f"{layer.path}.{name}")
            inputs[name.rpartition(".")[2]] = tensor.name
            graph.initializer.append(tensor)
        header = f'<domain: "{_DOMAIN}", opset_import: ["": {_OPSET}]>'
        text = f"{header} Layer{number} ({', '.join(inputs)}) => (y) {{ {layer.body} }}"
        model.functions.append(onnx.parser.parse_function(text))
        call = graph.node.add(
            op_type=f"Layer{number}",
            domain=_DOMAIN,
            name=root + layer.path.replace(".", "/"),
            input=inputs.values(),
            output=[layer.output],
        )
        if has_scopes:
            call.metadata_props.add(key=SCOPES_KEY, value=repr([layer.path, call.op_type]))
    if layers:
        graph.output.add(name=layers[-1].output)
