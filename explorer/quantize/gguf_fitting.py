"""Fitting a weight to a block type of GGUF. It is on the host, so all devices make one file."""

from collections.abc import Callable

import numpy as np

from explorer.devices import CPU
from explorer.errors import UnsupportedError
from explorer.formats.floats import FLOAT32
from explorer.formats.layout import QuantLayout
from explorer.quantize.gguf_grids import as_rows, best_grid, from_rows, nearest_codes, row_chunks
from explorer.quantize.gguf_packing import GgufTensor, unpacked, written

# Gives the codes of a weight less its offsets, under its steps. All have the weight's shape.
Rounding = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LEAST_STEP = np.float32(1e-30)  # In place of zero, by which nothing can be divided.


def fitted(
    name: str,
    weight: np.ndarray,
    layout: QuantLayout,
    importance: np.ndarray | None = None,
    rounding: Rounding | None = None,
) -> GgufTensor:
    """``importance`` broadcasts against the weight. Without ``rounding``, codes are the nearest."""
    fmt, shape = layout.format, weight.shape
    rows = as_rows(weight, layout)
    weights = as_rows(
        np.broadcast_to(np.float32(1) if importance is None else importance, shape), layout
    )
    parts, grids, blocks = row_chunks(rows), [], [np.empty((0, fmt.super_block_bytes), np.uint8)]
    for part in parts:
        own = CPU.round(rows[part], FLOAT32, saturate=True)
        if not np.isfinite(own).all():
            raise UnsupportedError(
                f"{name} has NaNs or infinities, which {fmt} cannot hold. Keep it in a float dtype."
            )
        grid = best_grid(own, weights[part], fmt)
        if rounding:
            grids.append(grid)
        else:
            blocks.append(written(fmt, grid, nearest_codes(own, grid, fmt.element)))
    if rounding and grids:

        def spread(values: list[np.ndarray]) -> np.ndarray:
            return from_rows(
                np.concatenate(values).repeat(fmt.block).reshape(rows.shape), layout, shape
            )

        steps = spread([np.where(each.steps, each.steps, _LEAST_STEP) for each in grids])
        codes = as_rows(rounding(weight - spread([each.offsets for each in grids]), steps), layout)
        blocks += [written(fmt, grid, codes[part]) for part, grid in zip(parts, grids, strict=True)]
    return unpacked(name, layout, np.concatenate(blocks), shape)
