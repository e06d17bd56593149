"""Which of ONNX's operators can be run, and why one cannot."""

from collections.abc import Container

import onnx

from explorer.importers.onnx.contrib import EXPANSIONS, misfit
from explorer.importers.onnx.structure import Operation
from explorer.importers.onnx.tensors import DTYPES, type_name
from explorer.ops import OPSET, find_operator

OLDEST_OPSET = 7
# The reader turns these into something else. Each has its fewest inputs and its bodies.
REWRITTEN = {
    "CastLike": (2, set()),
    "Constant": (0, set()),
    "Dropout": (1, set()),
    "If": (1, {"then_branch", "else_branch"}),
    "Loop": (0, {"body"}),
    "Scan": (1, {"body"}),
}
# These run as the function by which ONNX defines them, and all its nodes make one layer.
EXPANDED = frozenset(
    """AffineGrid BlackmanWindow CenterCropPad GroupedMatMul HammingWindow
    HannWindow LinearAttention NegativeLogLikelihoodLoss Pack SoftmaxCrossEntropyLoss
    Unpack""".split()
)
_KEEP_ALL_OUTPUTS = ("Split", "If", "Loop", "Scan")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_TARGET_TYPES = {0, *DTYPES} - {onnx.TensorProto.FLOAT8E8M0}


def is_supported(op: str) -> bool:
    return op in REWRITTEN or op in EXPANDED or find_operator(op) is not None


def objection(operation: Operation, used: Container[str]) -> str | None:
    """Name what the engine lacks to run an operation, if anything."""
    op, opset = operation.op, operation.opset
    full_name = f"{operation.domain}.{op}".removeprefix(".")
    if (operation.domain, op) in EXPANSIONS:
        reason = misfit(operation)
        return reason and f"{full_name} {reason}"
    if operation.domain:
        return full_name
    if not is_supported(op) or not onnx.defs.has(op):
        return op
    if not operation.outputs:
        return f"{op} without outputs"
    attributes = {name: attribute.i for name, attribute in operation.attributes.items()}
    for name in _TYPE_ATTRIBUTES:
        if attributes.get(name, 0) not in _TARGET_TYPES:
            return f"{op} to {type_name(attributes[name])}"
    if opset > OPSET and not _is_known(op, opset):
        return f"{op} of opset {opset}"
    fewest, bodies = REWRITTEN.get(op, (0, set()))
    if len(operation.inputs) < fewest or set(operation.bodies) != bodies:
        return f"{op} without the inputs or bodies that it takes"
    if op in REWRITTEN or op in EXPANDED:
        is_old = (op == "Scan" and opset < 9) or (op == "Dropout" and opset < OLDEST_OPSET)
        return f"{op} of opset {opset}" if is_old or not onnx.defs.has(op, opset) else None
    if op == "BatchNormalization" and opset < 14 and any(operation.outputs[1:]):
        return f"{op} in training mode"  # Before there was an attribute, its outputs said so.
    operator = find_operator(op, opset)
    if operator is None:
        return f"{op} of opset {opset}"
    outputs = len(wanted_outputs(operation, used))
    reason = operator.objection(len(operation.inputs), outputs, attributes)
    return reason and f"{op} {reason}"


def wanted_outputs(operation: Operation, used: Container[str]) -> list[str]:
    """Drop optional outputs that nothing reads, and name those that were left blank."""
    names = list(operation.outputs)
    while len(names) > 1 and names[-1] not in used and operation.op not in _KEEP_ALL_OUTPUTS:
        names.pop()
    stem = max(operation.outputs) or f"{id(operation)}"
    return [name or f"{stem}%{index}" for index, name in enumerate(names)]


def _is_known(op: str, opset: int) -> bool:
    """Whether an opset newer than the engine's is known to leave an operator as it was."""
    if opset > onnx.defs.onnx_opset_version():
        return False
    return onnx.defs.get_schema(op, opset).since_version <= OPSET
