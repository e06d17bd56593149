"""Bounds on a ratio of sums over samples, such as a squared drift, for further samples like them.

A few samples often make most of a model's error, and a small set is likely to lack them. So the
bound is a Bayesian bootstrap with one more sample, which is worse than any that was seen. For
losses of 0 or 1 that is Clopper and Pearson's bound, and in general Gaffke's.
"""

import math

import numpy as np

_DRAWS = 4000
_MOST_UNITS = 512  # More samples are summed in groups.
# The unseen sample is the worst times a power of (worst / mean). That power is this count over the
# samples', within limits: the fewer there are, the further the tail goes on beyond them.
_TAIL_COUNT, _TAIL_POWERS = 24, (0.2, 1.5)


def upper_bound(
    losses: np.ndarray, sizes: np.ndarray, risk: float, worst: float = 0, tail: float = 1
) -> float:
    """Return what sum(losses) / sum(sizes) exceeds for new samples with at most this probability.

    ``worst`` is a loss for each unit of size that a sample can have, if that is known. ``tail``
    is above 1 for a measure that is known for rare, huge losses.
    """
    if not np.isfinite(losses).all():
        return math.inf
    losses, sizes = losses[(sizes > 0) | (losses != 0)], sizes[(sizes > 0) | (losses != 0)]
    if not sizes.any():
        return math.inf if losses.any() else math.nan
    size, largest = float(sizes.mean()), float(abs(losses).max())
    power = tail * float(np.clip(_TAIL_COUNT / len(losses), *_TAIL_POWERS))
    unseen = worst * size or largest * (largest / (abs(losses).mean() or 1)) ** power
    return _quantile(np.r_[losses, unseen], np.r_[sizes, size], 1 - risk)


def lower_bound(losses: np.ndarray, sizes: np.ndarray, risk: float) -> float:
    """The same from below, for losses that are never negative."""
    return _quantile(np.r_[losses, 0], np.r_[sizes, sizes.mean()], risk)


def _quantile(losses: np.ndarray, sizes: np.ndarray, share: float) -> float:
    rng = np.random.default_rng(0)
    if len(losses) <= _MOST_UNITS:
        weights = rng.standard_exponential((_DRAWS, len(losses)))
    else:  # The largest stay apart. A sum of exponential weights stands for each group of others.
        order = np.argsort(losses)
        ends = np.linspace(0, len(order) - _MOST_UNITS // 2, _MOST_UNITS // 2, endpoint=False)
        starts = np.r_[ends.astype(int), len(order) + np.arange(-_MOST_UNITS // 2, 0)]
        counts = np.diff(starts, append=len(order))
        losses, sizes = (np.add.reduceat(x[order], starts) / counts for x in (losses, sizes))
        weights = rng.standard_gamma(counts, (_DRAWS, len(counts)))
    return float(np.quantile((weights @ losses) / (weights @ sizes), share))
