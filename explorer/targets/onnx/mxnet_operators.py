"""MXNet's operators that ONNX can express, for images of any size."""

from collections.abc import Sequence

import numpy as np

from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.lowering import LoweringContext, lowers


def _counting(g: NodeEmitter, length: Value) -> Value:
    return g.emit("Range", g.scalar(0, np.int64), length, g.scalar(1, np.int64))


@lowers("AdaptiveAveragePool")
def _(g: NodeEmitter, context: LoweringContext, x: Value, *, size: Sequence[int]) -> Value:
    x = g.widened(x)

    def averaging(axis: int, count: int) -> Value:
        """Return the ``(count, length)`` matrix that averages an axis into bins."""
        length = g.emit("Gather", g.emit("Shape", x), g.scalar(axis, np.int64))
        bins, total = np.arange(count, dtype=np.int64)[:, None], g.scalar(count, np.int64)
        places = _counting(g, length)
        starts = g.emit("Div", g.emit("Mul", g.constant(bins), length), total)
        ends = g.emit("Mul", g.constant(bins + 1), length)
        has_begun = g.emit("GreaterOrEqual", places, starts)
        has_not_ended = g.emit("Less", g.emit("Mul", places, total), ends)
        inside = g.cast(g.emit("And", has_begun, has_not_ended), x.dtype)
        return g.emit("Div", inside, g.emit("ReduceSum", inside, g.integers(1)))

    rows, columns = averaging(2, size[0]), averaging(3, size[1])
    return g.emit("MatMul", rows, g.emit("MatMul", x, g.emit("Transpose", columns, perm=[1, 0])))


@lowers("RoiPool")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    x: Value,
    regions: Value,
    *,
    size: Sequence[int],
    scale: float,
) -> Value:
    return g.add(
        "MaxRoiPool", [x, regions], [x.dtype], {"pooled_shape": size, "spatial_scale": scale}
    )[0]


@lowers("MultiBoxPrior")
def _(
    g: NodeEmitter,
    context: LoweringContext,
    size: Value,
    *,
    sizes: Sequence[float],
    ratios: Sequence[float],
    steps: Sequence[float],
    offsets: Sequence[float],
    clip: int,
) -> Value:
    def floats(values: object) -> Value:
        return g.constant(np.array(values, np.float64))

    lengths = [g.emit("Gather", size, g.scalar(axis, np.int64)) for axis in (0, 1)]
    height, width = (g.cast(length, np.float64) for length in lengths)
    centres = []
    for axis, extent in enumerate((height, width)):
        places = g.cast(_counting(g, lengths[axis]), np.float64)
        step = floats(steps[axis]) if min(steps) > 0 else g.emit("Reciprocal", extent)
        line = g.emit("Mul", g.emit("Add", places, floats(offsets[axis])), step)
        line = g.emit("Reshape", line, g.integers(-1, *[1] * (3 - axis)))
        # The corners are left, top, right and bottom.
        centres.append(g.emit("Mul", line, floats([axis, 1 - axis] * 2)))
    kinds = [(each, ratios[0]) for each in sizes] + [(sizes[0], each) for each in ratios[1:]]
    across = floats([[-s * r**0.5 / 2, 0, s * r**0.5 / 2, 0] for s, r in kinds])
    down = floats([[0, -s / r**0.5 / 2, 0, s / r**0.5 / 2] for s, r in kinds])
    reach = g.emit("Add", g.emit("Mul", across, g.emit("Div", height, width)), down)
    corners = g.emit("Add", g.emit("Add", *centres), reach)
    corners = g.emit("Reshape", corners, g.integers(1, -1, 4))
    return g.emit("Clip", corners, floats(0), floats(1)) if clip else corners
