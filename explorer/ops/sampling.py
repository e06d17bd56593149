"""Reading an image between its pixels, at places that are themselves data."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.ops.helpers import all_but_channels, per_channel, unbroadcast
from explorer.ops.products import matmul
from explorer.ops.registry import op
from explorer.ops.windows import Sizes, Window

_MODES = {"bilinear": "linear", "bicubic": "cubic"}  # As opset 16 named them.
_PADDINGS = ("zeros", "border", "reflection")
_CUBIC_A = -0.75


@dataclass(frozen=True)
class _Sampler:
    """Interpolates ``(N, C, *size)`` to ``(N, C, P)``, given ``(N, P)`` coordinates per axis."""

    x: Array
    places: Sequence[Array]
    mode: str = "linear"
    padding: str = "zeros"
    align_corners: int = 0

    def values(self) -> Array:
        return sum(self._read(index) * math.prod(weights) for index, weights, _ in self._corners())

    def gradients(self, dy: Array) -> tuple[Array, list[Array]]:
        """Return the gradients of ``x`` and of the places."""
        xp, (n, channels) = namespace(dy), self.x.shape[:2]
        dx = xp.zeros((n, channels, math.prod(self.x.shape[2:])), dy.dtype)
        dplaces = [xp.zeros_like(place) for place in self.places]
        leading = xp.arange(n)[:, None, None], xp.arange(channels)[:, None]
        for index, weights, slopes in self._corners():
            xp.add.at(dx, (*leading, index), dy * math.prod(weights))
            read = dy * self._read(index)
            for axis, slope in enumerate(slopes):
                others = math.prod([*weights[:axis], *weights[axis + 1 :]])
                dplaces[axis] += (read * slope * others).sum(1)
        return dx.reshape(self.x.shape), dplaces

    def _read(self, index: Array) -> Array:
        rows = self.x.reshape(*self.x.shape[:2], math.prod(self.x.shape[2:]))
        return namespace(rows).take_along_axis(rows, index, 2)

    def _corners(self) -> Iterator[tuple[Array, Any, Any]]:
        """Each neighbour's flat index, and its weight and that weight's slope on each axis."""
        size = self.x.shape[2:]
        taps = [list(self._taps(p[:, None], n)) for p, n in zip(self.places, size, strict=True)]
        for corner in itertools.product(*taps):
            indices, weights, slopes = zip(*corner, strict=True)
            flat = sum(index * math.prod(size[axis + 1 :]) for axis, index in enumerate(indices))
            yield flat, weights, slopes

    def _taps(self, place: Array, length: int) -> Iterator[tuple[Array, Array, Array]]:
        xp = namespace(place)
        low = xp.floor(place)
        if self.mode == "nearest":
            found = [(xp.rint(self._reflected(place, length)), 1 + 0 * place, 0 * place)]
        elif self.mode == "linear":
            found = [(low, 1 - (place - low), -1), (low + 1, place - low, 1)]
        else:
            found = [(low + step, *_cubic(place - low - step, step)) for step in (-1, 0, 1, 2)]
        for index, weight, slope in found:
            if self.padding == "zeros":
                inside = ((index >= 0) & (index < length)).astype(place.dtype)
                weight, slope = weight * inside, slope * inside
            # fmax and fmin also give a NaN place somewhere to read. Its weight keeps it NaN.
            index = xp.fmin(xp.fmax(self._reflected(index, length), 0), length - 1)
            yield index.astype(np.int64), weight, slope

    def _reflected(self, place: Array, length: int) -> Array:
        low, span = (0, length - 1) if self.align_corners else (-0.5, length)
        if self.padding != "reflection" or not span:
            return place
        xp = namespace(place)
        return low + span - xp.abs(xp.fmod(xp.abs(place - low), 2 * span) - span)


def _cubic(offset: Array, step: int) -> tuple[Array, Array]:
    a, d, sign = _CUBIC_A, abs(offset), 1 if step < 1 else -1
    if step in (0, 1):
        return ((a + 2) * d - (a + 3)) * d * d + 1, sign * (3 * (a + 2) * d - 2 * (a + 3)) * d
    return a * (((d - 5) * d + 8) * d - 4), sign * a * ((3 * d - 10) * d + 8)


def _grid_sampler(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> _Sampler:
    mode = _MODES.get(mode, mode)
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in _PADDINGS:
        raise ValueError(f"there is no mode {mode!r} with padding {padding_mode!r}")
    if grid.shape[-1] != x.ndim - 2 or len(grid) != len(x):
        raise ValueError("the grid needs the input's batch, and a coordinate for each axis")
    points = grid.reshape(len(grid), math.prod(grid.shape[1:-1]), grid.shape[-1])
    places = [
        (points[..., -1 - axis] + 1) / 2 * (length - 1)
        if align_corners
        else ((points[..., -1 - axis] + 1) * length - 1) / 2
        for axis, length in enumerate(x.shape[2:])
    ]
    return _Sampler(x, places, mode, padding_mode, align_corners)


@op("GridSample", signature_of=_grid_sampler)
def grid_sample(x: Array, grid: Array, **attributes: Any) -> Array:
    y = _grid_sampler(x, grid, **attributes).values().reshape(*x.shape[:2], *grid.shape[1:-1])
    return y if x.dtype.kind == "f" else y.astype(x.dtype)


@grid_sample.gradient
def _(dy: Array, y: Array, x: Array, grid: Array, **attributes: Any) -> tuple[Array, ...]:
    sampler = _grid_sampler(x, grid, **attributes)
    dx, dplaces = sampler.gradients(dy.reshape(*x.shape[:2], -1))
    spans = [(length - bool(sampler.align_corners)) / 2 for length in x.shape[2:]]
    dgrid = [dplace * span for dplace, span in zip(dplaces, spans, strict=True)]
    return dx, namespace(x).stack(dgrid[::-1], -1).reshape(grid.shape)


def _deformed(
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    offset_group: int = 1,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> tuple[_Sampler, Array, Array]:
    """Return the sampler of each offset group's columns, their mask, and each group's weights."""
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads)
    rank, taps, count = x.ndim - 2, math.prod(window.kernel), len(x) * offset_group
    if offset.shape != (len(x), offset_group * taps * rank, *window.output):
        raise ValueError(f"the offsets do not fit an output of {window.output}")
    kernel, output = (np.indices(size).reshape(rank, -1) for size in (window.kernel, window.output))
    places = []
    for axis in range(rank):
        regular = kernel[axis, :, None] * window.dilations[axis] - window.before[axis]
        regular = (regular + output[axis] * window.strides[axis]).astype(offset.dtype)
        moved = offset.reshape(count, taps, rank, -1)[:, :, axis] + device_of(x).upload(regular)
        places.append(moved.reshape(count, -1))
    sampler = _Sampler(x.reshape(count, -1, *x.shape[2:]), places)
    rows = weight.reshape(group, len(weight) // group, -1)
    return sampler, 1 if mask is None else mask.reshape(count, 1, -1), rows


@op("DeformConv", signature_of=_deformed)
def deformable_convolution(
    x: Array, weight: Array, offset: Array, bias: Array = None, mask: Array = None, **given: Any
) -> Array:
    sampler, gate, rows = _deformed(x, weight, offset, bias, mask, **given)
    columns = (sampler.values() * gate).reshape(len(x), len(rows), rows.shape[2], -1)
    y = matmul(rows, columns).reshape(len(x), len(weight), *offset.shape[2:])
    return y if bias is None else y + per_channel(bias, y.ndim)


@deformable_convolution.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array = None,
    mask: Array = None,
    **given: Any,
) -> tuple[Array, ...]:
    sampler, gate, rows = _deformed(x, weight, offset, bias, mask, **given)
    sampled, dgrouped = sampler.values(), dy.reshape(len(x), *rows.shape[:2], -1)
    columns = (sampled * gate).reshape(len(x), len(rows), rows.shape[2], -1)
    dcolumns = matmul(rows.swapaxes(1, 2), dgrouped).reshape(sampled.shape)
    dx, dplaces = sampler.gradients(dcolumns * gate)
    by_tap = [each.reshape(len(each), math.prod(weight.shape[2:]), -1) for each in dplaces]
    return (
        dx.reshape(x.shape),
        matmul(dgrouped, columns.swapaxes(2, 3)).sum(0).reshape(weight.shape),
        namespace(x).stack(by_tap, 2).reshape(offset.shape),
        dy.sum(all_but_channels(dy.ndim)),
        None if mask is None else unbroadcast(dcolumns * sampled, gate.shape).reshape(mask.shape),
    )
