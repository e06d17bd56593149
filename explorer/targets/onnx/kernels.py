"""Writing the integer kernels that ``runtime.fusion`` has chosen for ONNX Runtime."""

import functools
from typing import Protocol

import numpy as np

from explorer.formats.floats import FLOAT32
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Node
from explorer.graph.weight_uses import Use
from explorer.quantize.pairs import pairs_fit
from explorer.quantize.scales import static_scale
from explorer.runtime import fusion
from explorer.runtime.compiled_plan import CompiledPlan, Kernel
from explorer.runtime.integer_biases import folded
from explorer.targets.onnx.balancing import Balancing
from explorer.targets.onnx.emitter import NodeEmitter, Value
from explorer.targets.onnx.lowering import LoweringContext, lower
from explorer.targets.onnx.narrow_weights import NarrowWeight, packed_rows
from explorer.targets.onnx.quantization import Codes, as_floats, scale_and_zero

_FLOAT, _BYTE = FLOAT32.dtype, np.dtype(np.uint8)
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy_level.


class GraphWriter(Protocol):
    """The part of the graph's writer that a kernel needs."""

    compiled: CompiledPlan
    g: NodeEmitter
    values: dict[str, Value]
    balancing: Balancing

    def read(self, index: int, slot: int) -> Value | None: ...
    def codes(self, index: int, slot: int) -> Codes: ...
    def narrow_weight(self, index: int, slot: int) -> NarrowWeight: ...
    def rank(self, name: str) -> int | None: ...


class KernelWriter:
    def __init__(self, writer: GraphWriter) -> None:
        self._writer, self._g, self._compiled = writer, writer.g, writer.compiled
        self._nodes = writer.compiled.graph.nodes
        self._held: dict[str, tuple[QuantLayout, Codes]] = {}
        self._taken_in: set[int] = set()

    @functools.cached_property
    def _before_floats(self) -> set[str]:
        """The tensors that reach a node which must stay in float, as they are or just moved."""
        found: set[str] = set()
        for index, node in reversed(list(enumerate(self._nodes))):
            passes_on = node.operator.moves or node.op == "MaxPool"
            stays_float = index not in self._compiled.kernels and _fuses_unfaithfully(node)
            if stays_float or (passes_on and not found.isdisjoint(node.outputs)):
                found.update(node.inputs)
        return found

    def held(self, name: str, layout: QuantLayout) -> Codes | None:
        """Return a tensor's codes, if a kernel has made them in this layout."""
        own, codes = self._held.get(name, (None, None))
        return codes if own == layout else None

    def write(self, index: int) -> bool:
        """Write a node's kernel. Return False if it has none, and is part of none."""
        node, kernel = self._nodes[index], self._compiled.kernels.get(index)
        if kernel is None:
            return index in self._taken_in
        if kernel.chain:
            write = self._added if kernel.op == fusion.QLINEAR_ADD else self._convolved
            self._hand_over(kernel, write(index, kernel))
            return True
        if kernel.use is None:
            if min(self._writer.rank(name) or 0 for name in node.inputs) < 2:
                return False
            y = self._of_two_activations(index)
        else:
            y = {
                fusion.CONV_INTEGER: self._convolved_to_floats,
                fusion.MATMUL_INTEGER: self._multiplied,
                fusion.MATMUL_NBITS: self._multiplied_in_blocks,
            }[kernel.op](index, kernel.use)
        self._writer.values[node.outputs[0]] = y
        return True

    def _convolved(self, index: int, kernel: Kernel) -> Value:
        """A QLinearConv has the BatchNorm and its readers' factors in its scales and its bias."""
        assert kernel.use
        assert kernel.output
        g, x, weight = self._g, self._writer.codes(index, 0), self._writer.narrow_weight(index, 1)
        gain, bias = folded(self._compiled, index)
        scales = weight.stored.tensors[weight.entry["scales"][0]].reshape(-1) * gain
        step = static_scale(self._compiled.steps[index].narrows[0])[0]
        integers = np.rint(bias / (step * scales)).astype(np.int32)
        if balance := kernel.output.balance:
            scales /= balance.factors
        is_depthwise = weight.shape[:2] == (kernel.use.groups, 1)
        codes, zero = self._integers(kernel.use, False, is_depthwise or self._is_safe(kernel.use))
        inputs = [*x[:3], codes, g.constant(scales.astype(_FLOAT)), zero]
        inputs += [*scale_and_zero(g, kernel.output, True), g.constant(integers)]
        return g.add(kernel.op, inputs, [_BYTE], self._nodes[index].attributes)[0]

    def _added(self, index: int, kernel: Kernel) -> Value:
        assert kernel.output
        a, b = (self._held[name][1] for name in self._nodes[index].inputs)
        inputs = [*a[:3], *b[:3], *scale_and_zero(self._g, kernel.output, True)]
        return self._g.add_microsoft(kernel.op, inputs, _BYTE)

    def _hand_over(self, kernel: Kernel, y: Value) -> None:
        """Apply a chain's ReLU and pool to its codes. Floats are made only if a node reads them."""
        chain, layout, g = kernel.chain, kernel.output, self._g
        assert chain
        assert layout
        scale, zero = scale_and_zero(g, layout, True)
        assert zero.array is not None
        ends = np.rint(np.array(chain.bounds) / static_scale(layout)[0] + zero.array).clip(0, 255)
        if ends.tolist() != [0, 255]:
            y = g.emit("Clip", y, *(g.scalar(end, _BYTE) for end in ends))

        def hold(node: Node, codes: Value) -> None:
            name, own = node.outputs[0], Codes(codes, scale, zero)
            self._held[name] = layout, own
            with g.naming(None, name):
                self._writer.values[name] = as_floats(
                    g, own, spelled_out=name in self._before_floats
                )

        for index in chain.nodes:  # Of all but the last, only the shape can be read.
            hold(self._nodes[index], y)
        self._taken_in.update(chain.nodes)
        if chain.pool is not None:
            pool = self._nodes[chain.pool]
            with g.naming(pool.layer, pool.outputs[0]):
                hold(pool, lower(g, LoweringContext(pool, None), [y])[0])
            self._taken_in.add(chain.pool)

    def _convolved_to_floats(self, index: int, use: Use) -> Value:
        g, x, weight = self._g, self._writer.codes(index, 0), self._writer.narrow_weight(index, 1)
        codes, zero = self._integers(use, False, False)
        inputs = [x.values, codes, x.zero, zero]
        (sums,) = g.add("ConvInteger", inputs, [np.dtype(np.int32)], self._nodes[index].attributes)
        channels = (-1, *[1] * (len(weight.shape) - 2))
        scales = g.emit("Mul", weight.scales(weight.shape[:1], False), x.scale)
        scales = g.emit("Reshape", scales, g.integers(*channels))
        scales = g.emit("Mul", scales, x.token_scales) if x.token_scales else scales
        y = g.emit("Mul", g.cast(sums, _FLOAT), scales)
        bias = self._bias(index)
        return g.emit("Add", y, g.emit("Reshape", bias, g.integers(*channels))) if bias else y

    def _multiplied(self, index: int, use: Use) -> Value:
        g, x = self._g, self._writer.codes(index, 0)
        weight = self._writer.narrow_weight(*use.read_at)
        channels = weight.shape[use.summed_first]
        codes, zero = self._integers(use, not use.summed_first, self._is_safe(use))
        zeros = weight.zero_points((channels,), False, in_bytes=True) or zero
        scales = self._divided(use, weight.scales((channels,), False), (channels,))
        bias = self._bias(index)
        own = bias if self._is_vector(index, channels) and not x.token_scales else None
        inputs = [x.values, codes, x.scale, scales, x.zero, zeros, own]
        y = g.add_microsoft(fusion.MATMUL_INTEGER, inputs, _FLOAT)
        y = g.emit("Mul", y, x.token_scales) if x.token_scales else y
        return g.emit("Add", y, bias) if bias and not own else y

    def _of_two_activations(self, index: int) -> Value:
        a, b = (self._writer.codes(index, slot) for slot in (0, 1))
        inputs = [a.values, b.values, a.scale, b.scale, a.zero, b.zero]
        y = self._g.add_microsoft(fusion.MATMUL_INTEGER, inputs, _FLOAT)
        for scales in filter(None, (a.token_scales, b.token_scales)):
            y = self._g.emit("Mul", y, scales)
        return y

    def _multiplied_in_blocks(self, index: int, use: Use) -> Value:
        g, weight, turned = self._g, self._writer.narrow_weight(*use.read_at), use.summed_first
        channels, length = weight.shape[::-1] if turned else weight.shape
        rounding = self._compiled.steps[index].kernel.input
        assert rounding
        block, group = rounding.format.block, weight.layout.block(weight.shape)
        bits = 4 if weight.layout.format.element.bits <= 4 else 8
        shape, groups = (channels, -(-length // group)), np.arange(0, length, block) // group

        def per_block(x: Value) -> Value:
            return x if len(groups) == shape[1] else g.emit("Gather", x, g.constant(groups), axis=1)

        scales = self._divided(use, g.cast(weight.scales(shape, turned), _FLOAT), (channels, 1))
        if zeros := weight.zero_points(shape, turned, in_bytes=True):
            padded = len(groups) + (len(groups) % 2 if bits == 4 else 0)
            zeros = packed_rows(g, per_block(zeros), (channels, len(groups)), padded, bits)
        bias = self._bias(index)
        own = bias if self._is_vector(index, channels) else None
        x, codes = self._writer.read(index, 0), weight.blocks(turned, bits, block)
        y = g.add_microsoft(
            fusion.MATMUL_NBITS,
            [x, codes, per_block(scales), zeros, None, own],
            _FLOAT,
            K=length,
            N=channels,
            bits=bits,
            block_size=block,
            accuracy_level=_INT8_ARITHMETIC,
        )
        return g.emit("Add", y, bias) if bias and not own else y

    def _is_safe(self, use: Use) -> bool:
        """Whether a signed weight cannot saturate. One from another target's export may."""
        layout = self._compiled.steps[use.read_at[0]].narrows[use.read_at[1]]
        if layout.format.element.name != "int8":
            return True
        return pairs_fit(self._compiled.fitted[use.weight, layout].codes(), layout)

    def _integers(self, use: Use, transposed: bool, stays_signed: bool) -> tuple[Value, Value]:
        """Return a weight's codes in 8 bits, with the zero point that they then have."""
        weight = self._writer.narrow_weight(*use.read_at)
        offset = 0 if stays_signed or weight.layout.format.has_zero_point else 128
        shape = weight.shape[::-1] if transposed else weight.shape
        codes = weight.codes(shape, transposed, offset=offset, in_bytes=True)
        return codes, self._g.scalar(offset, codes.dtype)

    def _divided(self, use: Use, scales: Value, shape: tuple[int, ...]) -> Value:
        """Fold in the factors of the next product's balance."""
        if not (divisor := self._writer.balancing.divided.get(use.read_at)):
            return scales
        factors = self._g.constant(divisor.factors.astype(_FLOAT).reshape(shape))
        return self._g.emit("Div", scales, factors)

    def _bias(self, index: int) -> Value | None:
        bias = self._writer.read(index, 2) if len(self._nodes[index].inputs) > 2 else None
        return bias and self._g.cast(bias, _FLOAT)

    def _is_vector(self, index: int, channels: int) -> bool:
        bias = self._compiled.graph.stored.get((*self._nodes[index].inputs, "")[2])
        return bias is not None and bias.shape == (channels,)


def _fuses_unfaithfully(node: Node) -> bool:
    """Whether the integer kernel that the optimiser puts between Q/DQ nodes computes otherwise.

    It rounds a product's weights, and has a coarse table for a Softmax. For an average, it divides
    a last, partial window by the wrong count, and fails to load if dilations are given.
    """
    if node.op == "AveragePool":
        return bool(node.attributes.get("ceil_mode")) or "dilations" in node.attributes
    return node.op in (*_PRODUCTS, "Softmax")
