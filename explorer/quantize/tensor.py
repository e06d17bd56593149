"""Scales and elements: what a narrow format makes of a tensor. docs/formats.md has the rules."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from explorer.devices import CPU, Array, Device
from explorer.devices.base import StatsRequest
from explorer.errors import UnsupportedError
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout, Shape
from explorer.formats.quantized import E4M3, TF32_VALUES
from explorer.graph.graph import Graph

_SMALLEST_E4M3 = E4M3.smallest_normal * 2.0**-E4M3.mantissa_bits
_LARGEST = np.float32(FLOAT32.max)
_PIECE = 1024  # A whole tensor's absmax is taken in pieces, which a GPU does side by side.


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A weight as an export stores it."""

    layout: QuantLayout
    elements: np.ndarray  # In the weight's shape and the element's dtype, not packed.
    # Of `narrowing.scale_shape`, in float32, whichever format holds them. None for tf32.
    scales: np.ndarray | None
    tensor_scale: np.ndarray | None = None  # nvfp4's second scale, which multiplies the first.

    def values(self) -> np.ndarray:
        """Return the float32 values that it stands for."""
        shape, values = self.elements.shape, self.elements.astype(np.float32)
        if self.scales is None or not values.size:
            return values
        scales = self.scales if self.tensor_scale is None else self.scales * self.tensor_scale
        if self.layout.format.granularity == "block":
            outer, length, inner = self.layout.folded(shape)
            scales = scales.reshape(outer, -1, inner).repeat(self.layout.block(shape), axis=1)
            scales = scales[:, :length].reshape(shape)
        with np.errstate(over="ignore", invalid="ignore"):
            values *= scales
        return np.asarray(values.clip(-_LARGEST, _LARGEST, out=values))


def fake_quantize(
    device: Device,
    x: Array,
    layout: QuantLayout,
    probe: StatsRequest | None = None,
    fmt: FloatFormat = FLOAT32,
) -> Array:
    """Return, in ``fmt``, the values that ``x`` has in a narrow format. A probe counts clipping."""
    scale = None if layout.range is None else float(static_scale(layout))
    if (y := device.narrow_at_once(x, layout, scale, fmt, probe)) is not None:
        return y
    x = device.round(x, FLOAT32, saturate=True)
    if layout.format.granularity is None:
        return device.from_float32(device.round(x, TF32_VALUES, saturate=True, probe=probe), fmt)
    if not x.size:
        return device.from_float32(x, fmt)
    scales = _spread(device, _product(*_scales(device, x, layout)), layout, x.shape)
    blocks, element = x.reshape(layout.folded(x.shape)), layout.format.element
    y = device.quantize_into(fmt, blocks, scales, layout.block(x.shape), element, probe)
    return y.reshape(x.shape)


def quantized(graph: Graph, name: str, layout: QuantLayout) -> QuantizedTensor:
    """Return a weight's elements and scales, which stand for exactly what a run reads."""
    if isinstance(kept := graph.prequantized.get((name, layout)), QuantizedTensor):
        return kept
    x, fmt = CPU.round(graph.stored[name], FLOAT32, saturate=True), layout.format
    if fmt.granularity is None:
        return QuantizedTensor(layout, fake_quantize(CPU, x, layout), None)
    if not fmt.element.has_nan and np.isnan(x).any():
        raise UnsupportedError(
            f"{name} has NaNs, which {fmt} cannot hold. Keep it in a float dtype."
        )
    scales, second = _scales(CPU, x, layout)
    spread = _spread(CPU, _product(scales, second), layout, x.shape)
    blocks, block = x.reshape(layout.folded(x.shape)), layout.block(x.shape)
    elements = CPU.quantize(blocks, spread, block, fmt.element, rescale=False) if x.size else x
    return QuantizedTensor(
        layout,
        elements.reshape(x.shape).astype(fmt.element.dtype),
        np.asarray(scales, np.float32),
        None if second is None else np.asarray(second, np.float32),
    )


@functools.lru_cache(maxsize=4096)
def static_scale(layout: QuantLayout) -> np.float32:
    """Return the scale of an activation whose range was calibrated."""
    return np.float32(_ratio(CPU, np.float64(layout.range), layout.format.element.max))


def _scales(device: Device, x: Array, layout: QuantLayout) -> tuple[Array, Array | None]:
    """They are float64 arrays, since a GPU would flush float32's subnormals to zero."""
    # cuda/quantize.cu has the same rules for blocks, to save launches. Change both together.
    xp, fmt = device.xp, layout.format
    if layout.range is not None:
        return xp.full((), float(static_scale(layout)), np.float64), None
    absmax = _absmax(device, x, layout)
    if fmt.scale == "float32":
        return _ratio(device, absmax, fmt.element.max), None
    if fmt.scale == "e8m0":
        exponents = xp.frexp(absmax)[1] - math.frexp(fmt.element.max)[1]
        exponents = xp.where(absmax > 0, exponents, -127).clip(-127, 127)
        return xp.ldexp(xp.ones_like(absmax), exponents), None
    largest = absmax.max() if absmax.size else xp.zeros((), np.float64)
    second = _ratio(device, largest, fmt.element.max * E4M3.max)
    second = xp.maximum(second, FLOAT32.smallest_normal / _SMALLEST_E4M3)
    wanted = (absmax / _as_float32(fmt.element.max * second)).clip(_SMALLEST_E4M3, E4M3.max)
    if wanted.size:
        flat, one = wanted.astype(np.float32).reshape(1, -1, 1), xp.ones((1, 1, 1), np.float64)
        wanted = device.quantize(flat, one, flat.size, E4M3).astype(np.float64)
    return wanted.reshape(absmax.shape), second


def _absmax(device: Device, x: Array, layout: QuantLayout) -> Array:
    shape = x.shape
    if not x.size:
        return device.xp.zeros(layout.scale_shape(shape), np.float64)
    blocks = x.reshape(layout.folded(shape))
    if layout.is_whole:
        return device.block_absmax(blocks, _PIECE).max()
    absmax = device.block_absmax(blocks, layout.block(shape))
    if layout.format.granularity == "channel":
        absmax = absmax.reshape(_without_span(layout, shape))
        absmax = absmax.max(tuple(layout.summed(shape)), keepdims=True)
    return absmax.reshape(layout.scale_shape(shape))


def _spread(device: Device, scales: Array, layout: QuantLayout, shape: Shape) -> Array:
    """Return a scale for each block of the layout."""
    if layout.format.granularity == "channel" and not layout.is_whole:
        scales = device.xp.broadcast_to(scales, _without_span(layout, shape))
    outer, _, inner = layout.folded(shape)
    return (
        device.xp.ascontiguousarray(scales).reshape(outer, -1, inner) if outer * inner else scales
    )


def _without_span(layout: QuantLayout, shape: Shape) -> Shape:
    start, stop = layout.span(shape)
    return (*shape[:start], *[1] * (stop - start), *shape[stop:])


def _ratio(device: Device, absmax: Array, largest: float) -> Array:
    scale = device.xp.maximum(absmax / largest, FLOAT32.smallest_normal)
    return _as_float32(device.xp.where(absmax > 0, scale, 1.0))


def _product(scales: Array, second: Array | None) -> Array:
    return scales if second is None else _as_float32(scales * second)


def _as_float32(x: Array) -> Array:
    return x.astype(np.float32).astype(np.float64)
