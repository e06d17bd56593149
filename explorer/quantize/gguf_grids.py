"""Choosing the scales and offsets of GGUF's block types, for the least weighted squared error."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.formats.elements import Element
from explorer.formats.floats import FLOAT16
from explorer.formats.layout import QuantLayout, Shape
from explorer.formats.quantized import QuantFormat

_LARGEST_CHUNK = 2**22  # Values. The search holds about eight times as many.
_TRIED = 16  # Candidates for a block, as many as the kernel takes at once.
_ROUNDS = 3  # Of choosing codes, and then the scale and the offset that suit them best.


@dataclass(frozen=True)
class Grid:
    """With a row for each super-block. A value is its element times a step, plus an offset."""

    scale: Array  # One float16 value for each.
    levels: Array  # Whole numbers, one for each block. They multiply the scale.
    offset: Array
    offset_levels: Array

    @cached_property
    def steps(self) -> Array:
        return self.scale * self.levels.astype(np.float32)

    @cached_property
    def offsets(self) -> Array:
        found = self.offset * self.offset_levels.astype(np.float32)
        return namespace(found).broadcast_to(found, self.steps.shape)

    def values(self, codes: Array) -> Array:
        blocks = codes.reshape(*self.steps.shape, -1)
        return blocks * self.steps[..., None] + self.offsets[..., None]

    def on_host(self) -> "Grid":
        arrays = self.scale, self.levels, self.offset, self.offset_levels
        return Grid(*map(device_of(self.scale).download, arrays))


def as_rows(x: Array, layout: QuantLayout) -> Array:
    """Return a row for each output channel, with zeros up to a whole number of super-blocks."""
    outer, length, inner = folded = layout.folded(x.shape)
    rows = x.reshape(folded).swapaxes(1, 2).reshape(outer * inner, length)
    spare = -length % layout.format.super_block
    return namespace(x).pad(rows, ((0, 0), (0, spare))) if spare else rows


def from_rows(rows: Array, layout: QuantLayout, shape: Shape) -> Array:
    outer, length, inner = layout.folded(shape)
    return (
        namespace(rows)
        .ascontiguousarray(rows[:, :length].reshape(outer, inner, length).swapaxes(1, 2))
        .reshape(shape)
    )


def row_chunks(rows: Array) -> list[slice]:
    values = min(device_of(rows).workspace_values // 4, _LARGEST_CHUNK)
    count = max(values // max(rows.shape[1], 1), 1)
    return [slice(start, start + count) for start in range(0, len(rows) if rows.size else 0, count)]


def best_grid(rows: Array, importance: Array, fmt: QuantFormat) -> Grid:
    """Search a grid for finite float32 rows. ``importance`` weights each value's squared error."""
    device = device_of(rows)
    xp, element, levels = device.xp, fmt.element, fmt.scale.levels
    blocks, count = xp.ascontiguousarray(rows).reshape(-1, fmt.block), rows.size // fmt.super_block
    weights = xp.ascontiguousarray(importance, np.float32).reshape(blocks.shape)

    def best(steps: Array, offsets: Array, rounds: int) -> list[Array]:
        found = device.fitting.try_grids(blocks, weights, steps, offsets, element, rounds)
        return [each.reshape(count, -1) for each in found]

    steps, offsets, _ = best(*_starts(blocks, fmt), _ROUNDS)
    if levels is None:
        ones = xp.ones((count, 1), np.int8)
        return Grid(_half(steps), ones, _half(offsets), ones)
    if levels.is_unsigned:
        # Without abs, the sign of a zero would depend on the device.
        scale, offset = (
            _half(abs(x.max(1, keepdims=True).clip(0)) / levels.max) for x in (steps, -offsets)
        )
        up, down = device.upload(np.mgrid[-1:3, -2:2].reshape(2, _TRIED).astype(np.float32))
    else:  # The sign is free, so the extreme gets the one level that the positive side lacks.
        scale, offset = _half(_extremes(steps) / levels.lowest), xp.zeros((count, 1), np.float32)
        up, down = xp.arange(_TRIED, dtype=np.float32) - _TRIED // 2, xp.zeros(_TRIED, np.float32)
    tried = _near(steps, scale, up, levels), -_near(-offsets, offset, down, levels)
    steps, offsets = (
        (x * unit[..., None]).reshape(-1, _TRIED)
        for x, unit in zip(tried, (scale, offset), strict=True)
    )
    chosen = best(steps, offsets, 1)[2]
    own, of_offsets = (xp.take_along_axis(x, chosen[..., None], 2)[..., 0] for x in tried)
    return Grid(scale, own.astype(np.int8), offset, of_offsets.astype(np.int8))


def nearest_codes(rows: Array, grid: Grid, element: Element) -> Array:
    device, steps, offsets = device_of(rows), grid.steps[..., None], grid.offsets[..., None]
    xp, blocks = device.xp, rows.reshape(*grid.steps.shape, -1)
    with np.errstate(over="ignore"):
        scaled = (blocks - offsets) / xp.where(steps, steps, np.float32(1))
    scaled = scaled.clip(element.lowest, element.max)
    if not element.table:
        return xp.rint(scaled)
    halves = xp.floor(2 * (scaled - element.lowest)).astype(np.int16)
    return device.upload(element.nearest_by_halves)[halves]


def _starts(blocks: Array, fmt: QuantFormat) -> tuple[Array, Array]:
    """Return the first steps and offsets to try, around those that just hold each block."""
    device, element = device_of(blocks), fmt.element
    if element.is_unsigned:
        low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
        low = device.xp.minimum(low, 0) if fmt.scale.levels else low  # None has a positive offset.
        spans = device.upload(element.max + np.linspace(-0.8, 2.2, _TRIED))
        steps = (high / 2 - low / 2) / spans * 2
        return steps, high / 2 + low / 2 - steps * element.max / 2
    gap = (element.max - element.lowest) / (2**element.bits - 1)
    below, above = np.linspace(-1, 1.5, 11), np.linspace(-0.35, 1.1, 5)
    codes = device.upload(np.r_[element.lowest - gap * below, element.max + gap * above])
    steps = _extremes(blocks) / codes
    return steps, device.xp.zeros_like(steps)


def _near(wanted: Array, unit: Array, moves: Array, levels: Element) -> Array:
    xp = namespace(wanted)
    nearest = xp.rint(wanted / xp.where(unit, unit, np.float32(np.inf)))
    return (nearest[..., None] + moves).clip(levels.lowest, levels.max)


def _extremes(x: Array) -> Array:
    """Return each row's value of the largest magnitude, with its sign."""
    return namespace(x).take_along_axis(x, abs(x).argmax(1)[:, None], 1)


def _half(x: Array) -> Array:
    return x.clip(-FLOAT16.max, FLOAT16.max).astype(np.float16).astype(np.float32)
