"""The geometry of a window that slides over the spatial axes, for convolution and pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from explorer.devices import Array, namespace
from explorer.devices.fusion import Window2d

Sizes = Sequence[int]


@dataclass(frozen=True)
class Window:
    """Each field has a number for each spatial axis of an ``(N, C, *size)`` tensor."""

    size: Sizes
    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes  # Padding.
    after: Sizes
    output: Sizes

    @classmethod
    def over(
        cls,
        size: Sizes,
        kernel: Sizes,
        strides: Sizes | None = None,
        dilations: Sizes | None = None,
        pads: Sizes | None = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> "Window":
        """Work out the padding and the output's size from ONNX's attributes."""
        rank = len(kernel)
        if len(size) != rank:
            raise ValueError(f"the input needs {rank + 2} axes: batch, channels and {rank} more")
        strides, dilations = strides or [1] * rank, dilations or [1] * rank
        before, after, output = [], [], []
        for axis, (length, stride) in enumerate(zip(size, strides, strict=True)):
            reach = dilations[axis] * (kernel[axis] - 1) + 1
            low, high = (pads[axis], pads[axis + rank]) if pads else (0, 0)
            if auto_pad.startswith("SAME"):
                total = max((math.ceil(length / stride) - 1) * stride + reach - length, 0)
                low, high = split_padding(total, auto_pad)
            count = (length + low + high - reach) // stride + 1
            # A last, partial window counts only if it starts within the input.
            if ceil_mode and auto_pad == "NOTSET":
                count = math.ceil((length + low + high - reach) / stride) + 1
                count -= (count - 1) * stride >= length + low
            if count < 1:
                raise ValueError(f"a window of {reach} does not fit an axis of {length}")
            before.append(low)
            after.append(high)
            output.append(count)
        return cls(size, kernel, strides, dilations, before, after, output)

    @property
    def as_2d(self) -> Window2d | None:
        """The window as the devices' kernels take it, or None unless it has one axis or two."""
        if len(self.size) not in (1, 2):
            return None

        def pair(sizes: Sizes, first: int = 1) -> tuple[int, int]:
            return int(sizes[0]) if len(self.size) == 2 else first, int(sizes[len(self.size) - 1])

        steps = map(pair, (self.size, self.kernel, self.strides, self.dilations))
        size, kernel, strides, dilations = steps
        if min(*kernel, *strides, *dilations) < 1:
            raise ValueError("a window's size, strides and dilations must be positive")
        return Window2d(size, kernel, strides, dilations, pair(self.before, 0), pair(self.output))

    def pad(self, x: Array, fill: float = 0) -> Array:
        shape = (*x.shape[:2], *self._padded_size)
        if shape == x.shape and not any(self.before):
            return x
        padded = namespace(x).full(shape, fill, x.dtype)
        inner, outer = self._overlap
        padded[outer] = x[inner]
        return padded

    def zeros_padded(self, like: Array) -> Array:
        return namespace(like).zeros((*like.shape[:2], *self._padded_size), like.dtype)

    def crop(self, padded: Array) -> Array:
        """Undo ``pad``."""
        inner, outer = self._overlap
        x = namespace(padded).zeros((*padded.shape[:2], *self.size), padded.dtype)
        x[inner] = padded[outer]
        return x

    def taps(self) -> Iterator[tuple[Any, ...]]:
        """For each place in the kernel, the subscript of what it sees in the padded input."""
        steps = zip(self.kernel, self.dilations, self.strides, self.output, strict=True)
        slices = [
            [slice(k * gap, k * gap + (count - 1) * stride + 1, stride) for k in range(length)]
            for length, gap, stride, count in steps
        ]
        return ((..., *tap) for tap in itertools.product(*slices))

    def unfold(self, x: Array) -> Array:
        """Gather each window into a column: ``(N, C, *size) -> (N, C * kernel, output)``."""
        padded = self.pad(x)
        steps = padded.strides[2:]
        windows = namespace(x).lib.stride_tricks.as_strided(
            padded,
            (*x.shape[:2], *self.kernel, *self.output),
            (
                *padded.strides[:2],
                *(step * gap for step, gap in zip(steps, self.dilations, strict=True)),
                *(step * stride for step, stride in zip(steps, self.strides, strict=True)),
            ),
        )
        return windows.reshape(len(x), x.shape[1] * math.prod(self.kernel), math.prod(self.output))

    def fold(self, columns: Array) -> Array:
        """The transpose of ``unfold``: add each column back where it came from."""
        taps = math.prod(self.kernel)
        columns = columns.reshape(len(columns), columns.shape[1] // taps, taps, *self.output)
        padded = self.zeros_padded(columns)
        for index, tap in enumerate(self.taps()):
            padded[tap] += columns[:, :, index]
        return self.crop(padded)

    @property
    def _padded_size(self) -> list[int]:
        axes = zip(self.output, self.strides, self.kernel, self.dilations, strict=True)
        return [(count - 1) * stride + gap * (k - 1) + 1 for count, stride, k, gap in axes]

    @property
    def _overlap(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The part that the input and its padded form share, as a subscript of each."""
        inner, outer = [], []
        for length, low, padded in zip(self.size, self.before, self._padded_size, strict=True):
            start = max(-low, 0)
            stop = max(min(length, padded - low), start)
            inner.append(slice(start, stop))
            outer.append(slice(start + low, stop + low))
        return (..., *inner), (..., *outer)


def as_images(x: Array) -> Array:
    """Give a tensor with one spatial axis a height of 1, as a Window2d has it."""
    return x if x.ndim == 4 else x[:, :, None]


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)
