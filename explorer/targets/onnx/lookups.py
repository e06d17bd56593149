"""Embeddings in a narrow format. The rows are gathered first, and only they are dequantised."""

from typing import Any

import numpy as np

from explorer.formats.floats import FLOAT32
from explorer.formats.packing import unpack_elements
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.narrow_weights import NarrowWeight

_FLOAT, _BYTE = FLOAT32.dtype, np.dtype(np.uint8)
_EVERY_BYTE = np.arange(256, dtype=_BYTE)


def looked_up(g: NodeEmitter, table: NarrowWeight, indices: Value, rank: int) -> Value:
    """Return rows in float32. ``rank`` is that of the indices."""
    layout, (count, width) = table.layout, table.shape
    fmt, element, block = layout.format, layout.format.element, layout.block(table.shape)
    groups = -(-width // block)

    def rows(x: Value) -> Value:
        return g.cast(g.emit("Gather", x, indices), _FLOAT)

    def decoded(key: str, size: int, values: np.ndarray) -> Value:
        """Gather takes no type below a byte, nor float8, so each byte's values are looked up."""
        found = g.emit("Gather", table.stored.typed(key, _BYTE, (count, size)), indices)
        return g.emit("Gather", g.constant(values.astype(_FLOAT)), g.cast(found, np.int32))

    def shaped(x: Value, *last: int) -> Value:
        return g.emit("Reshape", x, g.integers(*[0] * rank, *last))

    with g.in_main_graph():
        is_bytes = element.bits == 4 and not width % 2 if element.is_integer else True
        codes = None if is_bytes else table.codes(table.shape, False, in_bytes=True)
        zeros = table.zero_points((count, groups), False, in_bytes=True)
        has_floats = fmt.scale.dtype.itemsize > 1
        scales = (
            table.scales(() if layout.is_whole else (count, groups), False) if has_floats else None
        )
    if codes:
        y = rows(codes)
    elif element.bits == 8:
        y = decoded(table.key, width, _viewed(element.dtype))
    else:
        y = decoded(
            table.key, width // 2, unpack_elements(_EVERY_BYTE, 512, element).reshape(-1, 2)
        )
    if layout.is_whole:
        return g.emit("Mul", y, scales)

    steps = (
        rows(scales)
        if scales
        else decoded(table.entry["scales"][0], groups, _viewed(fmt.scale.dtype))
    )
    if second := table.second_scale():
        steps = g.emit("Mul", steps, second)
    is_even = groups > 1 and not width % block

    def spread(x: Value) -> Value:
        if is_even:
            return shaped(x, groups, 1)
        return (
            g.emit("Gather", x, g.constant(np.arange(width) // block), axis=-1) if groups > 1 else x
        )

    if is_even or (not codes and element.bits == 4):
        y = shaped(y, groups, block) if is_even else shaped(y, width)
    y = g.emit("Mul", g.emit("Sub", y, spread(rows(zeros))) if zeros else y, spread(steps))
    return shaped(y, width) if is_even else y


def _viewed(dtype: np.dtype[Any]) -> np.ndarray:
    return _EVERY_BYTE.view(dtype)
