"""How far another run's outputs lie from ours."""

from collections.abc import Sequence

import numpy as np


def distance(expected: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> float:
    """Return the worst output's relative distance, or its share of changed integers."""
    return max(map(distance_of_one, expected, outputs))


def distance_of_one(expected: np.ndarray, y: np.ndarray) -> float:
    if y.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return float((y != expected).sum() / (y.size or 1))
    finite = np.isfinite(expected)
    is_alike = np.array_equal(y[~finite], expected[~finite], equal_nan=True)
    if not is_alike or not np.isfinite(y[finite]).all():
        return np.inf
    got, want = y[finite].astype(np.float64), expected[finite].astype(np.float64)
    unit = max(abs(got).max(initial=0), abs(want).max(initial=0)) or 1
    return float(np.linalg.norm(got / unit - want / unit) / (np.linalg.norm(want / unit) or 1))
