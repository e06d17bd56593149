"""Choosing a tensor's scales from its largest magnitudes, and rounding it under them."""

import functools
import math
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU, Array, Device
from explorer.devices.base import StatsRequest
from explorer.formats.elements import E4M3, TF32_VALUES, Element
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout, Shape

_PIECE = 1024  # A whole tensor's absmax is taken in pieces, which a GPU does side by side.


class Scales(NamedTuple):
    """A tensor's scales, in float64 since a GPU would flush float32's subnormals to zero."""

    first: Array | None = None  # Of `layout.scale_shape`. None for a format without scales.
    second: Array | None = None  # The whole tensor's, which multiplies the first.

    def per_block(self, device: Device, layout: QuantLayout, shape: Shape) -> Array:
        """Return the effective scale of each block of ``layout.folded(shape)``."""
        assert self.first is not None
        scales = self.first if self.second is None else _as_float32(self.first * self.second)
        scales = device.upload(scales)
        if layout.has_channels:
            scales = device.xp.broadcast_to(scales, _without_span(layout, shape))
        outer, _, inner = layout.folded(shape)
        return device.xp.ascontiguousarray(scales).reshape(outer, -1, inner)


def fake_quantize(
    device: Device,
    x: Array,
    layout: QuantLayout,
    probe: StatsRequest | None = None,
    fmt: FloatFormat = FLOAT32,
    scales: Scales | None = None,
) -> Array:
    """Round ``x`` to a quantised format, and return those values in ``fmt``.

    Without ``scales``, they follow from ``x`` or a calibrated range. A probe counts clipping.
    """
    fixed = None if layout.range is None else float(static_scale(layout))
    if scales is None and (y := device.fused_quantize(x, layout, fixed, fmt, probe)) is not None:
        return y
    x = device.round(x, FLOAT32, saturate=True)
    if not layout.format.is_scaled:
        return device.from_float32(device.round(x, TF32_VALUES, saturate=True, probe=probe), fmt)
    if not x.size:
        return device.from_float32(x, fmt)
    per_block = (scales or absmax_scales(device, x, layout)).per_block(device, layout, x.shape)
    blocks, element = x.reshape(layout.folded(x.shape)), layout.format.element
    y = device.quantize_into(fmt, blocks, per_block, layout.block(x.shape), element, probe)
    return y.reshape(x.shape)


@functools.lru_cache(maxsize=4096)
def static_scale(layout: QuantLayout) -> np.float32:
    """Return the scale of an activation whose range was calibrated."""
    return np.float32(_ratio(CPU, np.float64(layout.range), layout.format.element.max))


def absmax_scales(device: Device, x: Array, layout: QuantLayout) -> Scales:
    """Return the scales that the format's rule gives a float32 tensor."""
    if not layout.format.is_scaled:
        return Scales()
    if layout.range is not None:
        return Scales(device.xp.full((), float(static_scale(layout)), np.float64))
    rule = _RULES[layout.format.scale.name]
    return rule(device, _absmax(device, x, layout), layout.format.element)


def _float_scales(device: Device, absmax: Array, element: Element) -> Scales:
    return Scales(_ratio(device, absmax, element.max))


def _power_scales(device: Device, absmax: Array, element: Element) -> Scales:
    xp = device.xp
    exponents = xp.frexp(absmax)[1] - math.frexp(element.max)[1]
    exponents = xp.where(absmax > 0, exponents, -127).clip(-127, 127)
    return Scales(xp.ldexp(xp.ones_like(absmax), exponents))


def _two_level_scales(device: Device, absmax: Array, element: Element) -> Scales:
    xp = device.xp
    largest = absmax.max() if absmax.size else xp.zeros((), np.float64)
    second = _ratio(device, largest, element.max * E4M3.max)
    second = xp.maximum(second, FLOAT32.smallest_normal / E4M3.smallest)
    wanted = (absmax / _as_float32(element.max * second)).clip(E4M3.smallest, E4M3.max)
    if wanted.size:
        flat, one = wanted.astype(np.float32).reshape(1, -1, 1), xp.ones((1, 1, 1), np.float64)
        wanted = device.quantize(flat, one, flat.size, E4M3).astype(np.float64)
    return Scales(wanted.reshape(absmax.shape), second)


# cuda/quantize.cu has the same rules for activations, to save launches. Change both together.
_RULES = {"float32": _float_scales, "e8m0": _power_scales, "e4m3": _two_level_scales}


def _absmax(device: Device, x: Array, layout: QuantLayout) -> Array:
    shape = x.shape
    if not x.size:
        return device.xp.zeros(layout.scale_shape(shape), np.float64)
    blocks = x.reshape(layout.folded(shape))
    if layout.is_whole:
        return device.block_absmax(blocks, _PIECE).max()
    absmax = device.block_absmax(blocks, layout.block(shape))
    if layout.has_channels:
        absmax = absmax.reshape(_without_span(layout, shape))
        absmax = absmax.max(tuple(layout.summed(shape)), keepdims=True)
    return absmax.reshape(layout.scale_shape(shape))


def _without_span(layout: QuantLayout, shape: Shape) -> Shape:
    start, stop = layout.span(shape)
    return (*shape[:start], *[1] * (stop - start), *shape[stop:])


def _ratio(device: Device, absmax: Array, largest: float) -> Array:
    scale = device.xp.maximum(absmax / largest, FLOAT32.smallest_normal)
    return _as_float32(device.xp.where(absmax > 0, scale, 1.0))


def _as_float32(x: Array) -> Array:
    return x.astype(np.float32).astype(np.float64)
