"""Which precisions each kind of export can hold, for a search to keep within."""

from collections.abc import Iterator

from explorer.errors import InputError, did_you_mean
from explorer.formats.quantized import TF32_VALUES, QuantFormat
from explorer.graph.graph import Graph, Node
from explorer.graph.operands import operands_of
from explorer.plan.precision import Precision

TARGETS = ("safetensors", "onnx", "onnxruntime", "mxnet")


def can_hold(target: str, graph: Graph, layer: str, precision: Precision) -> bool:
    """Whether an export for ``target`` takes a layer in a Precision.

    "onnxruntime" means that the ONNX export holds it, and that the CPU provider loads it.
    """
    if target not in TARGETS:
        hint = did_you_mean(str(target), TARGETS)
        raise InputError(f"Unknown target {target!r}. Use one of {', '.join(TARGETS)}.{hint}")
    if target == "safetensors":
        return True
    operands = list(_narrow_operands(graph, layer, precision))
    if target == "mxnet":
        return bool(graph.calls) and precision.dtype.is_native and not operands
    # onnx takes a moment to import.
    from explorer.targets.onnx import capabilities as probing
    from explorer.targets.onnx import quantization

    if not probing.holds_dtype(graph, layer, precision.dtype) or any(
        quantization.objection(node, fmt, is_weight=is_weight) for node, fmt, is_weight in operands
    ):
        return False
    return target == "onnx" or (
        all(probing.runtime_has_format(fmt) for _, fmt, _ in operands)
        and probing.runtime_has_dtype(graph, layer, precision.dtype)
    )


def _narrow_operands(
    graph: Graph, layer: str, precision: Precision
) -> Iterator[tuple[Node, QuantFormat, bool]]:
    """Yield the formats that have an effect, each with its node and whether it is for weights."""

    def matters(fmt: QuantFormat) -> bool:
        return fmt.granularity is not None or not TF32_VALUES.holds(precision.dtype)

    for index in graph.layers[layer]:
        weights, inputs, node = precision.weights, precision.inputs, graph.nodes[index]
        if weights and matters(weights) and layer in operands_of(graph).weighted:
            yield node, weights, True
        if inputs and matters(inputs) and index in operands_of(graph).activations:
            yield node, inputs, False
