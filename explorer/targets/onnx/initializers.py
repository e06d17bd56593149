"""The weights of an export. They are the castable checkpoint's tensors, in ONNX's types."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.castable.file import Content
from explorer.formats.balance import Balance
from explorer.formats.layout import QuantLayout, Shape
from explorer.graph.graph import Node, Storage
from explorer.importers.onnx.tensors import CODES, from_raw_bytes, raw_bytes
from explorer.ops.helpers import onnx_dtype
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.schemas import Dtype


@dataclass(frozen=True)
class Initializer:
    value: Value
    shape: Shape
    content: np.ndarray  # Of any shape and type. Values of under 8 bits are packed.
    form: dict[str, Any]  # How it differs from the checkpoint's tensor, as the record states it.


class Initializers:
    def __init__(self, content: Content, g: NodeEmitter) -> None:
        self.tensors, self.entries, self._factors = (
            content.tensors,
            content.entries,
            content.factors,
        )
        self._g = g
        self.written: dict[str, Initializer] = {}  # By the keys of the checkpoint.
        self.names: set[str] = set()  # Those of the initializers.
        self._keys = {
            (entry["of"], entry["format"], tuple(entry.get("axes", ()))): key
            for key, entry in self.entries.items()
        }

    def key(self, name: str, storage: Storage | None) -> str:
        """Return the checkpoint's name for one copy of a weight."""
        if isinstance(storage, QuantLayout):
            return self._keys[name, storage.format.name, storage.axes]
        return self._keys.get((name, str(storage), ()), name)

    def plain(self, key: str) -> Value:
        array = self.tensors[key]
        return self.typed(key, array.dtype, array.shape)

    def factors(self, balance: Balance, shape: Shape) -> Value:
        """Return a balance's factors in float32, to broadcast against a tensor of this shape."""
        g = self._g

        def shaped() -> Value:
            if balance.groups > 1:
                return g.constant(balance.shaped(shape))
            x = g.cast(self.plain(self._factors[balance.content]), np.float32)
            wanted = balance.shaped(shape).shape
            return x if len(wanted) == 1 else g.emit("Reshape", x, g.integers(*wanted))

        with g.in_main_graph():
            return g.shared((balance, shape if balance.groups > 1 else len(shape)), shaped)

    def typed(
        self,
        key: str,
        dtype: Dtype,
        shape: Shape,
        *,
        transposed: bool = False,
        xor: int = 0,
        as_bytes: Shape | None = None,
        name: str = "",
    ) -> Value:
        """Return a tensor as another type or shape. That is the shape after any transposition.

        ``xor`` flips bits of each byte, as makes signed codes unsigned. With ``as_bytes``, the
        result is then declared as bytes of that shape.
        """
        if key not in self.written:
            array, form = self.tensors[key], dict[str, Any](transposed=transposed)
            if xor:
                array, form["xor"] = raw_bytes(array) ^ np.uint8(xor), xor
            if transposed and (array.dtype, array.shape) == (dtype, shape[::-1]):
                array = array.T
            elif transposed:
                array = raw_bytes(from_raw_bytes(raw_bytes(array), dtype, shape[::-1]).T)
            if as_bytes:
                form["codes"] = {"type": CODES[dtype], "shape": shape}
                dtype, shape = np.dtype(np.uint8), as_bytes
            known = array if (array.dtype, array.shape) == (dtype, shape) else None
            value = Value(self._g.name(name or key), dtype, known)
            self.names.add(value.name)
            self.written[key] = Initializer(value, shape, array, form)
        return self.written[key].value

    def unpacked(self, node: Node) -> Value:
        """Return a weight that another tool quantised, in the type that it came in."""
        given = node.attributes
        return self.typed(
            node.inputs[0], onnx_dtype(given["to"]), tuple(given["shape"]), name=node.outputs[0]
        )
