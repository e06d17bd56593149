"""A Graph as JSON, without its weights. docs/exports.md describes the layout."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from explorer.graph.builder import checked_operator
from explorer.graph.graph import DEEPEST_REGION, Graph, MxnetCall, Node, Port
from explorer.ops.helpers import NARROW_DTYPES, ONNX_CODES
from explorer.plan.plan import Plan, Precision

_DTYPES = {dtype.name: dtype for dtype in (*ONNX_CODES, *NARROW_DTYPES.values())}

_PARTS = {"If": ("then", "else", "results"), "Loop": ("states", "body", "results")}
_HOMES = {
    "LoopState": "states",
    **dict.fromkeys(("IfResult", "LoopResult", "LoopStack"), "results"),
}


def graph_to_json(graph: Graph) -> dict[str, Any]:
    return {
        "inputs": [_port_to_json(port) for port in graph.inputs],
        "outputs": [_port_to_json(port) for port in graph.outputs],
        "constants": _encode(graph.constants),
        "nodes": [
            {
                "op": node.op,
                "opset": node.opset,
                "inputs": node.inputs,
                "outputs": node.outputs,
                "attributes": _encode(node.attributes),
                "layer": node.layer,
                "dtype": node.dtype and node.dtype.name,
                **({"within": node.within} if node.within else {}),
            }
            for node in graph.nodes
        ],
        "mxnet": [
            {
                "op": c.op,
                "attributes": _encode(c.attributes),
                "inputs": c.inputs,
                "outputs": c.outputs,
            }
            for c in graph.calls
        ],
    }


def graph_from_json(document: Any, weights: Mapping[str, np.ndarray], plan: Plan) -> Graph:
    """Rebuild a graph. An inconsistent one raises ValueError, KeyError or TypeError."""
    graph = Graph(
        nodes=tuple(
            Node(
                op=node["op"],
                opset=node["opset"],
                inputs=tuple(node["inputs"]),
                outputs=tuple(node["outputs"]),
                attributes=_decode(node["attributes"]),
                layer=node["layer"],
                dtype=node["dtype"] and Precision(node["dtype"]).dtype,
                within=tuple(node["within"]) if "within" in node else None,
            )
            for node in document["nodes"]
        ),
        inputs=tuple(map(_port_from_json, document["inputs"])),
        outputs=tuple(map(_port_from_json, document["outputs"])),
        weights=weights,
        constants=_decode(document["constants"]),
        plan=plan,
        calls=tuple(
            MxnetCall(c["op"], _decode(c["attributes"]), tuple(c["inputs"]), tuple(c["outputs"]))
            for c in document["mxnet"]
        ),
    )
    defined = {"", *graph.stored, *(port.tensor for port in graph.inputs)}
    for node in graph.nodes:
        checked_operator(node.op, node.opset, len(node.inputs), len(node.outputs), node.attributes)
        if undefined := set(node.inputs) - defined:
            raise ValueError(f"the tensor {min(undefined)!r} is missing")
        defined.update(node.outputs)
    _check_regions(graph)
    if not graph.outputs or not defined.issuperset(port.tensor for port in graph.outputs):
        raise ValueError("an output is missing")
    if list(plan) != list(graph.layers):
        raise ValueError("its plan and its graph have different layers")
    return graph


def _check_regions(graph: Graph) -> None:
    """Check that each If and Loop has its parts in order, and that only results leave it."""
    # The open regions, each with the parts that may still come, and the tensors in reach.
    regions: list[tuple[str, list[str], set[str]]] = []
    visible = {"", *graph.stored, *(port.tensor for port in graph.inputs)}
    for node in graph.nodes:
        token, part = node.within or (None, "")
        while regions and regions[-1][0] != token:
            visible -= regions.pop()[2]
        fits = part in regions[-1][1] if regions else token is None
        if not fits or part != _HOMES.get(node.op, part) or not visible.issuperset(node.inputs):
            raise ValueError(f"the {node.op} that makes {node.outputs[0]!r} is out of place")
        if regions:
            del regions[-1][1][: regions[-1][1].index(part)]
        visible.update(node.outputs)
        if owners := regions[:-1] if part == "results" else regions:
            owners[-1][2].update(node.outputs)
        if node.operator.opens:
            if len(regions) >= DEEPEST_REGION or (node.outputs[0], "results") not in graph.parts:
                raise ValueError(f"the {node.op} {node.outputs[0]!r} is too deep or has no results")
            regions.append((node.outputs[0], list(_PARTS[node.op]), set()))


def _port_to_json(port: Port) -> dict[str, Any]:
    return {"name": port.name, "tensor": port.tensor, "dtype": port.dtype.name, "shape": port.shape}


def _port_from_json(port: Any) -> Port:
    shape = None if port["shape"] is None else tuple(port["shape"])
    return Port(port["name"], port["tensor"], _DTYPES[port["dtype"]], shape)


def _encode(values: Mapping[str, Any]) -> dict[str, Any]:
    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            content = base64.b64encode(value.tobytes()).decode()
            return {"dtype": value.dtype.name, "shape": value.shape, "base64": content}
        if isinstance(value, list | tuple):
            return list(map(encode, value))
        value = value.item() if isinstance(value, np.generic) else value
        is_special = isinstance(value, float) and not math.isfinite(value)
        return {"float": str(value)} if is_special else value

    return {name: encode(value) for name, value in values.items()}


def _decode(values: Mapping[str, Any]) -> dict[str, Any]:
    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decode, value))
        if not isinstance(value, dict):
            return value
        if "float" in value:
            return float(value["float"])
        content = base64.b64decode(value["base64"])
        return np.frombuffer(content, _DTYPES[value["dtype"]]).reshape(value["shape"]).copy()

    return {name: decode(value) for name, value in values.items()}
