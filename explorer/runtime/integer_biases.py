"""Biases as integer kernels hold them: in int32, as multiples of the two operands' scales.

A nearly dead channel has so small a scale that its bias would overflow, so that scale is raised.
"""

import hashlib
import weakref
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU
from explorer.formats.floats import FLOAT32
from explorer.formats.layout import QuantLayout
from explorer.graph.chains import affine_of, bias_of
from explorer.graph.graph import Graph
from explorer.graph.recast import stored_as
from explorer.graph.weight_uses import Use, readers_of, uses_of
from explorer.quantize.methods.nearest import nearest
from explorer.quantize.scales import Scales, static_scale
from explorer.quantize.tensor import QuantizedTensor
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.fusion import QLINEAR_CONV

_ROOM = 2.0**30  # Of int32's range. The rest is for the sum.
_SLACK = 1.25  # So that a bias which has been made to fit is not found too large again.
_LEAST_GAIN = 1e-12  # A BatchNorm's gain of zero would leave no scale.
_LEAST_SCALE = 1e-12

_Copy = tuple[str, QuantLayout]
_NEAREST: weakref.WeakKeyDictionary[Graph, dict[_Copy, QuantizedTensor]] = (
    weakref.WeakKeyDictionary()
)


class Folded(NamedTuple):
    """A product's result is ``gain * (inputs @ weight) + bias`` for each channel, in float64."""

    gain: np.ndarray
    bias: np.ndarray


def folded(compiled: CompiledPlan, index: int) -> Folded:
    """Join a product's bias with the Add and the BatchNorm that its kernel takes in."""
    nodes, kernel = compiled.graph.nodes, compiled.kernels.get(index)

    def read(at: int, slot: int) -> np.ndarray:
        name, fmt = nodes[at].inputs[slot], compiled.steps[at].reads[slot] or FLOAT32
        if name in compiled.biases:
            return np.asarray(CPU.round(compiled.biases[name], fmt, saturate=True), np.float64)
        return stored_as(compiled.graph, name, fmt).astype(np.float64)

    bias = read(index, 2).reshape(-1) if bias_of(compiled.graph, nodes[index]) else np.zeros(1)
    chain = kernel.chain if kernel else None
    if chain and chain.shift:
        bias = bias + read(*chain.shift).reshape(-1)
    if not chain or (norm := chain.norm) is None:
        return Folded(np.ones(1), bias)
    gain, shift = affine_of(nodes[norm], [read(norm, slot) for slot in range(1, 5)])
    gain = np.where(abs(gain) < _LEAST_GAIN, _LEAST_GAIN, gain)
    return Folded(gain, gain * bias + shift)


def with_integer_biases(compiled: CompiledPlan) -> CompiledPlan:
    if not compiled.plan.calibration.ranges:
        return compiled
    graph, floors, rounded = compiled.graph, dict[_Copy, np.ndarray](), []
    for use in uses_of(graph).products.values():
        if found := _operands(compiled, use):
            (copy, step), (gain, bias) = found, folded(compiled, use.node)
            floors[copy] = np.maximum(floors.get(copy, 0), abs(bias / gain) / (step * _ROOM))
            if use.node in compiled.kernels:
                rounded.append((use.node, copy, step * gain, bias))
    weights = {copy: _weight(compiled, copy) for copy in floors}
    raised = {copy: x for copy, floor in floors.items() if (x := _raised(weights[copy], floor))}
    steps, biases = list(compiled.steps), dict(compiled.biases)
    readers = readers_of(graph) if rounded else {}
    for index, copy, unit, bias in rounded:
        unit = unit * _channel_scales(raised.get(copy, weights[copy]))
        chain = compiled.kernels[index].chain
        assert chain
        at, slot = (chain.norm, 2) if chain.norm else chain.shift or (index, 2)
        name = (*graph.nodes[at].inputs, "")[slot]
        # Any other is too seldom seen, and the step too fine, to need a copy of its own.
        if name in graph.weights and len(readers[name]) == 1 and steps[at].reads[slot] is FLOAT32:
            own = biases.get(name, graph.weights[name]).astype(np.float32)
            change = (np.rint(bias / unit) * unit - bias).reshape(own.shape)
            # What is left of an earlier rounding must not move it again.
            change = np.where(abs(change) > 2 * np.spacing(abs(own)), change, 0)
            biases[name] = (own + change).astype(np.float32)
            marked = steps[at].kernel._replace(bias=_digest(biases[name]))
            steps[at] = replace(steps[at], kernel=marked)
    return _with_weights(replace(compiled, steps=tuple(steps), biases=biases), raised)


def _operands(compiled: CompiledPlan, use: Use) -> tuple[_Copy, float] | None:
    """Return the weight and the inputs' scale of a product whose bias a runtime may make int32."""
    node, narrows = compiled.graph.nodes[use.node], compiled.steps[use.node].narrows
    inputs, weights, kernel = narrows.get(0), narrows.get(1), compiled.kernels.get(use.node)
    if not (inputs and weights and use.read_at == (use.node, 1)) or inputs.range is None:
        return None
    is_integer = inputs.format.element.is_integer and weights.format.element.is_integer
    bias = compiled.graph.stored.get((*node.inputs, "")[2])
    channels = compiled.graph.weights[use.weight].shape[use.summed_first]
    has_bias = bias is not None and bias.shape[-1:] == (bias.size,) == (channels,)
    is_wanted = kernel.op == QLINEAR_CONV if kernel else has_bias and node.op in ("Conv", "Gemm")
    if not (is_wanted and is_integer and weights.has_channels):
        return None
    return (use.weight, weights), static_scale(inputs)[0]


def _weight(compiled: CompiledPlan, copy: _Copy) -> QuantizedTensor:
    if copy in compiled.fitted:
        return compiled.fitted[copy]
    known, (name, layout) = _NEAREST.setdefault(compiled.graph, {}), copy
    if copy not in known:
        known[copy] = nearest(name, compiled.graph.weights[name], layout)
    return known[copy]


def _channel_scales(weight: QuantizedTensor) -> np.ndarray:
    return np.asarray(weight.scales.first).reshape(-1)


def _raised(weight: QuantizedTensor, floors: np.ndarray) -> QuantizedTensor | None:
    """Return the weight with scales that suit its bias, or None if it has them."""
    first, _, zeros = weight.scales
    assert first is not None
    floors = np.broadcast_to(floors, first.size).reshape(first.shape)
    wrong = np.isfinite(floors) & (_SLACK * abs(first) < floors)
    if (first == 1).any():  # That of a channel of zeros, which is too coarse for a bias.
        wrong |= (first == 1) & ~weight.dequantized().any(weight.layout.axes, keepdims=True)
    if not wrong.any():
        return None
    scales = np.where(wrong, np.maximum(floors, _LEAST_SCALE), first)
    scales = scales.astype(np.float32).astype(np.float64)
    source = weight.source
    if weight.is_encoded:
        offset = 0 if zeros is None else zeros.astype(np.float32)
        codes = (source.astype(np.float32) - offset) * (first / scales).astype(np.float32)
        # Towards zero, so that no sum of neighbours grows.
        source = (np.trunc(codes) + offset).astype(source.dtype)
    layout = replace(weight.layout, fit=f"{weight.layout.fit} {_digest(scales).hex()}")
    return replace(weight, layout=layout, scales=Scales(scales, None, zeros), source=source)


def _with_weights(compiled: CompiledPlan, new: dict[_Copy, QuantizedTensor]) -> CompiledPlan:
    if not new:
        return compiled
    layouts: dict[tuple[str, object], QuantLayout] = {copy: x.layout for copy, x in new.items()}
    steps = (
        replace(
            step,
            narrows={at: layouts.get((node.inputs[at], x), x) for at, x in step.narrows.items()},
        )
        if step.narrows
        else step
        for node, step in zip(compiled.graph.nodes, compiled.steps, strict=True)
    )
    copies = {n: tuple(layouts.get((n, x), x) for x in each) for n, each in compiled.copies.items()}
    fitted = {**compiled.fitted, **{(x.name, x.layout): x for x in new.values()}}
    return replace(compiled, steps=tuple(steps), copies=copies, fitted=fitted)


def _digest(x: np.ndarray) -> bytes:
    return hashlib.blake2b(x.tobytes(), digest_size=16).digest()
