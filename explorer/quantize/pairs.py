"""Keeping int8 weights from saturating on x86 processors without VNNI.

Those multiply uint8 by int8 two neighbours at a time, and add each pair in 16 bits. That is exact
for any activations if two neighbouring codes never sum to more than 128.
"""

from types import ModuleType

import numpy as np

from explorer.devices import Array, namespace
from explorer.formats.layout import QuantLayout

_LIMIT = 128


def pairs_of(xp: ModuleType, x: Array, layout: QuantLayout) -> Array:
    """Return a matrix or a convolution's kernel as (output channels, pairs, 2)."""
    rows = x.transpose(_order(x.ndim, layout))
    rows = rows.reshape(len(rows), -1)
    return (xp.pad(rows, ((0, 0), (0, 1))) if rows.shape[1] % 2 else rows).reshape(len(rows), -1, 2)


def pairs_fit(codes: np.ndarray, layout: QuantLayout) -> bool:
    return not _excess(pairs_of(np, codes, layout)).any()


def with_fitting_pairs(codes: Array, layout: QuantLayout) -> Array:
    """Shrink the few pairs that a method has moved just beyond the limit."""
    xp, order = namespace(codes), _order(codes.ndim, layout)
    pairs = pairs_of(xp, codes, layout).copy()
    excess = _excess(pairs)
    pairs[..., 0] -= (excess // 2).astype(codes.dtype)
    pairs[..., 1] -= (excess - excess // 2).astype(codes.dtype)
    rows = pairs.reshape(len(pairs), -1)[:, : codes.size // len(pairs)]
    back = np.argsort(order).tolist()
    return xp.ascontiguousarray(rows.reshape(codes.transpose(order).shape).transpose(back))


def _excess(pairs: Array) -> Array:
    sums = pairs[..., 0].astype(np.int16) + pairs[..., 1]
    return sums - sums.clip(-_LIMIT, _LIMIT)


def _order(rank: int, layout: QuantLayout) -> tuple[int, ...]:
    """The output channels come first. A convolution's input channels lie side by side."""
    return (1, 0) if layout.axes == (0,) else (0, *range(2, rank), 1)
