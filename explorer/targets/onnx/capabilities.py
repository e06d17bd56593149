"""Whether ONNX, and ONNX Runtime, can take one layer in a Precision.

Each kind of node is written alone, and its verdict is remembered.
"""

import importlib.util
import weakref
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import onnx

from explorer.formats.floats import FLOAT32, FLOAT64, FloatFormat, format_of, widest
from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of
from explorer.ops.narrow import upcast_dtype
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.lowering import LoweringContext, lower
from explorer.targets.onnx.model import lowest_opset, model_of
from explorer.targets.onnx.regions import declared
from explorer.targets.onnx.schemas import Dtype, Inexpressible, NeedsOpset

# Kernels come and go between opsets, and another layer in int4 can raise the file's to this one.
_RAISED_OPSET = 21
_VERDICTS: dict[Hashable, bool] = {}
_READERS: weakref.WeakKeyDictionary[Graph, dict[str, list[int]]] = weakref.WeakKeyDictionary()


def supports_dtype(graph: Graph, layer: str, fmt: FloatFormat, *, in_runtime: bool) -> bool:
    """Whether ONNX can express a layer in ``fmt``, and with ``in_runtime`` also load it."""
    nodes = (graph.nodes[index] for index in graph.layers[layer])
    is_valid = all(_verdict(graph, node, fmt, in_runtime=False) for node in nodes)
    if not (is_valid and in_runtime):
        return is_valid
    if importlib.util.find_spec("onnxruntime") is None:
        return fmt is FLOAT32
    return all(_verdict(graph, node, fmt, in_runtime=True) for node in _in_format_of(graph, layer))


def _in_format_of(graph: Graph, layer: str) -> Iterator[Node]:
    """Yield a layer's nodes, and those that move its outputs to the next layers."""
    readers, floats = _readers(graph), roles_of(graph).floats
    pending, seen = list(graph.layers[layer]), set(graph.layers[layer])
    while pending:
        yield (node := graph.nodes[pending.pop()])
        for index in {
            i for name in floats.intersection(node.outputs) for i in readers.get(name, ())
        }:
            if index not in seen and graph.nodes[index].layer is None:
                seen.add(index)
                pending.append(index)


def _readers(graph: Graph) -> dict[str, list[int]]:
    if graph not in _READERS:
        readers: dict[str, list[int]] = {}
        for index, node in enumerate(graph.nodes):
            for name in node.value_inputs():
                readers.setdefault(name, []).append(index)
        _READERS[graph] = readers
    return _READERS[graph]


def _verdict(graph: Graph, node: Node, fmt: FloatFormat, *, in_runtime: bool) -> bool:
    operator = node.operator
    if operator.joins or operator.converts or "Sequence" in node.op or node.op == "SwapAxes":
        return True
    if in_runtime and fmt is FLOAT64 and node.op in ("GRU", "LSTM"):
        return False  # These load, and then fail to run.
    dtypes = tuple(_dtype(graph, node, slot, fmt) for slot in range(len(node.inputs)))
    settings = repr(sorted(node.attributes.items()))
    key = node.op, node.opset, settings, dtypes, len(node.outputs), in_runtime
    if key not in _VERDICTS:
        opsets = [lowest_opset([node]), *[_RAISED_OPSET] * in_runtime]
        try:
            models = [_alone(node, dtypes, opset) for opset in opsets]
        except Inexpressible:
            _VERDICTS[key] = False
        else:
            _VERDICTS[key] = not in_runtime or all(map(_loads, models))
    return _VERDICTS[key]


def _dtype(graph: Graph, node: Node, slot: int, fmt: FloatFormat) -> Dtype | None:
    if not node.inputs[slot]:
        return None
    dtype = roles_of(graph).dtypes[node.inputs[slot]]
    if format_of(dtype) is None or not node.operator.reads_values(slot):
        return dtype
    return (widest((fmt, FLOAT32)) if slot in node.operator.wide else fmt).dtype


def _alone(node: Node, dtypes: Sequence[Dtype | None], opset: int) -> onnx.ModelProto:
    g = NodeEmitter(opset)
    inputs = [None if dtype is None else Value(g.name("x"), dtype) for dtype in dtypes]
    try:
        outputs = lower(g, LoweringContext(node, 2 if node.op == "Gemm" else 4), inputs)
    except NeedsOpset as need:
        return _alone(node, dtypes, need.opset)
    ends = [declared(y) for y in outputs if upcast_dtype(np.dtype(y.dtype)) == y.dtype]
    body = onnx.helper.make_graph(
        g.finish(y.name for y in outputs), "probe", [declared(x) for x in inputs if x], ends
    )
    return model_of(body, opset)


def _loads(model: onnx.ModelProto) -> bool:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:  # Its errors have no common base.
        return False
    return True
