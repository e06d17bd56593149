"""Comparing large tables of class scores, such as a language model's logits."""

import functools
import math

import numpy as np

from explorer.devices.cpu.kernels import scores
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.parallel import parallel_kernel
from explorer.devices.statistics import ScoreRows

_PART = 2**13  # Values.


def compare(y: np.ndarray, reference: np.ndarray, floor: float) -> np.ndarray:
    found, each = np.empty((len(y), len(ScoreRows._fields))), max(_PART // y.shape[1], 1)
    run = functools.partial(scores.compare, readable(y), readable(reference), floor, found, each)
    parallel_kernel(run, math.ceil(len(y) / each))
    return found
