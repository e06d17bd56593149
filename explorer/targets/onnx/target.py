"""ONNX as a target, and ONNX Runtime's CPU provider, which loads only some ONNX files.

The methods import the rest of this package, since onnx takes a moment to import.
"""

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from explorer.castable.file import castable_content
from explorer.errors import UnsupportedError
from explorer.formats.floats import FloatFormat
from explorer.formats.quantized import QuantFormat
from explorer.graph.graph import Graph, Node
from explorer.plan.precision import Precision
from explorer.runtime.batch_pass import Shapes
from explorer.runtime.fusion import ONNXRUNTIME, computed_in, has_kernels
from explorer.storage.destinations import Destination
from explorer.targets.base import Arrays, Deployment, Reasons, Target, Written, refusal
from explorer.targets.measurement import Runtime

_RUNTIME_ELEMENTS = frozenset(("int8", "uint8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"))
_ELEMENTS = _RUNTIME_ELEMENTS | {"float4_e2m1fn"}  # Those that DequantizeLinear is written for.


class Onnx(Target):
    name, suffix = "onnx", ".onnx"
    formats = ("float16", "int8", "int8_g32", "uint4", "int4")
    _must_load = False  # In ONNX Runtime.

    def destinations(self, path: Path, graph: Graph | None) -> Sequence[Destination]:
        from explorer.targets.onnx.saving import LARGEST_INLINE_FILE, onnx_destinations

        widest = np.dtype(np.float64).itemsize
        size = np.inf if graph is None else sum(widest * x.size for x in graph.stored.values())
        return onnx_destinations(path)[: 1 if size <= LARGEST_INLINE_FILE else 2]

    def certain(self, destinations: Sequence[Destination]) -> Sequence[Destination]:
        return destinations[:1]

    def dtype_objection(self, dtype: FloatFormat) -> str | None:
        return None if dtype.is_native else dtype.name

    def operand_objection(self, node: Node, fmt: QuantFormat, *, is_weight: bool) -> str | None:
        is_packed = is_weight and fmt.element.is_integer  # Nodes unpack the widths that ONNX lacks.
        if (
            fmt.super_block
            or not (is_packed or fmt.element.name in _ELEMENTS)
            or (fmt.has_blocks and not is_weight)
        ):
            return f"{fmt} {'weights' if is_weight else 'inputs'}"
        is_inside = node.op == "Attention" and not is_weight
        return f"{fmt} inputs inside a fused Attention" if is_inside else None

    def objection(self, graph: Graph, layer: str, precision: Precision) -> str | None:
        from explorer.targets.onnx.capabilities import supports_dtype

        reason = super().objection(graph, layer, precision)
        dtype = computed_in(precision.dtype, self.name)
        is_settled = reason or supports_dtype(graph, layer, dtype, in_runtime=self._must_load)
        return reason if is_settled else f"this layer's operators in {dtype}"

    def refusal(self, reasons: Reasons) -> UnsupportedError:
        return refusal("ONNX Runtime" if self._must_load else "ONNX", reasons)

    def write(self, deployment: Deployment, destinations: Sequence[Destination]) -> Written:
        from explorer.targets.onnx.checked import write_onnx

        content = castable_content(deployment.graph, deployment.drift)
        content = replace(content, metadata={**deployment.properties, **content.metadata})
        return write_onnx(destinations, deployment, content, compares=self.can_time)


class OnnxRuntime(Onnx):
    """`runtime.fusion` has its arithmetic."""

    name, _must_load = ONNXRUNTIME, True
    formats = ("float16", "int8", "int8+uint8", "uint4", "int4")

    @property
    def can_time(self) -> bool:
        return importlib.util.find_spec("onnxruntime") is not None

    def timed(self, graphs: Sequence[Graph], batch: Arrays, shapes: Shapes) -> list[Runtime]:
        from explorer.targets.onnx.measuring import timed

        if not self.can_time:
            raise UnsupportedError("Timing needs ONNX Runtime: pip install onnxruntime.")
        return timed(graphs, batch, shapes)

    def is_quick(self, graph: Graph, layer: str, precision: Precision) -> bool:
        return has_kernels(graph, layer, precision)

    def operand_objection(self, node: Node, fmt: QuantFormat, *, is_weight: bool) -> str | None:
        """Also refuse FP4 elements and 8-bit scales, which its DequantizeLinear lacks."""
        has_kernel = (
            fmt.element.is_integer or fmt.element.name in _RUNTIME_ELEMENTS
        ) and fmt.scale.dtype.itemsize > 1
        return super().operand_objection(node, fmt, is_weight=is_weight) if has_kernel else fmt.name
