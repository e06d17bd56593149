"""Weights under a plan as a checkpoint's tensors, and back. docs/exports.md has the layout."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from explorer.formats.floats import FloatFormat, find_format
from explorer.formats.layout import QuantLayout, Shape
from explorer.formats.packing import (
    pack_floats,
    pack_nibbles,
    unpack_floats,
    unpack_nibbles,
)
from explorer.formats.quantized import find_quant_format
from explorer.graph.graph import Graph, Storage
from explorer.graph.recast import stored_as
from explorer.quantize.tensor import QuantizedTensor, quantized
from explorer.runtime.compile import compile

Tensors = dict[str, np.ndarray]
Entries = dict[str, dict[str, Any]]  # For each tensor that is not simply a weight: what it is.

_SCALE_DTYPES = {"float32": np.float32, "e8m0": np.uint8, "e4m3": ml_dtypes.float8_e4m3fn}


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
                tensors[key], scales = _narrow_tensors(quantized(graph, name, storage))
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
    """Return a Graph's weights and variants. Raises ValueError or KeyError if they do not fit."""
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
            prequantized[name, found.layout] = found
            values = found.values() if key == name else tensor
        if key == name:
            weights[name] = values
    for key, entry in entries.items():
        if weights[entry["of"]].shape != tuple(entry["shape"]):
            raise ValueError(f"{key} has another shape than {entry['of']}")
    return weights, prequantized


def _digits(storage: Storage) -> float:
    """A channel's small values have fewer digits than its elements suggest."""
    if isinstance(storage, FloatFormat):
        return storage.mantissa_bits
    return storage.format.element.mantissa_bits - 0.5


def _narrow_tensors(weight: QuantizedTensor) -> tuple[np.ndarray, list[np.ndarray]]:
    fmt = weight.layout.format
    elements = pack_nibbles(weight.elements) if fmt.element.bits == 4 else weight.elements
    if weight.scales is None:
        return elements, []
    scales = np.frexp(weight.scales)[1] + 126 if fmt.scale == "e8m0" else weight.scales
    second = [] if weight.tensor_scale is None else [weight.tensor_scale]
    return elements, [np.asarray(scales).astype(_SCALE_DTYPES[fmt.scale]), *second]


def _quantized(
    key: str, entry: dict[str, Any], shape: Shape, tensor: np.ndarray, scales: list[np.ndarray]
) -> QuantizedTensor:
    fmt, axes = find_quant_format(entry["format"]), tuple(entry["axes"])
    if fmt is None:
        raise ValueError(f"{key} has the unknown format {entry['format']!r}")
    layout, element, count = QuantLayout(fmt, axes), fmt.element, math.prod(shape)
    if layout.is_whole == bool(axes) or not set(axes) <= set(range(len(shape))):
        raise ValueError(f"{key} has scales along the axes {axes}")
    if len(scales) != (0 if fmt.granularity is None else 2 if fmt.scale == "e4m3" else 1):
        raise ValueError(f"{key} has {len(scales)} scales")
    in_nibbles = element.bits == 4
    _expect(key, tensor, np.uint8 if in_nibbles else element.dtype, -(-count * element.bits // 8))
    elements = (unpack_nibbles(tensor, count, element.dtype) if in_nibbles else tensor).reshape(
        shape
    )
    if not scales:
        return QuantizedTensor(layout, elements, None)
    first, *second = scales
    _expect(f"the scale of {key}", first, _SCALE_DTYPES[fmt.scale], first.nbytes)
    first = first.reshape(layout.scale_shape(shape))
    if fmt.scale == "e8m0":
        first = first.view(ml_dtypes.float8_e8m0fnu)
    for each in second:
        _expect(f"the second scale of {key}", each, np.float32, 4)
    return QuantizedTensor(
        layout, elements, first.astype(np.float32), *(x.reshape(()) for x in second)
    )


def _expect(name: str, tensor: np.ndarray, dtype: Any, size: int) -> None:
    if tensor.dtype != dtype or tensor.nbytes != size:
        raise ValueError(f"{name} must be {size} bytes of {np.dtype(dtype)}")
