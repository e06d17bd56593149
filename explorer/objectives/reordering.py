"""Noticing that an output has another length than the reference's, or its rows in another order."""

from dataclasses import dataclass

import numpy as np

_MOST_WORK = 2**27  # Values that are compared to match the rows of one sample.
_EXPLAINED = 0.5  # Matching the rows must leave at most this share of the error.


@dataclass(frozen=True)
class Mismatch:
    shape: tuple[int, ...]
    expected: tuple[int, ...]  # The reference's.
    moved: int = 0  # If the shapes are equal, how many rows changed places.
    batches: int = 1  # In how many it happened. The rest is of the first.


def rows_moved(y: np.ndarray, reference: np.ndarray, *, single_values: bool) -> int:
    """Return how many rows changed places along some axis, if that explains most of the error.

    Sorting makes any two long lists of numbers alike, so ``single_values`` says whether a row may
    be one number.
    """
    if np.array_equal(y, reference) or not (np.isfinite(y).all() and np.isfinite(reference).all()):
        return 0
    found = [
        _matched(y, reference, axis)
        for axis, count in enumerate(y.shape[:3])
        if count > 1
        and (single_values or y.size > np.prod(y.shape[: max(axis + 1, 2)]) or axis < y.ndim - 1)
        and count * y[(0,) * min(axis, 1)].size <= _MOST_WORK
    ]
    left, moved = min(found, default=(1, 0))
    return moved if left <= _EXPLAINED else 0


def _matched(y: np.ndarray, reference: np.ndarray, axis: int) -> tuple[float, int]:
    """Pair each sample's rows at the least error. Return the share left, and how many moved."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    before, after, moved = 0.0, 0.0, 0
    metric = "sqeuclidean" if y.dtype.kind == "f" else "hamming"
    for pair in zip(y, reference, strict=True) if axis else [(y, reference)]:
        a, b = (np.moveaxis(x, max(axis - 1, 0), 0).reshape(y.shape[axis], -1) for x in pair)
        costs = np.nan_to_num(cdist(a, b, metric))
        rows, columns = linear_sum_assignment(costs)
        before, after = before + costs.trace(), after + costs[rows, columns].sum()
        moved += int((costs[rows, columns] != costs.diagonal()).sum())
    return (float(np.sqrt(after / before)) if before else 1), moved
