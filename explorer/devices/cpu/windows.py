"""Depthwise convolution and pooling of float32 images on the CPU, in tasks for any thread."""

import math

import numpy as np

from explorer.devices.cpu import buffers
from explorer.devices.cpu.kernels import windows
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.parallel import parallel_for, pieces
from explorer.devices.fusion import Pair, Window2d

_SLIDING_TASK = 2**20  # Values times taps.


def slide(x: np.ndarray, weights: np.ndarray | None, window: Window2d) -> np.ndarray:
    """Return each window's sum under a row of ``weights`` for each output channel, or maximum."""
    channels = x.shape[1] if weights is None else len(weights)
    y = buffers.empty((len(x), channels, *window.output))
    given = readable(x), readable(np.empty((0, 0), np.float32) if weights is None else weights)
    staging = windows.staging(window)

    def run(images: Pair) -> None:
        windows.slide(*given, *staging, *np.empty((2, staging.size), np.float32), y, *images)

    cost = math.prod(window.output) * math.prod(window.kernel)
    parallel_for(run, pieces(len(x) * channels, _SLIDING_TASK // cost))
    return y
