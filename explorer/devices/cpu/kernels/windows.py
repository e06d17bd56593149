"""Windows that slide over float32 images: padding for convolutions, depthwise sums and pooling.

An image is first copied, with its padding, into a small plane for each phase of the strides.
What one place in the window sees is then contiguous, whatever the strides and dilations.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from explorer.devices.cpu.kernels.compiling import at, helper, kernel, multiply_add
from explorer.devices.cpu.kernels.instructions import Floats, Instruction, Longs, Output, Singles
from explorer.devices.cpu.kernels.lanes import WIDTH, load, store
from explorer.devices.fusion import Window2d

_BLOCK = 1024  # Sums that stay in the first-level cache while every tap is added.


class Staging(NamedTuple):
    # The image's height and width, the strides, a plane's height and width, and the output's.
    sizes: np.ndarray
    corners: np.ndarray  # For each plane, the row and column of the image at which it starts.
    taps: np.ndarray  # For each place in the window, where its values start among the planes.

    @property
    def size(self) -> int:
        """The number of values in the planes of one image."""
        return int(len(self.corners) * self.sizes[4] * self.sizes[5])


@functools.lru_cache(maxsize=1024)
def staging(window: Window2d) -> Staging:
    places = np.indices(window.kernel).reshape(2, -1).T * window.dilations
    shifts, phases = np.divmod(places, window.strides)
    phases, planes = np.unique(phases, axis=0, return_inverse=True)
    height, width = shifts.max(0) + window.output
    return Staging(
        np.array([*window.size, *window.strides, height, width, *window.output], np.int64),
        np.array(phases - window.before, np.int64, order="C"),
        np.array((planes.ravel() * height + shifts[:, 0]) * width + shifts[:, 1], np.int64),
    )


@helper
def _stage(image: Any, sizes: Any, corners: Any, count: int, planes: Any) -> None:
    """Copy an image into the planes, and leave their padding as it is."""
    height, width, down, across = sizes[0], sizes[1], sizes[2], sizes[3]
    for plane in range(count):
        top, left = corners[2 * plane], corners[2 * plane + 1]
        first = max(-(left // across), 0)
        length = min(-((left - width) // across), sizes[5]) - first
        for row in range(max(-(top // down), 0), min(-((top - height) // down), sizes[4])):
            source = at(image, (top + row * down) * width + left + first * across)
            target = at(planes, (plane * sizes[4] + row) * sizes[5] + first)
            if across == 1 and length >= WIDTH:
                for index in range(0, length - WIDTH, WIDTH):
                    store(at(target, index), load(at(source, index)))
                store(at(target, length - WIDTH), load(at(source, length - WIDTH)))
            elif across == 2:
                for index in range(length):
                    target[index] = source[2 * index]
            else:
                for index in range(length):
                    target[index] = source[across * index]


@Instruction
def stage(
    part: int,
    scratch: Singles,
    planes: Output,
    x: Floats,
    sizes: Longs,
    corners: Longs,
    count: int,
    images: int,
    each: int,
) -> None:
    """Give each image ``count`` planes, with zeros as padding. A part is ``each`` images."""
    size = count * sizes[4] * sizes[5]
    for image in range(part * each, min((part + 1) * each, images)):
        target = at(planes, image * size)
        for index in range(size):
            target[index] = 0
        _stage(at(x, image * sizes[0] * sizes[1]), sizes, corners, count, target)


@kernel
def slide(
    x: Any,
    weights: Any,
    sizes: Any,
    corners: Any,
    taps: Any,
    planes: Any,
    sums: Any,
    y: Any,
    first: int,
    stop: int,
) -> None:
    """Give each image of ``y`` the weighted sums of one of ``x``, or with no weights its maxima.

    ``weights`` has a row for each channel of ``y``. ``sums`` is as large as ``planes``.
    """
    pitch, rows, length = sizes[5], sizes[6], sizes[7]
    repeats, span = y.shape[1] // x.shape[1], (rows - 1) * pitch + length
    neutral = np.float32(0 if weights.size else -np.inf)
    for index in range(planes.size):
        planes[index] = neutral
    for image in range(first, stop):
        source = at(x, image // repeats * sizes[0] * sizes[1])
        _stage(source, at(sizes, 0), at(corners, 0), len(corners), at(planes, 0))
        for start in range(0, span, _BLOCK):
            count, found = min(_BLOCK, span - start), at(sums, start)
            for index in range(count):
                found[index] = neutral
            for tap in range(taps.size):
                seen = at(planes, taps[tap] + start)
                if weights.size:
                    weight = weights[image % y.shape[1], tap]
                    for index in range(count):
                        found[index] = multiply_add(seen[index], weight, found[index])
                else:
                    for index in range(count):
                        value, best = seen[index], found[index]
                        found[index] = value if (value > best) | (value != value) else best
        for row in range(rows):
            source, target = at(sums, row * pitch), at(y, (image * rows + row) * length)
            for index in range(length):
                target[index] = source[index]
