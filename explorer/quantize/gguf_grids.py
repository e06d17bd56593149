"""Choosing the scales and offsets of GGUF's block types, for the least weighted squared error."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from explorer.formats.elements import Element
from explorer.formats.floats import FLOAT16
from explorer.formats.layout import QuantLayout, Shape
from explorer.formats.quantized import QuantFormat

_CHUNK = 2**18  # Values at a time.
_TRIED = 16  # Candidates for a block, as many as the kernel takes at once.
_ROUNDS = 3  # Of choosing codes, and then the scale and the offset that suit them best.


@dataclass(frozen=True)
class Grid:
    """With a row for each super-block. A value is its element times a step, plus an offset."""

    scale: np.ndarray  # One float16 value for each.
    levels: np.ndarray  # Whole numbers, one for each block. They multiply the scale.
    offset: np.ndarray
    offset_levels: np.ndarray

    @cached_property
    def steps(self) -> np.ndarray:
        return np.multiply(self.scale, self.levels, dtype=np.float32)

    @cached_property
    def offsets(self) -> np.ndarray:
        found = np.multiply(self.offset, self.offset_levels, dtype=np.float32)
        return np.broadcast_to(found, self.steps.shape)


def as_rows(x: np.ndarray, layout: QuantLayout) -> np.ndarray:
    """Return a row for each output channel, with zeros up to a whole number of super-blocks."""
    outer, length, inner = folded = layout.folded(x.shape)
    rows = x.reshape(folded).swapaxes(1, 2).reshape(outer * inner, length)
    spare = -length % layout.format.super_block
    return np.pad(rows, ((0, 0), (0, spare))) if spare else rows


def from_rows(rows: np.ndarray, layout: QuantLayout, shape: Shape) -> np.ndarray:
    outer, length, inner = layout.folded(shape)
    return np.ascontiguousarray(
        rows[:, :length].reshape(outer, inner, length).swapaxes(1, 2)
    ).reshape(shape)


def row_chunks(rows: np.ndarray) -> list[slice]:
    count = max(_CHUNK // max(rows.shape[1], 1), 1)
    return [slice(start, start + count) for start in range(0, len(rows) if rows.size else 0, count)]


def best_grid(rows: np.ndarray, importance: np.ndarray, fmt: QuantFormat) -> Grid:
    """Search a grid for finite float32 rows. ``importance`` weights each value's squared error."""
    from explorer.devices.cpu.fitting import try_grids

    element, levels, count = fmt.element, fmt.scale.levels, rows.size // fmt.super_block
    blocks = np.ascontiguousarray(rows).reshape(-1, fmt.block)
    weights = np.ascontiguousarray(importance, np.float32).reshape(blocks.shape)

    def best(steps: np.ndarray, offsets: np.ndarray, rounds: int) -> list[np.ndarray]:
        found = try_grids(blocks, weights, steps, offsets, element, rounds)
        return [each.reshape(count, -1) for each in found]

    steps, offsets, _ = best(*_starts(blocks, fmt), _ROUNDS)
    if levels is None:
        ones = np.ones((count, 1), np.int8)
        return Grid(_half(steps), ones, _half(offsets), ones)
    if levels.is_unsigned:
        scale, offset = (
            _half(x.max(1, keepdims=True).clip(0) / levels.max) for x in (steps, -offsets)
        )
        up, down = np.mgrid[-1:3, -2:2].reshape(2, _TRIED)
    else:  # The sign is free, so the extreme gets the one level that the positive side lacks.
        scale, offset = _half(_extremes(steps) / levels.lowest), np.zeros((count, 1), np.float32)
        up, down = np.arange(_TRIED) - _TRIED // 2, np.zeros(_TRIED)
    tried = _near(steps, scale, up, levels), -_near(-offsets, offset, down, levels)
    steps, offsets = (
        (x * unit[..., None]).reshape(-1, _TRIED)
        for x, unit in zip(tried, (scale, offset), strict=True)
    )
    chosen = best(steps, offsets, 1)[2]
    own, of_offsets = (np.take_along_axis(x, chosen[..., None], 2)[..., 0] for x in tried)
    return Grid(scale, own.astype(np.int8), offset, of_offsets.astype(np.int8))


def nearest_codes(rows: np.ndarray, grid: Grid, element: Element) -> np.ndarray:
    steps, offsets = grid.steps[..., None], grid.offsets[..., None]
    with np.errstate(over="ignore"):
        scaled = (rows.reshape(*grid.steps.shape, -1) - offsets) / np.where(steps, steps, 1)
    scaled = scaled.clip(element.lowest, element.max)
    if element.table:
        return element.nearest_by_halves[np.floor(2 * (scaled - element.lowest)).astype(np.int16)]
    return np.asarray(np.rint(scaled))


def _starts(blocks: np.ndarray, fmt: QuantFormat) -> tuple[np.ndarray, np.ndarray]:
    """Return the first steps and offsets to try, around those that just hold each block."""
    element = fmt.element
    if element.is_unsigned:
        low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
        low = np.minimum(low, 0) if fmt.scale.levels else low  # Those have no positive offset.
        steps = (high / 2 - low / 2) / (element.max + np.linspace(-0.8, 2.2, _TRIED)) * 2
        return steps, high / 2 + low / 2 - steps * element.max / 2
    gap = (element.max - element.lowest) / (2**element.bits - 1)
    below, above = np.linspace(-1, 1.5, 11), np.linspace(-0.35, 1.1, 5)
    steps = _extremes(blocks) / np.r_[element.lowest - gap * below, element.max + gap * above]
    return steps, np.zeros_like(steps)


def _near(wanted: np.ndarray, unit: np.ndarray, moves: np.ndarray, levels: Element) -> np.ndarray:
    nearest = np.rint(wanted / np.where(unit, unit, np.inf))
    return np.asarray((nearest[..., None] + moves).clip(levels.lowest, levels.max))


def _extremes(x: np.ndarray) -> np.ndarray:
    """Return each row's value of the largest magnitude, with its sign."""
    return np.take_along_axis(x, abs(x).argmax(1)[:, None], 1)


def _half(x: np.ndarray) -> np.ndarray:
    return np.asarray(x.clip(-FLOAT16.max, FLOAT16.max).astype(np.float16), np.float32)
