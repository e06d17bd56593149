"""Comparing large tables of class scores, such as a language model's logits."""

import functools
import math

import numpy as np

from explorer.devices.cpu.kernels import rows
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.parallel import parallel_kernel

_PART = 2**13  # Values.


def divergences(y: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return KL(reference ‖ y) for each row of float64 logits. It is finite only if they are."""
    found, peaks = np.empty(len(y)), np.stack([y.max(1), reference.max(1)])
    each = max(_PART // y.shape[1], 1)
    run = functools.partial(rows.divergences, readable(y), readable(reference), peaks, found, each)
    parallel_kernel(run, math.ceil(len(y) / each))
    return found
