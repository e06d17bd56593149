"""Max, average and global pooling."""

import functools
import math
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.devices.fusion import Formula
from explorer.errors import UnsupportedError
from explorer.ops.helpers import check_range, checked_shape, ints
from explorer.ops.registry import op
from explorer.ops.windows import Sizes, Window, as_images


@op("MaxPool", returns=(0, np.int64), counts_outputs=True)
def max_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    storage_order: int = 0,
    strides: Sizes | None = None,
    count: int = 1,
) -> Array:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    padded = window.pad(x, -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    xp = namespace(x)
    y = functools.reduce(xp.maximum, (padded[tap] for tap in window.taps()))
    if count == 1:
        return y
    places = xp.arange(x.size)
    if storage_order:
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1])
        places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    places, found = window.pad(places.reshape(x.shape), -1), xp.full(y.shape, -1)
    for tap in window.taps():
        is_peak = (padded[tap] == y) | (padded[tap] != padded[tap])
        found = xp.where((found < 0) & is_peak, places[tap], found)
    return y, found


@max_pool.fusion
def _(x: Array, *, storage_order: int, **geometry: Any) -> Formula | None:
    y = _pooled(x, _window(x, **geometry), largest=True)
    return None if y is None else Formula.of("copy", y, spare=True)


@max_pool.gradient
def _(dy: Any, y: Any, x: Array, *, storage_order: int, **geometry: Any) -> tuple[Array]:
    dy, y, window = dy[0], y[0], _window(x, **geometry)
    padded, dx = window.pad(x, -math.inf), window.zeros_padded(x)
    # In a tie, the first place in the window takes the whole gradient.
    for tap in window.taps():
        chosen = padded[tap] == y
        dx[tap] += dy * chosen
        dy = dy * ~chosen
    return (window.crop(dx),)


@op("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    window = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    padded = window.pad(x)
    return sum(padded[tap] for tap in window.taps()) / _divisor(x, window, count_include_pad)


@average_pool.fusion
def _(x: Array, *, count_include_pad: int, **geometry: Any) -> Formula | None:
    window = _window(x, **geometry)
    if (sums := _pooled(x, window, largest=False)) is None:
        return None
    divisor = _divisor(sums, window, count_include_pad)
    if isinstance(divisor, float):
        return Formula.of("over_constant", sums, constant=divisor, spare=True)
    return Formula.of("divide", sums, divisor, spare=True)


@average_pool.gradient
def _(dy: Array, y: Array, x: Array, *, count_include_pad: int, **rest: Any) -> tuple[Array]:
    window = _window(x, **rest)
    share, dx = dy / _divisor(x, window, count_include_pad), window.zeros_padded(x)
    for tap in window.taps():
        dx[tap] += share
    return (window.crop(dx),)


@op("MaxUnpool", indices=(1,), sizes=(2,))
def max_unpool(
    x: Array,
    places: Array,
    shape: Any = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    rank = x.ndim - 2
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    size = [
        (length - 1) * strides[axis] + kernel_shape[axis] - pads[axis] - pads[axis + rank]
        for axis, length in enumerate(x.shape[2:])
    ]
    shape = checked_shape((*x.shape[:2], *size) if shape is None else shape)
    check_range(places, math.prod(shape))
    y = namespace(x).zeros(math.prod(shape), x.dtype)
    y[places] = x
    return y.reshape(shape)


max_unpool.gradient(lambda dy, y, x, places, *_shape: (dy.ravel()[places],))


@op("LpPool")
def lp_pool(x: Array, *, p: int = 2, **geometry: Any) -> Array:
    window = _window(x, **geometry)
    powers = window.pad(abs(x) ** p)
    return sum(powers[tap] for tap in window.taps()) ** (1 / p)


@lp_pool.gradient
def _(dy: Array, y: Array, x: Array, *, p: int, **geometry: Any) -> tuple[Array]:
    window = _window(x, **geometry)
    share, dx = dy / (y + (y == 0)) ** (p - 1), window.zeros_padded(x)
    for tap in window.taps():
        dx[tap] += share
    return (window.crop(dx) * namespace(x).sign(x) * abs(x) ** (p - 1),)


@op("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return (abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@global_lp_pool.gradient
def _(dy: Array, y: Array, x: Array, *, p: int) -> tuple[Array]:
    return (dy * namespace(x).sign(x) * (abs(x) / (y + (y == 0))) ** (p - 1),)


@op("Col2Im", sizes=(1, 2))
def columns_to_image(
    x: Array,
    size: Any,
    kernel: Any,
    *,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    window = Window.over(ints(size), ints(kernel), dilations=dilations, pads=pads, strides=strides)
    return window.fold(x)


@columns_to_image.gradient
def _(dy: Array, y: Array, x: Array, size: Any, kernel: Any, **geometry: Any) -> tuple[Array]:
    return (Window.over(ints(size), ints(kernel), **geometry).unfold(dy),)


@op("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@global_average_pool.gradient
def _(dy: Array, y: Array, x: Array) -> tuple[Array]:
    return (namespace(x).broadcast_to(dy / math.prod(x.shape[2:]), x.shape),)


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@global_max_pool.gradient
def _(dy: Array, y: Array, x: Array) -> tuple[Array]:
    places = x.reshape(*x.shape[:2], -1)
    chosen = places.argmax(2)[..., None] == namespace(x).arange(places.shape[2])
    return (dy * chosen.reshape(x.shape),)


def _window(x: Array, kernel_shape: Sizes, **geometry: Any) -> Window:
    return Window.over(x.shape[2:], kernel_shape, **geometry)


def _pooled(x: Array, window: Window, *, largest: bool) -> Array | None:
    if (planar := window.as_2d) is None:
        return None
    y = device_of(x).pool(as_images(x), planar, largest=largest)
    return y.reshape(*x.shape[:2], *window.output)


def _divisor(x: Array, window: Window, include_padding: int) -> Array:
    """Count the values in each window. The overhang of ``ceil_mode`` never counts."""
    counts = []
    for axis, length in enumerate(window.size):
        low, high = window.before[axis], window.after[axis]
        starts = np.arange(window.output[axis]) * window.strides[axis] - low
        places = starts[:, None] + np.arange(window.kernel[axis]) * window.dilations[axis]
        inside = places < length + high if include_padding else (places >= 0) & (places < length)
        if include_padding and window.dilations[axis] > 1 and not inside.all():
            raise UnsupportedError(
                "ONNX and ONNX Runtime disagree on a dilated window that overhangs the padding"
            )
        counts.append(inside.sum(1))
    divisor = functools.reduce(np.multiply.outer, counts).astype(x.dtype)
    return float(divisor.max()) if np.ptp(divisor) == 0 else device_of(x).upload(divisor)
