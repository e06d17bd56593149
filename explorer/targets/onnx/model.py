"""A deployed graph as an ONNX model, at the lowest opset that serves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from explorer.castable.file import Content
from explorer.formats.floats import BFLOAT16, FLOAT32
from explorer.graph.graph import Graph, Node, Port, Shape
from explorer.importers.onnx import record
from explorer.importers.onnx.tensors import CODES, raw_bytes, shape_of
from explorer.runtime.compile import compile
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.fusion import ONNXRUNTIME
from explorer.targets.base import refusal
from explorer.targets.onnx.emitter import MICROSOFT, Value, nodes_of
from explorer.targets.onnx.initializers import Initializer
from explorer.targets.onnx.lowering import Shapes
from explorer.targets.onnx.regions import declared
from explorer.targets.onnx.schemas import NeedsOpset
from explorer.targets.onnx.writer import Writer

_LARGEST_INLINE = 128  # Values. Shape inference reads the initializers that are sizes or axes.


@dataclass(frozen=True)
class Draft:
    """A model whose larger initializers have no data yet, since protobuf may not hold it all."""

    model: onnx.ModelProto
    contents: Mapping[str, np.ndarray]  # The bytes of every initializer.
    compiled: CompiledPlan


def draft(graph: Graph, shapes: Shapes, content: Content) -> Draft:
    """Write a graph at the lowest opset that serves. ``shapes`` are those that a run has seen."""
    compiled, opset = compile(_with_usable_ports(graph), graph.plan), lowest_opset(graph.nodes)
    while True:
        try:
            return _draft(Writer(compiled, shapes, content, opset), content)
        except NeedsOpset as need:
            opset = need.opset


def lowest_opset(nodes: Sequence[Node]) -> int:
    """Return the first opset to try: 13, or down to 11 if the source file was that old."""
    return min(max([11, *(node.opset for node in nodes)]), 13)


def model_of(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(opsets)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version)


def _with_usable_ports(graph: Graph) -> Graph:
    """For ONNX Runtime, declare bfloat16 as float32: it takes and gives no arrays of that type."""
    inputs, outputs = (
        tuple(replace(x, dtype=FLOAT32.dtype) if x.dtype == BFLOAT16.dtype else x for x in ports)
        for ports in (graph.inputs, graph.outputs)
    )
    if graph.plan.target != ONNXRUNTIME or (inputs, outputs) == (graph.inputs, graph.outputs):
        return graph
    return replace(graph, inputs=inputs, outputs=outputs)


def _draft(writer: Writer, content: Content) -> Draft:
    graph, g = writer.graph, writer.g
    outputs = writer.write()
    if writer.refusals:
        raise refusal("ONNX", writer.refusals)
    names = _output_names(writer, outputs)
    nodes = g.finish({*names, *(port.name for port in graph.outputs)})
    for node in nodes_of(nodes):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]

    read = {name for node in nodes_of(nodes) for name in node.input}
    # Runtimes warn of each initializer that nothing reads, such as BatchNorm's counters.
    stored = {
        key: writer.initializers.written[key]
        for key, array in content.tensors.items()
        if writer.initializers.plain(key).name in read or array.nbytes > record.SPARE_BYTES
    }
    body = helper.make_graph(
        nodes,
        "main",
        [_declared(port, _shape(writer, port)) for port in graph.inputs],
        [_declared(port, None) for port in graph.outputs],
        list(map(_tensor, stored.values())),
    )
    model = model_of(body, g.opset)
    if any(node.domain for node in nodes):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    model.producer_name = "precision-explorer"
    _declare_outputs(model, writer)
    places = {key: {"initializer": each.value.name, **each.form} for key, each in stored.items()}
    record.write(model, content, places)
    contents = {each.value.name: raw_bytes(each.content) for each in stored.values()}
    return Draft(model, contents, writer.compiled)


def _output_names(writer: Writer, outputs: Sequence[Value]) -> dict[str, str]:
    """Return the tensors to rename. An input, a weight or a second output needs a copy."""
    given = {port.name for port in writer.graph.inputs}
    given |= {each.value.name for each in writer.initializers.written.values()}
    names: dict[str, str] = {}
    for port, y in zip(writer.graph.outputs, outputs, strict=True):
        if y.name != port.name:
            if y.array is not None or y.name in given or y.name in names:
                (y,) = writer.g.add("Identity", [y], [y.dtype], {})
            names[y.name] = port.name
    return names


def _tensor(initializer: Initializer) -> onnx.TensorProto:
    x = initializer.value
    tensor = onnx.TensorProto(name=x.name, dims=initializer.shape, data_type=CODES[x.dtype])
    if initializer.content.size <= _LARGEST_INLINE:
        tensor.raw_data = initializer.content.tobytes()
    else:
        tensor.data_location = onnx.TensorProto.EXTERNAL
    return tensor


def _declared(port: Port, shape: Shape | None) -> onnx.ValueInfoProto:
    return declared(Value(port.name, port.dtype), shape)


def _shape(writer: Writer, port: Port) -> Shape:
    """Return the shape to declare. ONNX needs a rank, so a port without one gets the data's."""
    rank = writer.rank(port.tensor)
    if port.shape is not None and rank in (None, len(port.shape)):
        return port.shape
    return (None,) * (rank or 0)


def _declare_outputs(model: onnx.ModelProto, writer: Writer) -> None:
    """Keep the model's own axes, unless they contradict its nodes, as the checker would find."""
    inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for port, found, value in zip(writer.graph.outputs, inferred, model.graph.output, strict=True):
        own, known = _shape(writer, port), shape_of(found)
        if known is not None and len(known) == len(own):
            own = tuple(
                theirs if isinstance(theirs, int) and not isinstance(ours, str) else ours
                for ours, theirs in zip(own, known, strict=True)
            )
        value.CopyFrom(_declared(port, own))
