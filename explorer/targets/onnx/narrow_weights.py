"""A narrow weight's codes, scales and zero points, in the form that a reader takes."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from explorer.formats.layout import QuantLayout, Shape
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.initializers import Initializers
from explorer.targets.onnx.unpacking import is_foreign, unpacked

_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class NarrowWeight:
    """Each shape that a method takes is the one after any transposition.

    If all readers want one form, the file holds that. Otherwise it holds the checkpoint's, and
    nodes on constants make the others, which a runtime computes once.
    """

    g: NodeEmitter
    stored: Initializers
    key: str
    layout: QuantLayout
    has_one_form: bool

    @property
    def entry(self) -> dict[str, Any]:
        return self.stored.entries[self.key]

    @property
    def shape(self) -> Shape:
        return tuple(self.entry["shape"])

    @property
    def largest_scale(self) -> float:
        scales = [self.stored.tensors[each] for each in self.entry["scales"]]
        scales[0] = scales[0].view(self.layout.format.scale.dtype)
        return math.prod(float(abs(x.astype(np.float64)).max(initial=0)) for x in scales)

    def codes(
        self, shape: Shape, transposed: bool, *, offset: int = 0, in_bytes: bool = False
    ) -> Value:
        """Return the codes, unsigned if they get an ``offset``. ``in_bytes`` widens nibbles."""
        if offset == 128 and self.layout.format.element.name == "int8" and self.has_one_form:
            return self.stored.typed(self.key, _BYTE, shape, transposed=transposed, xor=offset)
        g, x = self.g, self._elements(self.key, shape, transposed, in_bytes or bool(offset))
        if offset:
            return g.cast(g.emit("Add", g.cast(x, np.int32), g.scalar(offset, np.int32)), _BYTE)
        return x

    def zero_points(
        self, shape: Shape, transposed: bool, *, in_bytes: bool = False
    ) -> Value | None:
        name = self.entry.get("zero_points")
        return self._elements(name, shape, transposed, in_bytes) if name else None

    def scales(self, shape: Shape, transposed: bool) -> Value:
        dtype = self.layout.format.scale.dtype
        return self._tensor(self.entry["scales"][0], dtype, shape, transposed)

    def second_scale(self) -> Value | None:
        return next(map(self.stored.plain, self.entry["scales"][1:]), None)

    def blocks(self, transposed: bool, bits: int, block: int) -> Value:
        """Return unsigned codes of 4 or 8 bits as bytes of (output channels, blocks, block)."""
        g, element = self.g, self.layout.format.element
        rows, length = shape = self.shape[::-1] if transposed else self.shape
        wanted = rows, -(-length // block), block * bits // 8
        xor = 0 if element.is_unsigned else 0x88 if bits == 4 else 0x80
        is_ready = element.bits == bits and not length % block
        if is_ready and self.has_one_form:
            dtype = np.dtype(ml_dtypes.uint4) if bits == 4 else _BYTE
            given = {"transposed": transposed, "xor": xor, "as_bytes": wanted}
            return self.stored.typed(self.key, dtype, shape, **given)  # type: ignore[arg-type]
        if is_ready and not transposed:
            x = g.cast(self.stored.plain(self.key), _BYTE)
            x = g.emit("BitwiseXor", x, g.scalar(xor, _BYTE)) if xor else x
        else:
            offset = 0 if element.is_unsigned else 2 ** (bits - 1)
            x = self.codes(shape, transposed, offset=offset, in_bytes=True)
            x = packed_rows(g, x, shape, wanted[1] * block, bits)
        return g.emit("Reshape", x, g.integers(*wanted))

    def _elements(self, name: str, shape: Shape, transposed: bool, in_bytes: bool) -> Value:
        element = self.layout.format.element
        is_widened = is_foreign(element) or in_bytes or not self.has_one_form
        if element.bits == 8 or not is_widened:
            return self._tensor(name, element.dtype, shape, transposed)
        x = unpacked(self.g, self.stored.plain(name), element, shape[::-1] if transposed else shape)
        return self._turned(x, shape, transposed)

    def _tensor(self, name: str, dtype: np.dtype[Any], shape: Shape, transposed: bool) -> Value:
        if self.has_one_form:
            return self.stored.typed(name, dtype, shape, transposed=transposed)
        x, own = self.stored.plain(name), shape[::-1] if transposed else shape
        if self.stored.tensors[name].shape != own:
            x = self.g.emit("Reshape", x, self.g.integers(*own))
        return self._turned(x, shape, transposed)

    def _turned(self, x: Value, shape: Shape, transposed: bool) -> Value:
        return self.g.emit("Transpose", x, perm=[1, 0]) if transposed and len(shape) == 2 else x


def packed_rows(g: NodeEmitter, x: Value, shape: Shape, length: int, bits: int) -> Value:
    """Pad a matrix of unsigned codes to rows of this length, and join nibbles into bytes."""
    if length > shape[1]:
        padding = g.constant(np.zeros((shape[0], length - shape[1]), _BYTE))
        x = g.emit("Concat", x, padding, axis=1)
    if bits == 8:
        return x
    pairs = g.emit("Reshape", g.cast(x, np.int32), g.integers(shape[0], -1, 2))
    low, high = (g.emit("Gather", pairs, g.scalar(at, np.int64), axis=2) for at in (0, 1))
    return g.cast(g.emit("Add", low, g.emit("Mul", high, g.scalar(16, np.int32))), _BYTE)
