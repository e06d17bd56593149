"""Convolution and pooling of images on the GPU."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from explorer.devices.base import Array
from explorer.devices.cuda.launch import (
    KINDS,
    NULL,
    compiled,
    contiguous,
    index_type,
    launch,
    record,
    source,
)
from explorer.devices.fusion import Sweep


def convolve(
    x: Array,
    weight: Array,
    sweep: Sweep,
    group: int,
    matmul: Callable[[Array, Array], Array],
    workspace_values: int,
) -> Array:
    """The result has its channels outermost in memory, until the pass that rounds it."""
    x, filters, places = contiguous(x), len(weight), math.prod(sweep.output)
    if group > 1 and group == x.shape[1]:
        return slide(x, contiguous(weight), sweep, largest=False)
    matrix = weight.reshape(group, filters // group, -1)
    if sweep.is_identity and group == 1:
        return matmul(matrix, x.reshape(len(x), -1, places)).reshape(len(x), -1, *sweep.output)

    depth = matrix.shape[2]
    step, products = max(workspace_values // (group * depth * places), 1), []
    for part in (x[start : start + step] for start in range(0, len(x), step)):
        columns = cupy.empty((group, depth, len(part) * places), x.dtype)
        threads, kind = len(part) * x.shape[1] * places, np.int64(KINDS[x.dtype])
        launch(
            _kernel("gather", index_type(threads)),
            threads,
            _record(part, sweep),
            part,
            kind,
            columns,
        )
        products.append(matmul(matrix, columns))
    y = products[0] if len(products) == 1 else cupy.concatenate(products, 2)
    return y.reshape(filters, len(x), *sweep.output).swapaxes(0, 1)


def slide(x: Array, weights: Array | None, sweep: Sweep, *, largest: bool) -> Array:
    x = contiguous(x)
    repeats = 1 if weights is None else len(weights) // x.shape[1]
    y = cupy.empty((len(x), x.shape[1] * repeats, *sweep.output), np.float32)
    launch(
        _kernel("slide", index_type(y.size)),
        y.size,
        _record(x, sweep),
        x,
        np.int64(KINDS[x.dtype]),
        NULL if weights is None else weights,
        *map(np.int64, (0 if weights is None else KINDS[weights.dtype], repeats, largest)),
        y,
    )
    return y


def _record(x: Array, sweep: Sweep) -> np.ndarray:
    return record("14q", *x.shape[:2], *itertools.chain(*sweep))


@functools.cache
def _kernel(name: str, index: str) -> Any:
    return compiled(source("windows.cu").replace("TYPES", index), name)
