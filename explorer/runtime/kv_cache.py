"""What a format for the KV cache does to the keys and values that an attention reads."""

import functools
import math
from dataclasses import replace

import numpy as np

from explorer.devices import Array, Device
from explorer.formats.floats import FLOAT16, FLOAT32, FloatFormat
from explorer.formats.kv_cache import CACHE_FORMATS, Cached
from explorer.formats.layout import QuantLayout
from explorer.formats.quantized import QuantFormat
from explorer.graph.attention import attentions_of
from explorer.quantize.scales import fake_quantize
from explorer.runtime.compiled_plan import CompiledPlan

# llama.cpp rotates a head of so many channels, or a multiple: keys whole, and values in pieces.
_LEAST_ROTATION, _ANY_ROTATION = 64, 2**20


def with_cache(compiled: CompiledPlan) -> CompiledPlan:
    if (name := compiled.plan.kv_cache) is None:
        return compiled
    steps, rotates = list(compiled.steps), compiled.plan.target == "llama.cpp"
    for attention in attentions_of(compiled.graph):
        for (index, slot, axis), most in zip(
            attention.operands, (_ANY_ROTATION, _LEAST_ROTATION), strict=True
        ):
            cached = Cached(slot, axis, name, most * rotates)
            steps[index] = replace(steps[index], cached=(*steps[index].cached, cached))
    return replace(compiled, steps=tuple(steps))


def through_cache(device: Device, x: Array, cached: Cached, held_in: FloatFormat) -> Array:
    """Return keys or values as they come back from the cache, in ``held_in``."""
    fmt, xp = CACHE_FORMATS[cached.name], device.xp
    if isinstance(fmt, FloatFormat):
        return x if fmt.holds(held_in) else device.round(device.round(x, fmt), held_in)
    if not fmt.has_blocks:  # Runtimes take a scale of 1.
        return fake_quantize(device, x, QuantLayout(fmt, range=fmt.element.max), None, held_in)
    x = xp.swapaxes(device.round(x, FLOAT32, saturate=True), cached.axis, -1)
    if (size := math.gcd(x.shape[-1], cached.rotation or 1)) < _LEAST_ROTATION:
        y = _in_blocks(device, x, fmt)
    else:
        matrix = device.upload(_hadamard(size))
        y = _in_blocks(device, device.matmul(x.reshape(-1, size), matrix), fmt)
        y = device.matmul(y, matrix).reshape(x.shape)
    return device.from_float32(xp.ascontiguousarray(xp.swapaxes(y, cached.axis, -1)), held_in)


def _in_blocks(device: Device, x: Array, fmt: QuantFormat) -> Array:
    """Round along the last axis, by the quick rule that ggml has for a cache."""
    xp, element, length = device.xp, fmt.element, x.shape[-1]
    padded = xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % fmt.block)])
    blocks = padded.reshape(-1, fmt.block)
    with np.errstate(all="ignore"):
        high, low = blocks.max(1, keepdims=True), blocks.min(1, keepdims=True)
        scales = xp.where(high > -low, high, low) / np.float32(element.lowest)
        codes = xp.rint(blocks / xp.where(scales == 0, np.float32(1), scales))
        y = codes.clip(element.lowest, element.max) * device.widen(device.round(scales, FLOAT16))
    return y.reshape(padded.shape)[..., :length]


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    from scipy.linalg import hadamard

    return (hadamard(size) / math.sqrt(size)).astype(np.float32)
