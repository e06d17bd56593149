"""MXNet's detection heads. They choose boxes one by one, so they run on the host."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from explorer.devices import Array, device_of
from explorer.ops.registry import op


@op("BoxNms", decides=True)
def box_nms(
    x: Array,
    *,
    overlap: float,
    least_score: float,
    limit: int,
    box_at: int,
    score_at: int,
    class_at: int,
    background: int,
    across_classes: int,
    centered: int,
) -> Array:
    """Keep the best rows of each ``(boxes, fields)`` matrix, best first, and fill up with -1."""
    samples = device_of(x).download(x).reshape(-1, *x.shape[-2:])
    y = np.full_like(samples, -1)
    for rows, kept in zip(samples, y, strict=True):
        valid = rows[:, score_at] > least_score
        if class_at >= 0:
            valid &= rows[:, class_at].astype(int) != background
        rows = _best_first(rows[valid], score_at)[: limit if limit > 0 else None]
        boxes = rows[:, box_at : box_at + 4]
        if centered:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        classes = None if across_classes or class_at < 0 else rows[:, class_at].astype(int)
        rows = rows[_survivors(boxes, classes, np.greater, overlap)]
        kept[: len(rows)] = rows
    return y.reshape(x.shape)


@op("MultiBoxDetection", decides=True)
def multibox_detection(
    probabilities: Array,
    boxes: Array,
    *,
    least_score: float,
    overlap: float,
    limit: int,
    across_classes: int,
) -> Array:
    """From ``(N, classes, anchors)`` and ``(N, anchors, 4)`` to rows of class, score and corners.

    Class 0 is the background. A suppressed row keeps its place, with a class of -1.
    """
    scores, corners = (device_of(x).download(x) for x in (probabilities, boxes))
    y = np.full((*corners.shape[:2], 6), -1, corners.dtype)
    for objects, found, result in zip(scores[:, 1:], corners, y, strict=True):
        rows = np.column_stack([objects.argmax(0).astype(y.dtype), objects.max(0), found])
        rows = rows[rows[:, 1] >= least_score]
        if 0 < overlap <= 1:
            best = _best_first(rows, 1)[: limit if limit > 0 else None]
            classes = None if across_classes else best[:, 0]
            best[~_survivors(best[:, 2:], classes, np.greater_equal, overlap), 0] = -1
            rows[:, 0] = -1
            rows[: len(best)] = best
        result[: len(rows)] = rows
    return y


@op("MultiBoxPrior", returns=(np.float32,), sizes=(0,))
def multibox_prior(
    size: Array,
    *,
    sizes: Sequence[float],
    ratios: Sequence[float],
    steps: Sequence[float],
    offsets: Sequence[float],
    clip: int,
) -> Array:
    """Return the corners ``(1, anchors, 4)`` of the anchors at each place of a feature map."""
    height, width = map(int, size)
    if min(steps) <= 0:
        steps = 1 / height, 1 / width
    kinds = [(each, ratios[0]) for each in sizes] + [(sizes[0], each) for each in ratios[1:]]
    halves = np.array([(s * height / width * r**0.5, s / r**0.5) for s, r in kinds]) / 2
    rows, columns = np.mgrid[:height, :width].reshape(2, -1, 1)
    centers = np.stack([(columns + offsets[1]) * steps[1], (rows + offsets[0]) * steps[0]], -1)
    corners = np.concatenate([centers - halves, centers + halves], -1).reshape(1, -1, 4)
    return (corners.clip(0, 1) if clip else corners).astype(np.float32)


@op("RoiPool")
def roi_pool(x: Array, regions: Array, *, size: Sequence[int], scale: float) -> Array:
    """Take maxima over a grid on each region: a sample's number, then two corners."""
    images, rows = (device_of(each).download(each) for each in (x, regions))
    y = np.zeros((len(rows), images.shape[1], *size), images.dtype)
    scaled = rows[:, 1:] * np.float32(scale)
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int)
    for sample, (left, top, right, bottom), pooled in zip(rows[:, 0], corners, y, strict=True):
        if not 0 <= int(sample) < len(images):
            continue
        for row, down in enumerate(_bins(top, bottom, size[0], y.dtype)):
            for column, across in enumerate(_bins(left, right, size[1], y.dtype)):
                if (cell := images[int(sample), :, down, across]).size:
                    pooled[:, row, column] = cell.max((1, 2))
    return y


def _bins(first: int, last: int, count: int, dtype: np.dtype[Any]) -> list[slice]:
    # In the data's dtype, since MXNet's rounding decides where an edge falls.
    edges = np.arange(count + 1, dtype=dtype) * (dtype.type(max(last - first + 1, 1)) / count)
    return [
        slice(max(first + math.floor(low), 0), max(first + math.ceil(high), 0))
        for low, high in itertools.pairwise(edges)
    ]


def _best_first(rows: np.ndarray, score_at: int) -> np.ndarray:
    return rows[np.argsort(-rows[:, score_at], kind="stable")]


def _survivors(
    corners: np.ndarray, classes: np.ndarray | None, exceeds: np.ufunc, overlap: float
) -> np.ndarray:
    """Flag the boxes that no earlier survivor of their class overlaps by too much."""
    areas = np.maximum(corners[:, 2:] - corners[:, :2], 0).prod(1)
    alive = np.ones(len(corners), bool)
    for index, box in enumerate(corners):
        if alive[index]:
            later = slice(index + 1, None)
            low = np.maximum(corners[later, :2], box[:2])
            shared = np.maximum(np.minimum(corners[later, 2:], box[2:]) - low, 0).prod(1)
            covered = exceeds(shared / (areas[later] + areas[index] - shared), overlap)
            if classes is not None:
                covered &= classes[later] == classes[index]
            alive[later] &= ~covered
    return alive
