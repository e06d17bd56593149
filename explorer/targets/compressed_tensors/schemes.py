"""Our formats as compressed-tensors describes and packs them, within what vLLM has kernels for."""

from typing import Any

import numpy as np

from explorer.formats.packing import pack_elements
from explorer.formats.quantized import QuantFormat
from explorer.quantize.tensor import QuantizedTensor

_FLOAT8, _GROUPS = "float8_e4m3fn", (32, 64, 128)


def weights_objection(fmt: QuantFormat, row: int) -> str | None:
    is_integer = fmt.element.name in ("int4", "int8") and not fmt.super_block
    if not (is_integer or fmt.name == _FLOAT8):
        return fmt.name
    if fmt.has_blocks and fmt.block not in _GROUPS:
        return f"groups of {fmt.block}"
    if fmt.has_blocks and row % fmt.block:
        return f"groups of {fmt.block} in rows of {row}"
    return f"{fmt.name} in rows of {row}" if is_integer and row * fmt.element.bits % 32 else None


def inputs_objection(fmt: QuantFormat, weights: QuantFormat | None) -> str | None:
    if not fmt.per_token:
        return f"{fmt.name} inputs"
    if weights and weights.name != fmt.element.name:
        return f"{fmt.name} inputs with {weights.name} weights"
    return None


def scheme_of(weights: QuantFormat, inputs: QuantFormat | None) -> dict[str, Any]:
    """Return an entry of ``config_groups``, without its targets."""
    kind = "int" if weights.element.is_integer else "float"
    common = {"num_bits": weights.element.bits, "type": kind, "symmetric": True}
    strategy = {"strategy": "group", "group_size": weights.block} if weights.has_blocks else {}
    if not strategy:
        strategy = {"strategy": "channel" if _has_rows(weights, inputs) else "tensor"}
    return {
        "weights": {**common, **strategy, "dynamic": False},
        "input_activations": inputs and {**common, "strategy": "token", "dynamic": True},
        "format": "pack-quantized" if _is_packed(weights, inputs) else f"{kind}-quantized",
    }


def tensors_of(weight: QuantizedTensor, inputs: QuantFormat | None) -> dict[str, np.ndarray]:
    """Return a Linear's tensors by their last names, with the codes first."""
    fmt, codes, scales = weight.layout.format, weight.codes(), weight.scales.first
    assert scales is not None
    shape = (len(codes), scales.shape[-1] if scales.ndim else 1) if _has_rows(fmt, inputs) else (1,)
    found = {"weight_scale": np.broadcast_to(scales, shape).astype(fmt.scale.dtype)}
    if not _is_packed(fmt, inputs):
        return {"weight": codes, **found}
    bits = fmt.element.bits
    unsigned = (codes.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8, order="C")
    words = pack_elements(unsigned, fmt.element).reshape(len(codes), -1).view("<i4")
    return {"weight_packed": words, **found, "weight_shape": np.array(codes.shape, np.int64)}


def _is_packed(weights: QuantFormat, inputs: QuantFormat | None) -> bool:
    return weights.element.is_integer and not inputs


def _has_rows(weights: QuantFormat, inputs: QuantFormat | None) -> bool:
    """With narrow inputs, vLLM would round fused layers again to share one scale."""
    return weights.granularity != "tensor" or inputs is not None
