"""Telling a batch's samples apart, and holding some of them out."""

from collections.abc import Iterable, Sequence

import numpy as np

from explorer.runtime.batch_pass import Batch

_ONE_IN = 4


def samples_in(batch: Batch) -> int:
    return next((len(x) for x in batch.values() if x.ndim), 1)


def held_out(batches: Sequence[Batch]) -> list[np.ndarray]:
    """Flag every fourth sample, so that sorted data gives both parts some of each kind."""
    sizes = [samples_in(batch) for batch in batches]
    step = max(min(sum(sizes), _ONE_IN), 2)
    flags = np.arange(sum(sizes)) % step == step - 1
    return np.split(flags, np.cumsum(sizes)[:-1])


def separable(flags: np.ndarray, outputs: Iterable[np.ndarray]) -> bool:
    """Whether a batch's outputs can be split by flags for its samples."""
    return len(flags) == 1 or any(y.shape[:1] == flags.shape for y in outputs)
