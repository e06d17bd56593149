"""Operators that MXNet has, and that ONNX can express only when shapes are known, or not at all."""

from typing import Any

import numpy as np

from explorer.devices import Array, device_of
from explorer.ops.products import matmul
from explorer.ops.registry import op


@op("SwapAxes", moves=True)
def swap_axes(x: Array, *, axes: list[int]) -> Array:
    return x.swapaxes(*axes)


swap_axes.gradient(lambda dy, y, x, *, axes: (dy.swapaxes(*axes),))


def _averaging(x: Array, length: int, count: int) -> Array:
    """Return the ``(count, length)`` matrix that averages an axis into ``count`` bins."""
    bins, places = np.arange(count)[:, None], np.arange(length)
    inside = (places >= bins * length // count) & (places * count < (bins + 1) * length)
    return device_of(x).upload((inside / inside.sum(1, keepdims=True)).astype(x.dtype))


@op("AdaptiveAveragePool")
def adaptive_average_pool(x: Array, *, size: list[int]) -> Array:
    rows, columns = (_averaging(x, *pair) for pair in zip(x.shape[2:], size, strict=True))
    return matmul(rows, matmul(x, columns.T))


@adaptive_average_pool.gradient
def _(dy: Array, y: Array, x: Array, *, size: list[int]) -> tuple[Array]:
    rows, columns = (_averaging(x, *pair) for pair in zip(x.shape[2:], size, strict=True))
    return (matmul(rows.T, matmul(dy, columns)),)


@op("Gelqf", returns=(0, 0))
def lq_factors(a: Array) -> tuple[Array, Array]:
    """``a = l @ q``, with LAPACK's signs. It runs on the host, so that both devices agree."""
    if a.ndim < 2 or a.shape[-2] > a.shape[-1]:
        raise ValueError("it needs matrices with no more rows than columns")
    q, r = np.linalg.qr(device_of(a).download(a).mT)
    return q.mT, r.mT


@lq_factors.gradient
def _(dy: Any, y: Any, a: Array) -> tuple[Array]:
    device = device_of(a)
    dq, dl, q, lower = (device.download(array) for array in (*dy, *y))
    m = lower.mT @ dl - dq @ q.mT
    symmetric = np.tril(m) + np.tril(m, -1).mT
    return (device.upload(np.linalg.solve(lower.mT, dq + symmetric @ q)),)
