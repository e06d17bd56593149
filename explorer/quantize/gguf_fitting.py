"""Fitting a weight to a block type of GGUF. Only its bytes are put together on the host."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from explorer.devices import Array, device_of
from explorer.errors import UnsupportedError
from explorer.formats.floats import FLOAT32
from explorer.formats.layout import QuantLayout, Shape
from explorer.quantize.gguf_grids import (
    Grid,
    as_rows,
    best_grid,
    from_rows,
    nearest_codes,
    row_chunks,
)
from explorer.quantize.gguf_packing import GgufTensor, unpacked, written
from explorer.quantize.tensor import Draft

# Gives the codes of a weight less its offsets, under its steps. All have the weight's shape.
Rounding = Callable[[Array, Array], Array]
_Chunk = tuple[Grid, Array]  # Of some rows, with their codes.

_LEAST_STEP = np.float32(1e-30)  # In place of zero, by which nothing can be divided.


def nearest(name: str, weight: Array, layout: QuantLayout) -> GgufTensor:
    return _finished(name, layout, weight.shape, _nearest_chunks(name, weight, layout))


def draft(
    name: str,
    weight: Array,
    layout: QuantLayout,
    importance: Array | None = None,
    rounding: Rounding | None = None,
) -> Draft:
    """``importance`` broadcasts against the weight. Without ``rounding``, codes are the nearest."""
    fmt, shape, device = layout.format, weight.shape, device_of(weight)
    xp, (outer, _, inner) = device.xp, layout.folded(shape)

    def whole(pieces: Iterable[Array]) -> Array:
        return from_rows(xp.concatenate(list(pieces)).reshape(outer * inner, -1), layout, shape)

    if rounding is None:
        chunks = list(_nearest_chunks(name, weight, layout))
    else:
        grids = [grid for grid, _ in _grids(name, weight, layout, importance)]
        steps = whole(xp.where(x.steps, x.steps, _LEAST_STEP).repeat(fmt.block) for x in grids)
        shifted = weight - whole(x.offsets.repeat(fmt.block) for x in grids)
        codes = as_rows(rounding(shifted, steps), layout).astype(np.int8, copy=False)
        chunks = [(x, codes[part]) for x, part in zip(grids, row_chunks(codes), strict=True)]

    def values() -> Array:
        return whole(grid.values(codes) for grid, codes in chunks)

    return Draft(values, lambda: _finished(name, layout, shape, chunks))


def _grids(
    name: str, weight: Array, layout: QuantLayout, importance: Array | None
) -> Iterator[tuple[Grid, Array]]:
    """Yield the grid of each chunk of rows, with those rows in float32."""
    fmt, device, rows = layout.format, device_of(weight), as_rows(weight, layout)
    importance = device.xp.ones((), np.float32) if importance is None else importance
    weights = as_rows(device.xp.broadcast_to(importance, weight.shape), layout)
    for part in row_chunks(rows):
        own = device.round(rows[part], FLOAT32, saturate=True)
        if not device.xp.isfinite(own).all():
            raise UnsupportedError(
                f"{name} has NaNs or infinities, which {fmt} cannot hold. Keep it in a float dtype."
            )
        yield best_grid(own, weights[part], fmt), own


def _nearest_chunks(name: str, weight: Array, layout: QuantLayout) -> Iterator[_Chunk]:
    for grid, rows in _grids(name, weight, layout, None):
        yield grid, nearest_codes(rows, grid, layout.format.element).astype(np.int8)


def _finished(name: str, layout: QuantLayout, shape: Shape, chunks: Iterable[_Chunk]) -> GgufTensor:
    fmt = layout.format
    blocks = [np.empty((0, fmt.super_block_bytes), np.uint8)]
    for grid, codes in chunks:
        blocks.append(written(fmt, grid.on_host(), device_of(codes).download(codes)))
    return unpacked(name, layout, np.concatenate(blocks), shape)
