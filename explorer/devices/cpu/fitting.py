"""The CPU's loops of fitting a weight. ``Fitting`` describes them."""

import functools
import math

import numpy as np

from explorer.devices.cpu.kernels import fitting as kernels
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.parallel import parallel_kernel
from explorer.devices.fitting import Tile, described, divisors, scale_limits
from explorer.formats.elements import Element
from explorer.formats.quantized import QuantFormat

_PART = 2**13  # Values.


def search_scales(
    rows: np.ndarray, importance: np.ndarray | None, block: int, fmt: QuantFormat
) -> tuple[np.ndarray, np.ndarray]:
    shape = len(rows), math.ceil(rows.shape[1] / block)
    scales, zeros = np.empty(shape, np.float32), np.empty(shape, np.float32)
    each = max(_PART // rows.shape[1], 1)
    run = functools.partial(
        kernels.search_scales,
        readable(rows),
        readable(np.ones((1, rows.shape[1]), np.float32) if importance is None else importance),
        block,
        divisors(fmt.element, block),
        (np.float32(fmt.element.lowest), np.float32(fmt.element.max)),
        scale_limits(fmt),
        scales,
        zeros,
        each,
    )
    parallel_kernel(run, math.ceil(len(rows) / each))
    return scales, zeros


def try_grids(
    blocks: np.ndarray,
    importance: np.ndarray,
    steps: np.ndarray,
    offsets: np.ndarray,
    element: Element,
    rounds: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    found, chosen = np.empty((2, len(blocks)), np.float32), np.empty(len(blocks), np.int64)
    each = max(_PART // blocks.shape[1], 1)
    run = functools.partial(
        kernels.try_grids,
        *(readable(x.astype(np.float32, copy=False)) for x in (blocks, importance, steps, offsets)),
        (np.float32(element.lowest), np.float32(element.max)),
        np.array(element.table, np.float32),
        rounds,
        found,
        chosen,
        each,
    )
    parallel_kernel(run, math.ceil(len(blocks) / each))
    return found[0], found[1], chosen


def factor_panel(panel: np.ndarray) -> np.ndarray:
    size = panel.shape[1]
    try:
        square = np.linalg.cholesky(panel[:size])
    except np.linalg.LinAlgError:
        return np.full_like(panel, np.nan)
    return np.concatenate([square, panel[size:] @ np.linalg.inv(square).T])


def round_tile(tile: Tile, element: Element, first: int) -> None:
    kernels.round_tile(*tile, described(element), element.nearest_by_halves, first)
