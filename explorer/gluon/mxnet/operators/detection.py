"""Anchors, box decoding, non-maximum suppression and pooling over regions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from explorer.gluon.mxnet.operators.registry import (
    Builder,
    Value,
    as_list,
    refuse,
    translates,
)

_FORMATS = ("corner", "center")


@translates("_contrib_box_nms", "_contrib_box_non_maximum_suppression")
def box_nms(
    g: Builder,
    data: Value,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: str = "corner",
    out_format: str = "corner",
) -> Value:
    if in_format not in _FORMATS or out_format != in_format:
        raise refuse("box_nms", in_format=in_format, out_format=out_format)
    if topk == 0:
        return g.emit("Identity", data)
    return g.emit(
        "BoxNms",
        data,
        overlap=overlap_thresh,
        least_score=valid_thresh,
        limit=topk,
        box_at=coord_start,
        score_at=score_index,
        class_at=id_index,
        background=background_id,
        across_classes=int(force_suppress),
        centered=int(in_format == "center"),
    )


@translates("_contrib_box_decode")
def box_decode(
    g: Builder,
    data: Value,
    anchors: Value,
    *,
    std0: float = 1,
    std1: float = 1,
    std2: float = 1,
    std3: float = 1,
    clip: float = -1,
    format: str = "center",
) -> Value:
    if format not in _FORMATS:
        raise refuse("box_decode", format=format)
    return _decoded(g, data, anchors, (std0, std1, std2, std3), format, clip)


@translates("_contrib_MultiBoxPrior", "MultiBoxPrior")
def multibox_prior(
    g: Builder,
    data: Value,
    *,
    sizes: Any = (1,),
    ratios: Any = (1,),
    clip: bool = False,
    steps: Any = (-1, -1),
    offsets: Any = (0.5, 0.5),
) -> Value:
    given = {"sizes": sizes, "ratios": ratios, "steps": steps, "offsets": offsets}
    lists = {name: list(map(float, as_list(value))) for name, value in given.items()}
    anchors = g.emit("MultiBoxPrior", g.emit("Shape", data, start=2), clip=int(clip), **lists)
    # A call that ended in a Cast would be absorbed into the plan with it.
    return g.emit("Reshape", g.converted(anchors, g.dtype(data)), g.integers(1, -1, 4))


@translates("_contrib_MultiBoxDetection", "MultiBoxDetection")
def multibox_detection(
    g: Builder,
    cls_prob: Value,
    loc_pred: Value,
    anchor: Value,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: int = 0,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Any = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
) -> Value:
    if background_id:
        raise refuse("MultiBoxDetection", background_id=background_id)
    offsets = g.emit("Reshape", loc_pred, g.integers(0, -1, 4))
    boxes = _decoded(g, offsets, anchor, variances, "corner")
    if clip:
        boxes = g.emit("Clip", boxes, g.scalar(0, boxes), g.scalar(1, boxes))
    return g.emit(
        "MultiBoxDetection",
        cls_prob,
        boxes,
        least_score=threshold,
        overlap=nms_threshold,
        limit=nms_topk,
        across_classes=int(force_suppress),
    )


@translates("ROIPooling")
def roi_pooling(
    g: Builder, data: Value, rois: Value, *, pooled_size: Any, spatial_scale: float
) -> Value:
    return g.emit("RoiPool", data, rois, size=as_list(pooled_size), scale=spatial_scale)


def _decoded(
    g: Builder,
    offsets: Value,
    anchors: Value,
    scales: Sequence[float],
    anchor_format: str,
    largest_growth: float = -1,
) -> Value:
    """Return the corners of anchors that are shifted by two offsets and grown by two more."""
    scaled = g.emit("Mul", offsets, g.constant(np.array(scales, np.float64)))
    shift, growth = g.emit_all("Split", 2, scaled, axis=-1)
    center, size = g.emit_all("Split", 2, anchors, axis=-1)
    half = g.scalar(0.5, offsets)
    if anchor_format == "corner":
        center, size = g.emit("Mul", g.emit("Add", center, size), half), g.emit("Sub", size, center)
    if largest_growth > 0:
        growth = g.emit("Min", growth, g.scalar(largest_growth, offsets))
    center = g.emit("Add", g.emit("Mul", shift, size), center)
    reach = g.emit("Mul", g.emit("Exp", growth), g.emit("Mul", size, half))
    return g.emit("Concat", g.emit("Sub", center, reach), g.emit("Add", center, reach), axis=-1)
