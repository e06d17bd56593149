"""Convolution and pooling of images on the GPU."""

import functools
import itertools
import math
from typing import Any

import cupy
import numpy as np

from explorer.devices.base import Array, Device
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
from explorer.devices.fusion import Window2d


def convolve(x: Array, weight: Array, window: Window2d, group: int, device: Device) -> Array:
    """Convolve by a gather and a product. In memory, the result has its channels outermost."""
    x, filters, places = contiguous(x), len(weight), math.prod(window.output)
    if group > 1 and group == x.shape[1]:
        return slide(x, contiguous(weight), window, largest=False)
    matrix = weight.reshape(group, filters // group, -1)
    if window.is_identity and group == 1:
        y = device.matmul(matrix, x.reshape(len(x), -1, places))
        return y.reshape(len(x), -1, *window.output)

    depth = matrix.shape[2]
    step, products = max(device.workspace_values // (group * depth * places), 1), []
    for part in (x[start : start + step] for start in range(0, len(x), step)):
        columns = cupy.empty((group, depth, len(part) * places), x.dtype)
        threads, kind = len(part) * x.shape[1] * places, np.int64(KINDS[x.dtype])
        gather = _kernel("gather", index_type(threads))
        launch(gather, threads, _record(part, window), part, kind, columns)
        products.append(device.matmul(matrix, columns))
    y = products[0] if len(products) == 1 else cupy.concatenate(products, 2)
    return y.reshape(filters, len(x), *window.output).swapaxes(0, 1)


def slide(x: Array, weights: Array | None, window: Window2d, *, largest: bool) -> Array:
    x = contiguous(x)
    repeats = 1 if weights is None else len(weights) // x.shape[1]
    y = cupy.empty((len(x), x.shape[1] * repeats, *window.output), np.float32)
    launch(
        _kernel("slide", index_type(y.size)),
        y.size,
        _record(x, window),
        x,
        np.int64(KINDS[x.dtype]),
        NULL if weights is None else weights,
        *map(np.int64, (0 if weights is None else KINDS[weights.dtype], repeats, largest)),
        y,
    )
    return y


def _record(x: Array, window: Window2d) -> np.ndarray:
    return record("14q", *x.shape[:2], *itertools.chain(*window))


@functools.cache
def _kernel(name: str, index: str) -> Any:
    return compiled(source("windows.cu").replace("TYPES", index), name)
