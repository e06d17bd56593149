"""Convolution as a gather and a matrix product, in any number of dimensions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from explorer.devices import Array, device_of, namespace
from explorer.devices.fusion import Formula
from explorer.errors import UnsupportedError
from explorer.ops.activations import swish
from explorer.ops.helpers import all_but_channels, per_channel, with_bias
from explorer.ops.products import matmul
from explorer.ops.registry import op
from explorer.ops.windows import Sizes, Window, as_images, split_padding


@op("Conv", product=True)
def convolve(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    window = _window(x, weight, auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides)
    _check_channels(x, weight.shape[1] * group)
    return _add_bias(_gather_and_multiply(x, weight, window, group), bias)


@convolve.fusion
def _(
    x: Array, weight: Array, bias: Array = None, *, group: int, **geometry: Any
) -> Formula | None:
    window = _window(x, weight, **geometry)
    _check_channels(x, weight.shape[1] * group)
    if (planar := window.as_2d) is None or len(weight) % group:
        return None
    y = device_of(x).convolve(as_images(x), as_images(weight), planar, group)
    y = y.reshape(*y.shape[:2], *window.output)
    return with_bias(y, None if bias is None else per_channel(bias, y.ndim))


@convolve.gradient
def _(
    dy: Array, y: Array, x: Array, weight: Array, *_bias: Array, group: int, **rest: Any
) -> tuple[Array, ...]:
    window = _window(x, weight, **rest)
    return (
        _multiply_and_scatter(dy, weight, window, group),
        _weight_gradient(x, dy, window, group).reshape(weight.shape),
        dy.sum(all_but_channels(dy.ndim)),
    )


@convolve.data_gradient
def _(
    dy: Array, y: Array, x: Array, weight: Array, *_bias: Array, group: int, **rest: Any
) -> tuple[Array]:
    return (_multiply_and_scatter(dy, weight, _window(x, weight, **rest), group),)


def _transposed_window(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Window:
    """Return the window of the convolution that would take the output back to ``x``."""
    if x.ndim != weight.ndim:
        raise ValueError(f"the input needs {weight.ndim} axes")
    kernel, rank = weight.shape[2:], x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    size, before, after = [], [], []
    for axis, length in enumerate(x.shape[2:]):
        full = strides[axis] * (length - 1) + dilations[axis] * (kernel[axis] - 1) + 1
        full += output_padding[axis] if output_padding else 0
        low, high = (pads[axis], pads[axis + rank]) if pads else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            excess = full - (output_shape[axis - rank] if output_shape else length * strides[axis])
            if excess < 0 and not output_shape:
                raise UnsupportedError(
                    f"ONNX and ONNX Runtime disagree on {auto_pad} with a stride beyond the "
                    "kernel, so give it pads or an output_shape"
                )
            low, high = split_padding(excess, auto_pad) if excess > 0 else (0, excess)
        size.append(full - low - high)
        before.append(low)
        after.append(high)
    return Window(size, kernel, strides, dilations, before, after, x.shape[2:])


@op("ConvTranspose", product=True, signature_of=_transposed_window)
def convolve_transposed(
    x: Array, weight: Array, bias: Array = None, *, group: int = 1, **geometry: Any
) -> Array:
    window = _transposed_window(x, weight, **geometry)
    _check_channels(x, len(weight))
    return _add_bias(_multiply_and_scatter(x, weight, window, group), bias)


@convolve_transposed.gradient
def _(
    dy: Array, y: Array, x: Array, weight: Array, *_bias: Array, group: int, **rest: Any
) -> tuple[Array, ...]:
    window = _transposed_window(x, weight, **rest)
    return (
        _gather_and_multiply(dy, weight, window, group),
        _weight_gradient(dy, x, window, group).reshape(weight.shape),
        dy.sum(all_but_channels(dy.ndim)),
    )


def _with_past(x: Array, weight: Array, past: Array, dilation: int) -> Array:
    xp, shape = namespace(x), (*x.shape[:2], (weight.shape[2] - 1) * dilation)
    if past is not None and past.shape != shape:
        raise ValueError(f"the state must have the shape {shape}")
    return xp.concatenate([xp.zeros(shape, x.dtype) if past is None else past, x], 2)


@op("CausalConvWithState", returns=(0, 0))
def convolve_causally(
    x: Array,
    weight: Array,
    bias: Array = None,
    past: Array = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    joined, length = _with_past(x, weight, past, dilation), x.shape[2]
    y = sum(
        joined[..., tap * dilation :][..., :length] * weight[..., tap]
        for tap in range(weight.shape[2])
    )
    y = _add_bias(y, bias)
    return y if activation == "none" else swish(y), joined[..., length:]


@convolve_causally.gradient
def _(
    dy: Any,
    y: Any,
    x: Array,
    weight: Array,
    bias: Array = None,
    past: Array = None,
    *,
    activation: str,
    dilation: int,
) -> tuple[Array, ...]:
    xp, length, dout = namespace(x), x.shape[2], dy[0]
    if activation != "none":
        assert swish.backward is not None
        linear, _ = convolve_causally(x, weight, bias, past, dilation=dilation)
        (dout,) = swish.backward(dout, y[0], linear)
    joined = _with_past(x, weight, past, dilation)
    djoined, dweight = xp.zeros_like(joined), xp.zeros_like(weight)
    djoined[..., length:] = dy[1] if len(dy) > 1 else 0
    for tap in range(weight.shape[2]):
        seen = (..., slice(tap * dilation, tap * dilation + length))
        djoined[seen] += dout * weight[..., tap]
        dweight[:, 0, tap] = (dout * joined[seen]).sum((0, 2))
    held = joined.shape[2] - length
    return djoined[..., held:], dweight, dout.sum((0, 2)), djoined[..., :held]


def window_of(op: str, x: Array, weight: Array, attributes: Mapping[str, Any]) -> Window:
    """Return the window of a Conv over its input, or of a ConvTranspose over its output."""
    geometry = {name: value for name, value in attributes.items() if name != "group"}
    return (_window if op == "Conv" else _transposed_window)(x, weight, **geometry)


def _window(x: Array, weight: Array, kernel_shape: Sizes | None = None, **geometry: Any) -> Window:
    return Window.over(x.shape[2:], weight.shape[2:], **geometry)


def _check_channels(x: Array, expected: int) -> None:
    if x.shape[1] != expected:
        hint = ", so its channels must move from the last axis" if x.shape[-1] == expected else ""
        raise ValueError(f"expected {expected} channels on axis 1 but got {x.shape[1]}{hint}")


def _add_bias(y: Array, bias: Array) -> Array:
    if bias is not None:
        y += per_channel(device_of(bias).widen(bias), y.ndim)
    return y


def _slices(x: Array, window: Window, channels: int) -> Iterator[slice]:
    """Split the batch, so that the columns of one slice stay small."""
    per_sample = channels * math.prod(window.kernel) * math.prod(window.output)
    step = max(device_of(x).workspace_values // max(per_sample, 1), 1)
    return (slice(start, start + step) for start in range(0, max(len(x), 1), step))


def _grouped(x: Array, group: int) -> Array:
    """``(N, C, ...) -> (N, group, C / group, rest)``"""
    return x.reshape(len(x), group, x.shape[1] // group, math.prod(x.shape[2:]))


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concatenate(parts)


def _gather_and_multiply(x: Array, weight: Array, window: Window, group: int) -> Array:
    rows = weight.reshape(group, len(weight) // group, -1)
    slices = _slices(x, window, x.shape[1])
    y = _joined([matmul(rows, _grouped(window.unfold(x[part]), group)) for part in slices])
    return y.reshape(len(x), len(weight), *window.output)


def _multiply_and_scatter(y: Array, weight: Array, window: Window, group: int) -> Array:
    columns = weight.reshape(group, len(weight) // group, -1).swapaxes(1, 2)
    parts = []
    for part in _slices(y, window, weight.shape[1] * group):
        spread = matmul(columns, _grouped(y[part], group))
        parts.append(window.fold(spread.reshape(len(spread), -1, spread.shape[-1])))
    return _joined(parts)


def _weight_gradient(x: Array, dy: Array, window: Window, group: int) -> Array:
    total: Array = 0
    for part in _slices(x, window, x.shape[1]):
        columns = _grouped(window.unfold(x[part]), group)
        total = total + matmul(_grouped(dy[part], group), columns.swapaxes(2, 3)).sum(0)
    return total
