"""Weights under a plan as a checkpoint's tensors, and back. docs/exports.md has the layout."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from explorer.formats.floats import FloatFormat, find_format
from explorer.formats.layout import QuantLayout, Shape
from explorer.formats.packing import pack_elements, pack_floats, unpack_elements, unpack_floats
from explorer.formats.presets import find_quant_format
from explorer.formats.quantized import POWER_SCALE, ScaleType
from explorer.graph.graph import Graph, Storage
from explorer.graph.recast import stored_as
from explorer.quantize.fitting import fitted
from explorer.quantize.scales import Scales
from explorer.quantize.tensor import FitKey, QuantizedTensor
from explorer.runtime.compile import compile

Tensors = dict[str, np.ndarray]
Entries = dict[str, dict[str, Any]]  # For each tensor that is not simply a weight: what it is.


def packed(graph: Graph) -> tuple[Tensors, Entries]:
    """Store each weight once for each format that the graph's own plan needs it in.

    The copy with the most digits keeps the weight's name. Others are like ``weight@float16``.
    """
    copies, taken = compile(graph, graph.plan).copies, set(graph.weights)
    tensors: Tensors = {}
    entries: Entries = {}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for name, array in graph.weights.items():
        tensors[name] = array
        for rank, storage in enumerate(sorted(copies.get(name, ()), key=_digits, reverse=True)):
            key = fresh(f"{name}@{storage.name}") if rank else name
            entry: dict[str, Any] = {"of": name, "format": storage.name, "shape": array.shape}
            if isinstance(storage, QuantLayout):
                tensors[key], scales = _narrow_tensors(
                    fitted(name, array, storage, graph.prequantized)
                )
                entry |= {"axes": storage.axes, "scales": []}
                for suffix, scale in zip(("_scale", "_scale_2"), scales, strict=False):
                    entry["scales"].append(fresh(key + suffix))
                    tensors[entry["scales"][-1]] = scale
            else:
                values = stored_as(graph, name, storage)
                tensors[key] = values if storage.is_native else pack_floats(values, storage)
            if rank or isinstance(storage, QuantLayout) or not storage.is_native:
                entries[key] = entry
    return tensors, entries


def unpacked(
    tensors: Mapping[str, np.ndarray], entries: Entries
) -> tuple[Tensors, dict[tuple[str, Storage], Any]]:
    """Return a Graph's weights and ``prequantized``, or raise ValueError or KeyError."""
    weights = dict(tensors)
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
            found = _quantized(key, entry, shape, tensor, scales)
            prequantized[name, found.key.layout] = found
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


def _narrow_tensors(weight: QuantizedTensor) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a weight's packed codes and its scales."""
    fmt, (first, second) = weight.key.layout.format, weight.host_scales()
    scales = [] if first is None else [_encoded(first, fmt.scale)]
    scales += [] if second is None else [second.astype(np.float32)]
    return pack_elements(weight.codes(), fmt.element), scales


def _encoded(scales: np.ndarray, kind: ScaleType) -> np.ndarray:
    codes = np.frexp(scales)[1] + 126 if kind == POWER_SCALE else scales
    return np.asarray(codes).astype(_stored_dtype(kind))


def _stored_dtype(kind: ScaleType) -> np.dtype[Any]:
    """Return the dtype of scales in a file. E8M0, which few readers know, is bytes."""
    return np.dtype(np.uint8) if kind == POWER_SCALE else kind.dtype


def _quantized(
    key: str, entry: dict[str, Any], shape: Shape, tensor: np.ndarray, scales: list[np.ndarray]
) -> QuantizedTensor:
    fmt, axes = find_quant_format(entry["format"]), tuple(entry["axes"])
    if fmt is None:
        raise ValueError(f"{key} has the unknown format {entry['format']!r}")
    layout, element, count = QuantLayout(fmt, axes), fmt.element, math.prod(shape)
    if layout.is_whole == bool(axes) or not set(axes) <= set(range(len(shape))):
        raise ValueError(f"{key} has scales along the axes {axes}")
    if len(scales) != fmt.is_scaled + fmt.scale.has_tensor_scale:
        raise ValueError(f"{key} has {len(scales)} scales")
    size = -(-count * element.bits // 8)
    _expect(key, tensor, np.uint8 if element.bits < 8 else element.dtype, size)
    found = []
    for first in scales[:1]:
        _expect(f"the scale of {key}", first, _stored_dtype(fmt.scale), first.nbytes)
        found.append(first.view(fmt.scale.dtype).reshape(layout.scale_shape(shape)))
    for second in scales[1:]:
        _expect(f"the second scale of {key}", second, np.float32, 4)
        found.append(second.reshape(()))
    return QuantizedTensor(
        FitKey(entry["of"], layout, ("stored",)),
        Scales(*(each.astype(np.float32).astype(np.float64) for each in found)),
        unpack_elements(tensor, count, element).reshape(shape),
        is_encoded=True,
    )


def _expect(name: str, tensor: np.ndarray, dtype: Any, size: int) -> None:
    if tensor.dtype != dtype or tensor.nbytes != size:
        raise ValueError(f"{name} must be {size} bytes of {np.dtype(dtype)}")
