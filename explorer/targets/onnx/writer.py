"""A deployed graph's nodes as ONNX's, with a Cast wherever two formats meet."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from explorer.castable.file import Content
from explorer.formats.floats import BFLOAT16, FLOAT32, FloatFormat, format_of, widest
from explorer.graph.graph import Node
from explorer.graph.recast import stored_as
from explorer.graph.roles import roles_of
from explorer.importers.onnx.tensors import CODES
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.fusion import ONNXRUNTIME
from explorer.targets.onnx import (
    mxnet_operators,  # noqa: F401
    products,  # noqa: F401
    quantization,
    regions,
)
from explorer.targets.onnx.balancing import Balancing
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.initializers import Initializers
from explorer.targets.onnx.kernels import KernelWriter
from explorer.targets.onnx.lookups import looked_up
from explorer.targets.onnx.lowering import LoweringContext, Shapes, lower
from explorer.targets.onnx.narrow_weights import NarrowWeight
from explorer.targets.onnx.quantization import transposed_balance
from explorer.targets.onnx.saturation import Saturation, saturated
from explorer.targets.onnx.schemas import Dtype, Inexpressible, makes_sequence, schema_of
from explorer.targets.onnx.weight_forms import WeightForms


class Writer:
    """Writes for one opset, and raises NeedsOpset on finding that it is too old."""

    def __init__(
        self, compiled: CompiledPlan, shapes: Shapes, content: Content, opset: int
    ) -> None:
        graph = compiled.graph
        self.graph, self.compiled, self.shapes = graph, compiled, shapes
        self.g = NodeEmitter(opset, (port.name for port in (*graph.inputs, *graph.outputs)))
        self.initializers = Initializers(content, self.g)
        self.balancing = Balancing(compiled, shapes)
        self.values = {port.tensor: Value(port.name, port.dtype) for port in graph.inputs}
        self.refusals: dict[str, list[str]] = {}  # For each reason, the layers.
        self._saturation = Saturation(compiled)
        self._sequence_dtype = self._dtype_of_sequences()
        self._forms = WeightForms(compiled, self.rank)
        self._kernels = KernelWriter(self)
        # Without VNNI, ONNX Runtime's products of uint8 and int8 saturate, unlike two uint8's.
        self._is_for_runtime = graph.plan.target == ONNXRUNTIME
        self._has_uint8_inputs = any(
            each.inputs and (each.inputs.has_zero_point or self._is_for_runtime)
            for each in graph.plan.values()
        )
        self._has_float8_inputs = any(
            each.inputs and not each.inputs.element.is_integer for each in graph.plan.values()
        )

    def write(self) -> list[Value]:
        """Write every node, and return the outputs in their declared types."""
        self.write_nodes(self._forms.needed)
        dtypes = {precision.dtype for precision in self.graph.plan.values()}
        operators = {node.op_type for node in self.g.makers.values()}
        if dtypes - {FLOAT32} and "DequantizeLinear" in operators:
            # Only onnx.reference runs other dtypes faithfully, and it has no older version.
            self.g.require(19)
        outputs = []
        for port in self.graph.outputs:
            self.g.stem = port.name
            fmt = format_of(port.dtype)
            y = self._found(port.tensor, self.compiled.formats.get(port.tensor))
            outputs.append(self.converted(port.tensor, y, fmt))
        return outputs

    def write_nodes(self, indices: Iterable[int]) -> None:
        for index in indices:
            node = self.graph.nodes[index]
            with self.g.naming(node.layer, node.outputs[0]):
                try:
                    self._write(index, node)
                except Inexpressible as error:
                    self._refuse(index, str(error))

    def read(self, index: int, slot: int) -> Value | None:
        """Return a node's input in the format in which it reads it."""
        name, step = self.graph.nodes[index].inputs[slot], self.compiled.steps[index]
        fmt, layout, g = step.reads[slot], step.narrows.get(slot), self.g
        if not name:
            return None
        if slot in self.graph.nodes[index].operator.shapes and name in self.graph.weights:
            # Any copy will do, and a narrow one may not have the weight's shape.
            return g.emit("ConstantOfShape", g.integers(*self.graph.weights[name].shape))
        with g.naming(None, f"{name}_{layout.format if layout else fmt}"):
            place, stored = (index, slot), self.initializers
            restores = place not in self.balancing.cancelled
            divisor = self.balancing.divided.get(place)
            transposed = self._forms.is_transposed(index, slot)
            if layout and fmt and name in self.graph.weights:
                form = quantization.Form(transposed, self._has_uint8_inputs, restores, divisor)
                return quantization.narrow_weight(g, self.narrow_weight(index, slot), fmt, form)
            if layout and fmt:
                codes = self.codes(index, slot)
                factors = self._factors(index, slot) if restores else None
                hides = self._is_for_runtime or quantization.meets_float_weight(
                    self.compiled, index
                )
                return quantization.dequantized(g, codes, layout, fmt, factors, hides)
            if transposed:
                key, divisor = stored.key(name, fmt), divisor and transposed_balance(divisor)
                array = stored.tensors[key]
                x = stored.typed(key, array.dtype, array.shape[::-1], transposed=True)
            else:
                x = self._found(name, fmt)
            x = self.converted(name, x, fmt)
            if divisor:
                x = g.emit("Div", x, stored.factors(divisor, self.graph.stored[name].shape))
            return x

    def codes(self, index: int, slot: int) -> quantization.Codes:
        """Return an activation that a node reads in a narrow format, as that format's codes."""
        name, step = self.graph.nodes[index].inputs[slot], self.compiled.steps[index]
        fmt, layout = step.reads[slot], step.narrows[slot]
        if held := self._kernels.held(name, layout):
            return held
        if (rank := self.rank(name)) is None and (layout.balance or layout.range is None):
            raise Inexpressible(f"{layout.format} inputs that no batch has reached")
        with self.g.naming(None, f"{name}_{layout.format}"):
            x = self.converted(name, self._found(name, fmt), fmt)
            factors = None if (index, slot) in self.balancing.folded else self._factors(index, slot)
            return quantization.quantized(
                self.g, x, layout, rank or 0, factors, self._is_for_runtime
            )

    def narrow_weight(self, index: int, slot: int) -> NarrowWeight:
        copy = self.graph.nodes[index].inputs[slot], self.compiled.steps[index].narrows[slot]
        key = self.initializers.key(*copy)
        return NarrowWeight(self.g, self.initializers, key, copy[1], self._forms.has_one(copy))

    def _factors(self, index: int, slot: int) -> Value | None:
        balance = self.compiled.steps[index].narrows[slot].balance
        rank = self.rank(self.graph.nodes[index].inputs[slot]) or 0
        return self.initializers.factors(balance, (1,) * rank) if balance else None

    def converted(self, name: str, x: Value, fmt: FloatFormat | None) -> Value:
        """Take ``x``, which holds the tensor ``name``, to a format as a run does."""
        source = format_of(x.dtype)
        if fmt is None or source is None or x.is_sequence:
            return x
        if not fmt.holds(source) and self._saturation.reaches(name, fmt):
            return self.g.shared((x, fmt), lambda: saturated(self.g, x, fmt))
        return self.g.cast(x, fmt.dtype)

    def rank(self, name: str) -> int | None:
        if name in self.graph.stored:
            return self.graph.stored[name].ndim
        return len(self.shapes[name]) if name in self.shapes else None

    def _write(self, index: int, node: Node) -> None:
        if node.operator.opens:
            (regions.write_if if node.op == "If" else regions.write_loop)(self, index)
            return
        if node.op == "UnpackCodes":
            self.values[node.outputs[0]] = self.initializers.unpacked(node)
            return
        step = self.compiled.steps[index]
        writes = step.writes
        if self._kernels.write(index):
            return
        if index in self._forms.lookups:
            self.values[node.outputs[0]] = self._looked_up(index, node)
            return
        if node.op == "Transpose" and self._forms.is_transposed(index, 0):
            node = replace(node, op="Identity", attributes={})
        if node.op == "Gemm" and self._forms.is_transposed(index, 1):
            node = replace(node, attributes={**node.attributes, "transB": 0})
        if kept := self._moved_as_it_is(index, node):
            others = (self.read(index, slot) for slot in range(1, len(node.inputs)))
            inputs = [self.values[node.inputs[0]], *others]
            writes = (kept,) * len(writes)
        else:
            inputs = [self.read(index, slot) for slot in range(len(node.inputs))]
        outputs = self._computed(node, inputs, writes)
        for name, y, fmt in zip(node.outputs, outputs, writes, strict=True):
            self.values[name] = self.converted(name, y, fmt)

    def _looked_up(self, index: int, node: Node) -> Value:
        weight, fmt = self.narrow_weight(index, 0), self.compiled.steps[index].writes[0]
        indices = self.read(index, 1)
        assert indices
        assert fmt
        rows = looked_up(self.g, weight, indices, self.rank(node.inputs[1]) or 0)
        return quantization.in_dtype(self.g, rows, weight.largest_scale, weight.layout, fmt)

    def _computed(
        self, node: Node, inputs: list[Value | None], writes: tuple[FloatFormat | None, ...]
    ) -> list[Value]:
        g, first = self.g, inputs[0] if inputs else None
        if node.op == "Identity" and first and first.name in self.initializers.names:
            return [first]  # Quantisers look for a product's weight among the initializers.
        if node.operator.converts and first and writes[0]:
            return [first if format_of(first.dtype) else g.cast(first, writes[0].dtype)]
        if node.op == "SequenceEmpty" and writes[0]:
            return [g.emit("SequenceEmpty", dtype=CODES[self._sequence_dtype])]
        if _is_sequence_maker(node):
            inputs = [
                g.cast(x, self._sequence_dtype) if x and format_of(x.dtype) else x for x in inputs
            ]
        elif not node.operator.moves and any(
            fmt and self._saturation.reaches(name, fmt)
            for name, fmt in zip(node.outputs, writes, strict=True)
        ):
            inputs = [x and g.widened(x) for x in inputs]
        elif node.layer is None and node.outputs[0] in roles_of(self.graph).static:
            # No plan reaches what is made of a file's literals, and runtimes lack it in bfloat16.
            inputs = [g.widened(x) if x and x.dtype == BFLOAT16.dtype else x for x in inputs]
        rank = self.rank(node.inputs[0]) if inputs else None
        return lower(g, LoweringContext(node, rank, self._has_float8_inputs), inputs)

    def _found(self, name: str, fmt: FloatFormat | None) -> Value:
        if name in self.values:
            return self.values[name]
        if name in self.graph.weights:
            return self.initializers.plain(self.initializers.key(name, fmt))
        return self.g.constant(stored_as(self.graph, name, fmt) if fmt else self.graph.stored[name])

    def _moved_as_it_is(self, index: int, node: Node) -> FloatFormat | None:
        """Return the format in which a node may move its input, without a run's early widening."""
        operator, fmt = node.operator, self.compiled.steps[index].writes[0]
        moves_one = (
            operator.moves and not operator.joins and node.value_inputs() == [*node.inputs[:1]]
        )
        x = self.values.get(node.inputs[0]) if moves_one and node.inputs else None
        held = format_of(x.dtype) if x and not x.is_sequence and node.layer is None else None
        return held if held and fmt and fmt.holds(held) else None

    def _dtype_of_sequences(self) -> Dtype:
        """Return one type for all sequences: ONNX cannot cast one, or hold bfloat16 in it."""
        formats = [
            fmt
            for node, step in zip(self.graph.nodes, self.compiled.steps, strict=True)
            if _is_sequence_maker(node) and (fmt := step.writes[0])
        ]
        fmt = widest(formats or [FLOAT32])
        return (FLOAT32 if fmt is BFLOAT16 else fmt).dtype

    def _refuse(self, index: int, reason: str) -> None:
        """Record a refusal and go on with placeholders, so that one message can name them all."""
        node, dtypes = self.graph.nodes[index], roles_of(self.graph).dtypes
        self.refusals.setdefault(reason, []).append(node.layer or node.outputs[0])
        made = self.graph.parts.get((node.outputs[0], "results"), [index])
        for name in (name for each in made for name in self.graph.nodes[each].outputs):
            fmt = self.compiled.formats.get(name)
            self.values[name] = Value(name, np.dtype(fmt.dtype if fmt else dtypes[name]))


def _is_sequence_maker(node: Node) -> bool:
    return not node.operator.opens and schema_of(node.op) is not None and makes_sequence(node.op)
