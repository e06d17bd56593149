"""The operators of object detectors. Boxes are few, so their geometry is worked out on the host."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from explorer.devices import Array, device_of, namespace
from explorer.ops.helpers import check_range
from explorer.ops.registry import op


@op("NonMaxSuppression", returns=(np.int64,), sizes=(2, 3, 4), decides=True)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Any = None,
    overlap: Any = None,
    threshold: Any = None,
    *,
    center_point_box: int = 0,
) -> Array:
    boxes, scores = (device_of(x).download(x) for x in (boxes, scores))
    if boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError("it needs four coordinates for each box that has a score")
    most, overlap = _number(most, 0), _number(overlap, 0)
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = np.minimum(first, second), np.maximum(first, second)
    areas = (high - low).prod(-1)
    chosen = []
    for batch, label in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[batch, label], kind="stable")
        if threshold is not None and threshold.size:
            order = order[scores[batch, label, order] > threshold.reshape(())]
        for _ in range(min(most, len(order))):
            if not len(order):
                break
            best, order = order[0], order[1:]
            chosen.append((batch, label, best))
            top = np.minimum(high[batch, best], high[batch, order])
            shared = (top - np.maximum(low[batch, best], low[batch, order])).clip(0).prod(-1)
            share = shared / (areas[batch, best] + areas[batch, order] - shared)
            order = order[~((shared > 0) & (share > overlap))]
    return np.array(chosen, np.int64).reshape(-1, 3)


def _number(given: np.ndarray | None, default: int) -> Any:
    return default if given is None or not given.size else given.reshape(-1)[0]


def _bins(start: Any, extent: Any, count: int, ratio: int, length: int) -> tuple[Any, Any]:
    """Along one axis, the pixels that each bin reads and their weights: two for each sample."""
    samples = max(ratio if ratio > 0 else math.ceil(extent / count), 0)
    steps = np.arange(count)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)
    places = start + steps * (extent / count)
    inside = (places >= -1) & (places <= length)
    places = places.clip(0, length - 1)
    low = np.floor(places)
    pixels = np.concatenate([low, np.minimum(low + 1, length - 1)], 1).astype(np.int64)
    return pixels, np.concatenate([(1 - places + low) * inside, (places - low) * inside], 1)


def _regions(
    x: Array,
    boxes: np.ndarray,
    images: np.ndarray,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Iterator[tuple[int, tuple[Any, ...], Array]]:
    """For each box with area: its number, and the subscript and weights of what it reads.

    The subscript gives ``(channels, output_height, output_width, rows, columns)``.
    """
    check_range(images, len(x))
    upload, shifted = device_of(x).upload, coordinate_transformation_mode == "half_pixel"
    for number, (box, image) in enumerate(zip(boxes, images.tolist(), strict=True)):
        left, top, right, bottom = box * spatial_scale - (0.5 if shifted else 0)
        height, width = (n if shifted else max(n, 1) for n in (bottom - top, right - left))
        if not math.isfinite(height + width):
            # A box that overflowed must show in the result.
            first = upload(np.zeros((output_height, output_width, 1, 1), np.int64))
            yield number, (image, slice(None), first, first), math.nan
            continue
        rows, down = _bins(top, height, output_height, sampling_ratio, x.shape[2])
        columns, across = _bins(left, width, output_width, sampling_ratio, x.shape[3])
        weights = down[:, None, :, None] * across[None, :, None, :]
        if weights.size:
            weights = weights * 4 / math.prod(weights.shape[2:]) if mode == "avg" else weights
            pixels = upload(rows[:, None, :, None]), upload(columns[None, :, None, :])
            yield number, (image, slice(None), *pixels), upload(weights.astype(x.dtype))


def _roi_align(x: Array, boxes: Any, images: Any, **given: Any) -> Array:
    size = given.get("output_height", 1), given.get("output_width", 1)
    y = namespace(x).zeros((len(boxes), x.shape[1], *size), x.dtype)
    for number, (image, *pixels), weights in _regions(x, boxes, images, **given):
        terms = x[image][tuple(pixels)] * weights
        y[number] = terms.max((3, 4)) if given.get("mode") == "max" else terms.sum((3, 4))
    return y


def _roi_gradient(
    dy: Array, y: Array, x: Array, boxes: Any, images: Any, **given: Any
) -> tuple[Array]:
    xp = namespace(x)
    dx = xp.zeros_like(x)
    for number, (image, *pixels), weights in _regions(x, boxes, images, **given):
        share = dy[number][..., None, None] * weights
        if given.get("mode") == "max":
            chosen = x[image][tuple(pixels)] * weights == y[number][..., None, None]
            share = share * chosen / xp.maximum(chosen.sum((3, 4), keepdims=True), 1)
        xp.add.at(dx[image], tuple(pixels), share.astype(x.dtype))
    return (dx,)


for _since, _transform in ((10, "output_half_pixel"), (16, "half_pixel")):
    _default = {"coordinate_transformation_mode": _transform}
    op("RoiAlign", since=_since, sizes=(1, 2), signature_of=_regions)(
        functools.partial(_roi_align, **_default)
    ).gradient(functools.partial(_roi_gradient, **_default))
