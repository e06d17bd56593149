"""Resampling, one axis at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.errors import UnsupportedError
from explorer.ops.helpers import along, checked_shape, ints, positive_axis
from explorer.ops.registry import op

# An axis, and for each place on it in the output, the places that it reads and their weights.
Taps = tuple[int, np.ndarray, np.ndarray]

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _source_places(transform: str, length: int, count: int, scale: float) -> np.ndarray:
    places = np.arange(count, dtype=np.float64)
    centred = (places + 0.5) / scale - 0.5
    match transform:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + length / 2 * (1 - count / (scale * length))
        case "pytorch_half_pixel":
            return centred * (count > 1)
        case "tf_half_pixel_for_nn":
            return centred + 0.5
        case "asymmetric":
            return places / scale
        case "align_corners":
            return places * (length - 1) / max(count - 1, 1)
    raise UnsupportedError(f"coordinate_transformation_mode={transform!r} is not supported")


def _with_exact_ties(places: np.ndarray, scale_error: float) -> np.ndarray:
    """9 / (18 / 14) falls just short of 7, which would pick the neighbouring pixel."""
    halves = np.rint(2 * places) / 2
    return np.where(abs(places - halves) <= scale_error * (abs(places) + 0.5), halves, places)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _targets(
    lengths: list[int], scales: Any, sizes: Any, policy: str
) -> tuple[list[int], list[float]]:
    """Return each resized axis's new length and its scale."""
    if sizes is None:
        factors = [float(scale) for scale in np.ravel(scales)]
        # The product is taken in float32, as runtimes take it.
        counts = np.floor(np.array(lengths, np.float32) * np.array(factors, np.float32))
        return list(ints(counts)), factors
    factors = [count / length for count, length in zip(ints(sizes), lengths, strict=True)]
    if policy == "stretch":
        return list(ints(sizes)), factors
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [int(factor * length + 0.5) for length in lengths], [factor] * len(lengths)


def _plan(
    x: Array,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> list[Taps]:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    has_sizes = sizes is not None and np.size(sizes) > 0
    if crops and not has_sizes:
        raise UnsupportedError("ONNX and ONNX Runtime disagree on the size of a crop with scales")
    axes = [positive_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    lengths = [x.shape[axis] for axis in axes]
    counts, factors = _targets(
        lengths, scales, sizes if has_sizes else None, keep_aspect_ratio_policy
    )
    if counts == lengths and not crops:
        return []  # Runtimes copy, even if a scale is slightly above 1.
    resized = dict(zip(axes, counts, strict=True))
    checked_shape([resized.get(axis, size) for axis, size in enumerate(x.shape)])
    plan = []
    scale_error = 2.0**-48 if has_sizes else 2.0**-24  # Given scales are float32.
    for axis, length, count, scale in zip(axes, lengths, counts, factors, strict=True):
        if crops:
            start, end = np.ravel(roi)[axes.index(axis) :: len(axes)].astype(np.float64)
            shares = np.linspace(start, end, count) if count > 1 else np.full(1, (start + end) / 2)
            places = shares[:, None] * (length - 1)
        else:
            places = _source_places(coordinate_transformation_mode, length, count, scale)[:, None]
            if scale == 1:
                continue
        if mode == "nearest":
            read = _ROUNDINGS[nearest_mode](_with_exact_ties(places, scale_error))
            weights = np.ones_like(places)
        else:
            squeeze = min(scale, 1) if antialias else 1
            reach = math.ceil((2 if mode == "cubic" else 1) / squeeze)
            read = np.floor(places) + np.arange(1 - reach, 1 + reach)
            distance = np.abs(read - places) * squeeze
            linear = np.maximum(1 - distance, 0)
            weights = _cubic(distance, cubic_coeff_a) if mode == "cubic" else linear
            if exclude_outside:
                weights *= (read >= 0) & (read < length)
            weights /= weights.sum(1, keepdims=True)
        if crops:
            # Beyond the image there is no weight, which marks where the fill goes.
            weights *= (places >= 0) & (places <= length - 1)
        plan.append((axis, read.clip(0, length - 1).astype(np.int64), weights))
    return plan


def _on_device(x: Array, taps: Taps) -> list[tuple[Array, Array]]:
    axis, read, weights = taps
    upload, shape = device_of(x).upload, (-1, *[1] * (x.ndim - axis - 1))
    weights = weights.astype(np.promote_types(x.dtype, np.float32))
    return [(upload(r), upload(w.reshape(shape))) for r, w in zip(read.T, weights.T, strict=True)]


@op("Resize", since=11, sizes=(1, 2, 3), signature_of=_plan)
def resize(x: Array, *geometry: Any, **attributes: Any) -> Array:
    xp, y = namespace(x), x
    plan = _plan(x, *geometry, **attributes)
    for taps in plan:
        y = sum(xp.take(y, read, taps[0]) * weight for read, weight in _on_device(y, taps))
    for axis, _, weights in plan:
        if (outside := np.flatnonzero(~weights.any(1))).size:
            y[along(axis, device_of(x).upload(outside))] = attributes.get("extrapolation_value", 0)
    return y if x.dtype.kind == "f" else xp.rint(y).astype(x.dtype)


@resize.gradient
def _resize_gradient(
    dy: Array, y: Array, x: Array, *geometry: Any, **attributes: Any
) -> tuple[Array]:
    xp = namespace(x)
    for taps in _plan(x, *geometry, **attributes):
        axis = taps[0]
        dx = xp.zeros((*dy.shape[:axis], x.shape[axis], *dy.shape[axis + 1 :]), dy.dtype)
        for read, weight in _on_device(dy, taps):
            xp.add.at(dx, along(axis, read), dy * weight)
        dy = dx
    return (dy,)


BEFORE_OPSET_11 = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


@op("Upsample", since=7, sizes=(1,))
def upsample(x: Array, scales: Any, *, mode: str = "nearest") -> Array:
    return resize(x, None, scales, mode=mode, **BEFORE_OPSET_11)


@op("Resize", since=10, sizes=(1,))
def first_resize(x: Array, scales: Any, *, mode: str = "nearest") -> Array:
    if mode == "nearest" and min(scales) < 1:
        raise UnsupportedError("opset 10 does not define how the nearest value is downsampled")
    return upsample(x, scales, mode=mode)


@upsample.gradient
@first_resize.gradient
def _(dy: Array, y: Array, x: Array, scales: Any, *, mode: str) -> Any:
    return _resize_gradient(dy, y, x, None, scales, mode=mode, **BEFORE_OPSET_11)
