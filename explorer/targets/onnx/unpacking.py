"""Integers of a width that ONNX lacks: packed in the file, and widened by nodes on constants."""

import math

import numpy as np

from explorer.formats.elements import Element
from explorer.formats.layout import Shape
from explorer.targets.onnx.emitter import NodeEmitter, Value


def is_foreign(element: Element) -> bool:
    return element.is_integer and element.bits not in (4, 8)


def unpacked(g: NodeEmitter, packed: Value, element: Element, shape: Shape) -> Value:
    """Return a stream of bits as 8-bit integers. A runtime computes that once, on loading."""
    bits, count = element.bits, math.prod(shape)
    size = -(-count * bits // 8)
    x = g.cast(packed, np.int32)
    x = g.emit("Reshape", x, g.integers(-1)) if bits == 4 else x  # Nibbles keep their rows.
    if spare := -size % bits:
        x = g.emit("Concat", x, g.constant(np.zeros(spare, np.int32)), axis=0)
    # Each `bits` bytes hold eight values, and each value lies within two bytes.
    rows = g.emit("Reshape", x, g.integers(-1, bits))
    first, shifts = np.divmod(np.arange(8) * bits, 8)
    low, high = (
        g.emit("Gather", rows, g.integers(*places), axis=1)
        for places in (first, np.minimum(first + 1, bits - 1))
    )
    x = g.emit("Add", low, g.emit("Mul", high, g.scalar(256, np.int32)))
    x = g.emit("Div", x, g.constant((1 << shifts).astype(np.int32)))
    half = g.scalar(-element.lowest, np.int32)  # Adding it and taking it away extends the sign.
    x = g.emit("Sub", g.emit("Mod", g.emit("Add", x, half), g.scalar(1 << bits, np.int32)), half)
    x = g.emit("Reshape", g.cast(x, np.uint8 if element.is_unsigned else np.int8), g.integers(-1))
    x = g.emit("Slice", x, g.integers(0), g.integers(count)) if count % 8 else x
    return g.emit("Reshape", x, g.integers(*shape))
