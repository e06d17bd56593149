"""Fourier transforms, for the front ends of speech models. They run on the host.

A last axis of two holds real and imaginary parts, and one of length 1 real values alone.
"""

from typing import Any

import numpy as np

from explorer.devices import Array, device_of
from explorer.ops.helpers import along, checked_shape, ints, onnx_dtype, positive_axis
from explorer.ops.registry import op


def _complex(x: Array) -> np.ndarray:
    if x.shape[-1] not in (1, 2):
        raise ValueError("the last axis must hold a real value, or a real and an imaginary part")
    parts = device_of(x).download(x)
    z = parts[..., 0].astype(np.promote_types(parts.dtype, np.complex64))
    z.imag = parts[..., 1] if x.shape[-1] == 2 else 0
    return z


def _parts(z: np.ndarray, like: Array, count: int = 2) -> np.ndarray:
    return np.stack([z.real, z.imag][:count], -1).astype(like.dtype)


def _register_dft(since: int, default_axis: int) -> None:
    def geometry(x: Array, halved: int, length: Any = None, axis: Any = None) -> tuple[int, int]:
        axis = positive_axis(default_axis if axis is None else ints(axis)[0], x.ndim)
        usual = 2 * (x.shape[axis] - 1) if halved else x.shape[axis]
        return usual if length is None else checked_shape(length)[0], axis

    @op("DFT", since=since, sizes=(1, 2))
    def forward(
        x: Array, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0
    ) -> Array:
        halved = inverse and onesided
        n, axis = geometry(x, halved, length, axis)
        if halved:
            return _parts(np.fft.irfft(_complex(x), n, axis), x, 1)
        z = (np.fft.ifft if inverse else np.fft.fft)(_complex(x), n, axis)
        return _parts(z[along(axis, slice(0, n // 2 + 1))] if onesided else z, x)

    @forward.gradient
    def _(
        dy: Array, y: Array, x: Array, *sizes: Any, inverse: int, onesided: int, **old: Any
    ) -> tuple[Array]:
        halved = inverse and onesided
        n, axis = geometry(x, halved, *sizes, **old)  # Before opset 20, the axis is an attribute.
        dz = (np.fft.fft if inverse else np.fft.ifft)(_complex(dy), n, axis, "forward")
        if halved:
            # Each bin but the first and Nyquist's also stands for its mirror image.
            dz = dz[along(axis, slice(0, n // 2 + 1))]
            dz[along(axis, slice(1, (n + 1) // 2))] *= 2
        dx = np.zeros(x.shape[:-1], complex)
        shared = along(axis, slice(0, min(dx.shape[axis], dz.shape[axis])))
        dx[shared] = dz[shared]
        return (_parts(dx, x, x.shape[-1]),)


_register_dft(17, 1)
_register_dft(20, -2)


def _frames(x: Array, step: Any, window: Array, length: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the ``(frames, length)`` places that the frames read, and the window on the host."""
    if window is None and length is None:
        raise ValueError("it needs a window or a frame length")
    download = device_of(window).download
    taper = np.ones(checked_shape(length), x.dtype) if window is None else download(window)
    fits = x.ndim == 3 and x.shape[1] >= len(taper)
    if not fits or (length is not None and ints(length) != taper.shape):
        raise ValueError("the signal, the window and the frame length do not fit each other")
    starts = np.arange(0, x.shape[1] - len(taper) + 1, ints(step)[0])
    return starts[:, None] + np.arange(len(taper)), taper


@op("STFT", sizes=(1, 3))
def short_time_transform(
    x: Array, step: Any, window: Array = None, length: Any = None, *, onesided: int = 1
) -> Array:
    places, taper = _frames(x, step, window, length)
    z = np.fft.fft(_complex(x)[:, places] * taper)
    return _parts(z[..., : len(taper) // 2 + 1] if onesided else z, x)


@short_time_transform.gradient
def _(
    dy: Array, y: Array, x: Array, step: Any, window: Array = None, length: Any = None
) -> tuple[Array, ...]:
    places, taper = _frames(x, step, window, length)
    dframes = np.fft.ifft(_complex(dy), len(taper), norm="forward")
    dx = np.zeros(x.shape[:2], complex)
    np.add.at(dx.T, places, (dframes * taper).transpose(1, 2, 0))
    dwindow = (dframes * _complex(x)[:, places].conj()).real.sum((0, 1))
    return _parts(dx, x, x.shape[-1]), None, dwindow


@op(
    "MelWeightMatrix",
    returns=(lambda given: onnx_dtype(given.get("output_datatype", 1)),),
    sizes=(0, 1, 2, 3, 4),
)
def mel_weights(
    count: Any, length: Any, rate: Any, lowest: Any, highest: Any, *, output_datatype: int = 1
) -> Array:
    """Return the mel filter bank: triangles between whole bins, as ONNX defines them."""
    count, length = checked_shape((*ints(count), *ints(length)))
    low, high = (2595 * np.log10(1 + hertz.item() / 700) for hertz in (lowest, highest))
    mels = low + np.arange(count + 2) * (high - low) / (count + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate.item()
    bins = np.arange(length // 2 + 1)[:, None]
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (bins - left) / (centre - left), (right - bins) / (right - centre)
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(0))
    dtype = onnx_dtype(output_datatype)
    return weights.astype(dtype) if dtype.kind in "iu" else weights
