"""Convolution and pooling of float32 images on the CPU, in tasks that any thread may take."""

import itertools
import math

import numpy as np

from explorer.devices.cpu import buffers
from explorer.devices.cpu.kernels import windows
from explorer.devices.cpu.kernels.compiling import readable
from explorer.devices.cpu.kernels.lanes import WIDTH
from explorer.devices.cpu.parallel import parallel_for, pieces
from explorer.devices.cpu.products import TASK, is_uneven, matmul, slices
from explorer.devices.fusion import Pair, Window2d

# A task gathers columns for a band of one image, or for several small images. There are enough
# for BLAS to reach its speed, and few enough to stay in the cache until it reads them.
_FEWEST_COLUMNS, _GATHERED_VALUES = 512, 2**19
_FILTERS = range(64, 513)  # So many make a task, if the images alone give too few.
_SLIDING_TASK = 2**20  # Values times taps.


def convolve(x: np.ndarray, weight: np.ndarray, window: Window2d, group: int) -> np.ndarray:
    samples, filters, (height, width) = len(x), len(weight), window.output
    if group > 1 and group == x.shape[1]:
        return slide(x, weight.reshape(filters, -1), window)
    matrix = weight.reshape(group, filters // group, -1)
    depth = group * matrix.shape[2]
    wanted = max(_FEWEST_COLUMNS, _GATHERED_VALUES // depth)
    # Where nothing else needs gathering, joining images must pay for the copy.
    fewest = _FEWEST_COLUMNS // 2 if window.is_identity else _FEWEST_COLUMNS
    together = max(fewest, min(wanted, TASK // weight.size)) // (height * width)
    if window.is_identity and (together < 2 or samples == 1):
        y = matmul(matrix, x.reshape(samples, group, -1, height * width))
        return y.reshape(samples, filters, height, width)

    shape = samples, filters, height, width
    if window.is_identity:  # The gather copies one long row sooner than many short ones.
        height, width = 1, height * width
        x = x.reshape(samples, -1, height, width)
        window = window._replace(size=(height, width), output=(height, width))
    x, y = readable(x), buffers.empty((samples, group, filters // group, height * width))
    images = list(
        itertools.product(
            slices(samples, together), pieces(height, wanted // width), pieces(width, wanted)
        )
    )
    shares = _shares(filters // group, len(images), y.size * matrix.shape[2])

    def run(task: tuple[tuple[slice, Pair, Pair], slice]) -> None:
        # Only single rows are cut lengthwise, so a band's places are contiguous.
        (part, rows, span), share = task
        target = y[part, :, share, rows[0] * width + span[0] : (rows[1] - 1) * width + span[1]]
        count, staging = len(target) * target.shape[3], windows.staging(window, rows, span)
        columns = buffers.empty((depth, count + WIDTH))
        windows.gather(x[part], *staging, staging.buffer(), columns)
        columns = columns.reshape(group, depth // group, -1)[..., :count]
        if len(target) == 1:
            np.matmul(matrix[:, share], columns, target[0])
        else:
            product = np.matmul(
                matrix[:, share], columns, buffers.empty((*target.shape[1:3], count))
            )
            target[...] = product.reshape(*product.shape[:2], len(target), -1).transpose(2, 0, 1, 3)

    parallel_for(run, list(itertools.product(images, shares)))
    return y.reshape(shape)


def _shares(filters: int, images: int, multiplications: int) -> list[slice]:
    """Split the filters into enough tasks for the cores. Each task gathers its own columns."""
    count = math.ceil(filters / _FILTERS[-1]) if is_uneven(images) else 1
    most = min(filters // _FILTERS[0], multiplications // (TASK * images))
    while is_uneven(count * images) and count < most:
        count += 1
    return slices(filters, math.ceil(filters / count))


def slide(x: np.ndarray, weights: np.ndarray | None, window: Window2d) -> np.ndarray:
    """Return each window's sum under a row of ``weights`` for each output channel, or maximum."""
    channels = x.shape[1] if weights is None else len(weights)
    y = buffers.empty((len(x), channels, *window.output))
    given = readable(x), readable(np.empty((0, 0), np.float32) if weights is None else weights)
    staging = windows.staging(window, (0, window.output[0]), (0, window.output[1]))

    def run(images: Pair) -> None:
        windows.slide(*given, *staging, staging.buffer(), staging.buffer(), y, *images)

    cost = math.prod(window.output) * math.prod(window.kernel)
    parallel_for(run, pieces(len(x) * channels, _SLIDING_TASK // cost))
    return y
