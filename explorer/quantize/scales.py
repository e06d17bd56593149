"""Choosing a tensor's scales by its format's rule, and rounding it under them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from explorer.devices import CPU, Array, Device, device_of
from explorer.devices.base import StatsRequest
from explorer.formats.balance import Balance
from explorer.formats.elements import E4M3, TF32_VALUES, Element
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout, Shape
from explorer.quantize.pairs import pairs_of

_PIECE = 1024  # A whole tensor's absmax is taken in pieces, which a GPU does side by side.


class Scales(NamedTuple):
    """A tensor's scales, in float64 since a GPU would flush float32's subnormals to zero."""

    first: Array | None = None  # Of `layout.scale_shape`. None for a format without scales.
    second: Array | None = None  # The whole tensor's, which multiplies the first.
    zeros: Array | None = None  # The zero points, of the first's shape.

    def per_block(
        self, device: Device, layout: QuantLayout, shape: Shape
    ) -> tuple[Array, Array | None]:
        """Return the effective scale and any zero point of each block of the folded shape."""
        assert self.first is not None
        outer, _, inner = layout.folded(shape)

        def arranged(values: Array) -> Array:
            values = device.upload(values)
            if layout.has_channels:
                values = device.xp.broadcast_to(values, _without_span(layout, shape))
            return device.xp.ascontiguousarray(values).reshape(outer, -1, inner)

        scales = self.first if self.second is None else _as_float32(self.first * self.second)
        return arranged(scales), None if self.zeros is None else arranged(self.zeros)

    def per_value(
        self, device: Device, layout: QuantLayout, shape: Shape
    ) -> tuple[Array, Array | None]:
        """Return each value's scale and any zero point, in float32. They may be broadcast views."""
        folded = layout.folded(shape)

        def spread(values: Array) -> Array:
            values = values.astype(np.float32)
            if values.shape[1] > 1:
                values = values.repeat(layout.block(shape), axis=1)[:, : folded[1]]
            return device.xp.broadcast_to(values, folded).reshape(shape)

        scales, zeros = self.per_block(device, layout, shape)
        return spread(scales), None if zeros is None else spread(zeros)

    def on_host(self) -> "Scales":
        return Scales(*(x if x is None else np.asarray(device_of(x).download(x)) for x in self))


def fake_quantize(
    device: Device,
    x: Array,
    layout: QuantLayout,
    probe: StatsRequest | None = None,
    fmt: FloatFormat = FLOAT32,
    scales: Scales | None = None,
    later: bool = False,
) -> Array:
    """Round ``x`` to a quantised format, and return those values in ``fmt``.

    Without ``scales``, they follow from ``x`` or a calibrated range. A probe counts clipping.
    """
    if layout.balance:
        factors = _factors(device, layout.balance, x.ndim)
        x = device.round(x, FLOAT32, saturate=True) / factors
        y = fake_quantize(device, x, layout.unrefined, probe)
        y *= factors
        return device.from_float32(y, fmt)
    fixed = None if layout.range is None else static_scale(layout)
    if scales is None and (y := device.fused_quantize(x, layout, fixed, fmt, probe)) is not None:
        return y
    x = device.round(x, FLOAT32, saturate=True, later=later and bool(scales or fixed))
    if not layout.format.is_scaled:
        return device.from_float32(device.round(x, TF32_VALUES, saturate=True, probe=probe), fmt)
    if not x.size:
        return device.from_float32(x, fmt)
    steps, zeros = (scales or scales_of(device, x, layout)).per_block(device, layout, x.shape)
    is_single = fmt.arithmetic == np.float32
    y = device.quantize(
        x.reshape(layout.folded(x.shape)),
        steps,
        layout.block(x.shape),
        layout.format.element,
        zeros=zeros,
        fmt=fmt if is_single else FLOAT32,
        probe=probe,
        later=later and is_single,
    ).reshape(x.shape)
    return y if is_single else device.from_float32(y, fmt)


@functools.lru_cache(maxsize=4096)
def static_scale(layout: QuantLayout) -> tuple[float, float]:
    """Return the scale and the zero point of an activation whose range was calibrated."""
    ends = np.float64(-layout.low), np.float64(layout.range)
    scale, _, zero = _range_scales(CPU, *ends, layout.format.element)
    return float(np.asarray(scale)), float(np.asarray(zero))


def scales_of(device: Device, x: Array, layout: QuantLayout) -> Scales:
    """Return the scales that the format's rule gives a float32 tensor."""
    fmt, xp = layout.format, device.xp
    if not fmt.is_scaled:
        return Scales()
    if layout.range is not None:
        scale, zero = (xp.full((), each, np.float64) for each in static_scale(layout))
        return Scales(scale, zeros=zero if fmt.has_zero_point else None)
    if fmt.scale.is_searched:
        return best_scales(x, layout)
    if fmt.has_zero_point:
        below, above = (_absmax(device, part(x, 0), layout) for part in (xp.minimum, xp.maximum))
        return _range_scales(device, below, above, fmt.element)
    absmax = _absmax(device, x, layout)
    if layout.paired:
        sums = pairs_of(xp, x, layout).sum(2)
        sums = device.block_absmax(sums[..., None], sums.shape[1])
        absmax = xp.maximum(absmax, sums.reshape(absmax.shape))
    return _RULES[fmt.scale.name](device, absmax, fmt.element)


def best_scales(x: Array, layout: QuantLayout, importance: Array | None = None) -> Scales:
    """Search for the scales with the least squared error, which ``importance`` can weight.

    It broadcasts against ``x``.
    """
    device, fmt, shape = device_of(x), layout.format, layout.scale_shape(x.shape)
    xp = device.xp
    if not x.size:
        return Scales(xp.ones(shape), zeros=xp.zeros(shape) if fmt.has_zero_point else None)
    outer, _, inner = folded = layout.folded(x.shape)
    summed = layout.summed(x.shape)

    def as_rows(values: Array) -> Array:
        values = xp.broadcast_to(values, x.shape)
        if layout.has_channels:
            last = list(range(-len(summed), 0))
            return xp.moveaxis(values, summed, last).reshape(math.prod(shape), -1)
        return values.reshape(folded).swapaxes(1, 2).reshape(outer * inner, -1)

    def arranged(found: Array) -> Array:
        found = found if layout.has_channels else found.reshape(outer, inner, -1).swapaxes(1, 2)
        return found.reshape(shape).astype(np.float64)

    rows, weights = as_rows(x), None if importance is None else as_rows(importance)
    if weights is not None and not weights.strides[0]:
        weights = weights[:1]
    block = min(fmt.block, rows.shape[1]) or rows.shape[1]
    scales, zeros = device.fitting.search_scales(rows, weights, block, fmt)
    return Scales(arranged(scales), zeros=arranged(zeros) if fmt.has_zero_point else None)


@functools.lru_cache(maxsize=1024)
def _factors(device: Device, balance: Balance, rank: int) -> Array:
    return device.upload(balance.shaped((1,) * rank))


def _range_scales(device: Device, below: Array, above: Array, element: Element) -> Scales:
    """Spread the codes from ``-below`` to ``above``, with one of them exactly zero."""
    scales = _ratio(device, below + above, element.max)
    return Scales(scales, zeros=device.xp.rint(below / scales).clip(0, element.max))


def _float_scales(device: Device, absmax: Array, element: Element) -> Scales:
    return Scales(_ratio(device, absmax, element.max))


def _power_scales(device: Device, absmax: Array, element: Element, up: bool = False) -> Scales:
    xp = device.xp
    (digits, exponents), (most_digits, top) = xp.frexp(absmax), math.frexp(element.max)
    exponents = exponents - top + (digits > most_digits if up else 0)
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
_RULES: dict[str, Callable[[Device, Array, Element], Scales]] = {
    "float32": _float_scales,
    "e8m0": _power_scales,
    "e8m0 up": functools.partial(_power_scales, up=True),
    "e4m3": _two_level_scales,
}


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
