"""Weights under a plan as a checkpoint's tensors, and back. docs/exports.md has the layout."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from explorer.castable.fits import Names, balance_from_json, balance_to_json
from explorer.formats.balance import FACTOR_DTYPE, Balance
from explorer.formats.floats import FloatFormat, find_format
from explorer.formats.layout import QuantLayout, Shape
from explorer.formats.packing import pack_elements, pack_floats, unpack_elements, unpack_floats
from explorer.formats.presets import find_quant_format
from explorer.formats.quantized import POWER_SCALE, ScaleType
from explorer.graph.graph import Storage
from explorer.graph.recast import stored_as
from explorer.quantize import gguf_packing
from explorer.quantize.scales import Scales
from explorer.quantize.tensor import QuantizedTensor
from explorer.runtime.compiled_plan import CompiledPlan

Tensors = dict[str, np.ndarray]
Entries = dict[str, dict[str, Any]]  # For each tensor that is not simply a weight: what it is.
_Parts = tuple[np.ndarray, list[np.ndarray], np.ndarray | None]  # Codes, scales and zero points.


def packed(compiled: CompiledPlan) -> tuple[Tensors, Entries, Names]:
    """Store each weight once for each format that a deployed graph needs it in.

    The copy with the most digits keeps the weight's name. Others are like ``weight@float16``.
    """
    graph, copies, taken = compiled.graph, compiled.copies, set(compiled.graph.weights)
    tensors: Tensors = {}
    entries: Entries = {}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    factors = {x: fresh(f"{layer}.balance") for x, layer in compiled.balances.items()}
    tensors |= {key: np.frombuffer(content, FACTOR_DTYPE) for content, key in factors.items()}
    for name, array in graph.weights.items():
        tensors[name] = array
        for rank, storage in enumerate(sorted(copies.get(name, ()), key=_digits, reverse=True)):
            key = fresh(f"{name}@{storage.name}") if rank else name
            entry: dict[str, Any] = {"of": name, "format": storage.name, "shape": array.shape}
            if isinstance(storage, QuantLayout):
                weight = compiled.fitted[name, storage]
                tensors[key], scales, zeros = _narrow_tensors(weight)
                entry |= {"axes": storage.axes, "scales": []}
                for suffix, scale in zip(("_scale", "_scale_2"), scales, strict=False):
                    entry["scales"].append(fresh(key + suffix))
                    tensors[entry["scales"][-1]] = scale
                if zeros is not None:
                    entry["zero_points"] = fresh(f"{key}_zero_point")
                    tensors[entry["zero_points"]] = zeros
                if storage.balance:
                    entry["balance"] = balance_to_json(storage.balance, factors)
            else:
                values = stored_as(graph, name, storage)
                tensors[key] = values if storage.is_native else pack_floats(values, storage)
            if rank or isinstance(storage, QuantLayout) or not storage.is_native:
                entries[key] = entry
    return tensors, entries, factors


def unpacked(
    tensors: Mapping[str, np.ndarray], entries: Entries, factors: Mapping[str, np.ndarray]
) -> tuple[Tensors, dict[tuple[str, Storage], Any]]:
    """Return a Graph's weights and ``prequantized``, or raise ValueError or KeyError."""
    weights = {name: x for name, x in tensors.items() if name not in factors}
    prequantized: dict[tuple[str, Storage], Any] = {}
    for key, entry in entries.items():
        name, shape, tensor = entry["of"], tuple(entry["shape"]), weights.pop(key)
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise ValueError(f"{key} has the shape {shape}")
        if fmt := find_format(entry["format"]):
            _expect(key, tensor, fmt.dtype if fmt.is_native else np.uint8, fmt.bytes(shape))
            values = tensor if fmt.is_native else unpack_floats(tensor, math.prod(shape), fmt)
            prequantized[name, fmt] = values = values.reshape(shape)
        else:
            scales = [weights.pop(each) for each in entry["scales"]]
            zeros = weights.pop(entry["zero_points"]) if "zero_points" in entry else None
            balance = balance_from_json(entry.get("balance"), factors)
            found = _quantized(key, entry, shape, (tensor, scales, zeros), balance)
            prequantized[name, found.layout] = found
            values = found.dequantized() if key == name else tensor
        if key == name:
            weights[name] = values
    for key, entry in entries.items():
        if weights[entry["of"]].shape != tuple(entry["shape"]):
            raise ValueError(f"{key} has another shape than {entry['of']}")
    return weights, prequantized


def _digits(storage: Storage) -> float:
    """Rank a copy by its digits. Scaling loses some for small values."""
    if isinstance(storage, FloatFormat):
        return storage.mantissa_bits
    return storage.format.element.mantissa_bits - 0.5


def _narrow_tensors(weight: QuantizedTensor) -> _Parts:
    if weight.layout.format.super_block:
        return gguf_packing.packed(weight), [], None
    fmt, (first, second, zeros) = weight.layout.format, weight.scales
    scales = [] if first is None else [_encoded(first, fmt.scale)]
    scales += [] if second is None else [second.astype(np.float32)]
    if zeros is not None:
        zeros = pack_elements(zeros.astype(fmt.element.dtype), fmt.element)
    return pack_elements(weight.codes(), fmt.element), scales, zeros


def _encoded(scales: np.ndarray, kind: ScaleType) -> np.ndarray:
    codes = np.frexp(scales)[1] + 126 if kind.dtype == POWER_SCALE.dtype else scales
    return np.asarray(codes).astype(_stored_dtype(kind))


def _stored_dtype(kind: ScaleType) -> np.dtype[Any]:
    """Return the dtype of scales in a file. E8M0, which few readers know, is bytes."""
    return np.dtype(np.uint8) if kind.dtype == POWER_SCALE.dtype else kind.dtype


def _quantized(
    key: str, entry: dict[str, Any], shape: Shape, parts: _Parts, balance: Balance | None
) -> QuantizedTensor:
    (codes, scales, zeros), axes = parts, tuple(entry["axes"])
    if (fmt := find_quant_format(entry["format"])) is None:
        raise ValueError(f"{key} has the unknown format {entry['format']!r}")
    layout, element = QuantLayout(fmt, axes, balance=balance), fmt.element
    if layout.is_whole == bool(axes) or not set(axes) <= set(range(len(shape))):
        raise ValueError(f"{key} has scales along the axes {axes}")
    if fmt.super_block:
        return gguf_packing.unpacked(entry["of"], QuantLayout(fmt, axes), codes, shape)
    if len(scales) != fmt.is_scaled + fmt.scale.has_tensor_scale:
        raise ValueError(f"{key} has {len(scales)} scales")
    if (zeros is None) == fmt.has_zero_point or (balance and not balance.fits(shape)):
        raise ValueError(f"{key} has zero points or factors that do not fit it")

    def elements(name: str, packed: np.ndarray, own: Shape) -> np.ndarray:
        size = -(-math.prod(own) * element.bits // 8)
        _expect(name, packed, np.uint8 if element.bits < 8 else element.dtype, size)
        return unpack_elements(packed, math.prod(own), element).reshape(own)

    found: dict[str, np.ndarray] = {}
    for first in scales[:1]:
        _expect(f"the scale of {key}", first, _stored_dtype(fmt.scale), first.nbytes)
        found["first"] = first.view(fmt.scale.dtype).reshape(layout.scale_shape(shape))
    for second in scales[1:]:
        _expect(f"the second scale of {key}", second, np.float32, 4)
        found["second"] = second.reshape(())
    if zeros is not None:
        found["zeros"] = elements(f"the zero point of {key}", zeros, layout.scale_shape(shape))
    wide = Scales(**{name: x.astype(np.float32).astype(np.float64) for name, x in found.items()})
    return QuantizedTensor(entry["of"], layout, wide, elements(key, codes, shape), is_encoded=True)


def _expect(name: str, tensor: np.ndarray, dtype: Any, size: int) -> None:
    if tensor.dtype != dtype or tensor.nbytes != size:
        raise ValueError(f"{name} must be {size} bytes of {np.dtype(dtype)}")
