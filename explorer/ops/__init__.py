"""Operators with ONNX semantics, each beside its gradient, written once for both devices."""

from explorer.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    convolution,
    creation,
    detection,
    draws,
    extensions,
    indexing,
    layout,
    logic,
    mxnet_detection,
    narrow,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    spectral,
)
from explorer.ops.registry import OPSET, Operator, find_operator

__all__ = ["OPSET", "Operator", "find_operator"]
