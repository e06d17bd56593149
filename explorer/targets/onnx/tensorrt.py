"""Whether an export keeps to the QuantizeLinear and DequantizeLinear that TensorRT documents."""

from explorer.errors import listing
from explorer.formats.layout import QuantLayout
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.fusion import ONNXRUNTIME
from explorer.targets.onnx.quantization import meets_float_weight

_INT4_BLOCKS = 64, 128


def tensorrt_notes(compiled: CompiledPlan) -> list[str]:
    if compiled.kernels:
        return [
            "It is not for TensorRT, which lacks these kernels. For that, use the target 'onnx'."
        ]
    graph, reasons, is_narrow = compiled.graph, dict[str, dict[str, None]](), False
    for index, (node, step) in enumerate(zip(graph.nodes, compiled.steps, strict=True)):
        for slot, layout in step.narrows.items():
            is_weight, is_narrow = node.inputs[slot] in graph.weights, True
            reason = _objection(compiled, node.inputs[slot], layout, is_weight)
            if layout.format.element.is_integer and meets_float_weight(compiled, index):
                reason = "integer inputs beside float weights"
            if reason:
                reasons.setdefault(reason, {})[node.layer or node.outputs[0]] = None
    if parts := [f"{reason} ({listing(layers, 2)})" for reason, layers in reasons.items()]:
        return [f"TensorRT's documented Q/DQ subset does not have {'; '.join(parts)}."]
    return ["Its Q/DQ nodes keep to the subset that TensorRT documents."] * is_narrow


def _objection(
    compiled: CompiledPlan, name: str, layout: QuantLayout, is_weight: bool
) -> str | None:
    fmt, element = layout.format, layout.format.element.name
    if fmt.has_zero_point:
        return "zero points"
    if not is_weight:
        if compiled.plan.target == ONNXRUNTIME and element == "int8":
            return "zero points"
        return None if fmt.is_static and element in ("int8", "float8_e4m3fn") else f"{fmt} inputs"
    if element == "int4" and fmt.block in _INT4_BLOCKS:
        scales = compiled.fitted[name, layout].scales.first
        return (
            "negative scales, which int4_absmax avoids"
            if scales is not None and (scales < 0).any()
            else None
        )
    if element == "int4":
        return "int4 other than in groups of 64 or 128"
    is_known = element in ("int8", "float8_e4m3fn") and not fmt.has_blocks
    return None if is_known or fmt.name.startswith(("nvfp4", "mxfp8")) else f"{fmt} weights"
