"""The GPU's loops of fitting a weight. ``Fitting`` describes them."""

import functools
import math
from typing import Any

import cupy
import numpy as np

from explorer.devices.base import Array
from explorer.devices.cuda.launch import NULL, contiguous, kernel_in, launch, record
from explorer.devices.fitting import Tile, described, divisors, scale_limits
from explorer.formats.elements import Element
from explorer.formats.quantized import QuantFormat


def search_scales(
    rows: Array, importance: Array | None, block: int, fmt: QuantFormat
) -> tuple[Array, Array]:
    scales, zeros = cupy.empty((2, len(rows), math.ceil(rows.shape[1] / block)), np.float32)
    if importance is None:
        importance = cupy.ones((1, rows.shape[1]), np.float32)
    tried = _placed(*divisors(fmt.element, block))
    launch(
        _kernel("search_scales"),
        scales.size,
        *map(contiguous, (rows, importance, tried, scales, zeros)),
        *map(np.int64, (*rows.shape, block, len(importance), len(tried))),
        *map(np.float32, (fmt.element.lowest, fmt.element.max)),
        record("4f", *scale_limits(fmt)),
    )
    return scales, zeros


def try_grids(
    blocks: Array, importance: Array, steps: Array, offsets: Array, element: Element, rounds: int
) -> tuple[Array, Array, Array]:
    found, chosen = cupy.empty((2, len(blocks)), np.float32), cupy.empty(len(blocks), np.int64)
    launch(
        _kernel("try_grids"),
        len(blocks),
        *(cupy.ascontiguousarray(x, np.float32) for x in (blocks, importance, steps, offsets)),
        _placed(*element.table),
        found,
        chosen,
        *map(np.int64, (*blocks.shape, len(element.table), rounds)),
        *map(np.float32, (element.lowest, element.max)),
    )
    return found[0], found[1], chosen


def factor_panel(panel: Array) -> Array:
    lower = cupy.empty(panel.shape, np.float32)
    sizes = map(np.int64, panel.shape)
    launch(_kernel("factor_panel"), len(panel), contiguous(panel), lower, *sizes)
    return lower


def round_tile(tile: Tile, element: Element, first: int) -> None:
    count = tile.carried.shape[1]
    launch(
        _kernel("round_tile"),
        count,
        *(x if x.size else NULL for x in tile),
        _table_of(element),
        record("4f", *described(element)[:4]),
        *map(np.int64, (*tile.targets.shape, count, first)),
    )


def _kernel(name: str) -> Any:
    return kernel_in("fitting.cu", name, "--fmad=false")


@functools.cache
def _table_of(element: Element) -> Array:
    return _placed(*element.nearest_by_halves)


@functools.cache
def _placed(*values: float) -> Array:
    return cupy.asarray(values, np.float32) if values else NULL
