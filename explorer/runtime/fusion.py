"""What ONNX Runtime's CPU provider computes for a plan: which integer kernels, and their rounding.

The export names these kernels outright, so they do not depend on the optimiser's patterns.
"""

import math
from dataclasses import replace

from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout
from explorer.formats.presets import PRESETS, in_groups_of
from explorer.formats.quantized import QuantFormat
from explorer.graph.chains import Chain, bias_of, chains_of
from explorer.graph.graph import Graph, Node
from explorer.graph.operands import operands_of
from explorer.graph.weight_uses import Use, uses_of
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.runtime.compiled_plan import CompiledPlan, Kernel

ONNXRUNTIME = "onnxruntime"
QLINEAR_CONV, QLINEAR_ADD, CONV_INTEGER = "QLinearConv", "QLinearAdd", "ConvInteger"
MATMUL_INTEGER, MATMUL_NBITS = "MatMulIntegerToFloat", "MatMulNBits"

_BLOCKS = 16, 128  # MatMulNBits takes the powers of two from the first. Larger ones gain nothing.


def computed_in(dtype: FloatFormat, target: str | None) -> FloatFormat:
    """These runtimes have next to no 16-bit kernels, so such types hold only parameters."""
    is_only_stored = dtype in (FLOAT16, BFLOAT16) and target in (ONNXRUNTIME, "llama.cpp")
    return FLOAT32 if is_only_stored else dtype


def kernel_for(
    node: Node, weights: QuantFormat | None, inputs: QuantFormat | None, summed: int
) -> str | None:
    """Name the kernel for a product with a weight that has ``summed`` values to a channel."""
    if not (weights and weights.element.is_integer) or weights.super_block:
        return None
    is_integer = _is_8_bit(inputs) and weights.granularity == "channel"
    if node.op == "Conv":
        # Its kernels take just one zero point for all filters.
        if not (inputs and is_integer) or weights.has_zero_point:
            return None
        return QLINEAR_CONV if inputs.is_static else CONV_INTEGER
    if not _is_plain_product(node):
        return None
    return MATMUL_INTEGER if is_integer else MATMUL_NBITS if block_of(weights, summed) else None


def has_kernels(graph: Graph, layer: str, precision: Precision) -> bool:
    """Whether each of a layer's products with a narrow weight would get an integer kernel."""
    products, operands = uses_of(graph).products, operands_of(graph)
    if not (precision.weights and layer in operands.weighted):
        return True
    return all(
        (use := products.get(index))
        and use.is_whole
        and kernel_for(graph.nodes[index], precision.weights, precision.inputs, _summed(graph, use))
        for index in graph.layers[layer]
        if len(operands.activations.get(index, ())) == 1
    )


def block_of(weights: QuantFormat, summed: int) -> int | None:
    """Return a size of block for MatMulNBits such that each lies within one group."""
    least, most = _BLOCKS
    if weights.has_blocks and weights.block < summed:
        return block if (block := math.gcd(weights.block, most)) >= least else None
    return max(math.gcd(summed, most), 2 * least)


def chain_ends(graph: Graph) -> dict[int, str]:
    """Return the tensor that a QLinearConv would round, by the position of each Conv."""
    return {
        index: graph.nodes[chain.nodes[-1]].outputs[0]
        for index, chain in chains_of(graph).items()
        if graph.nodes[index].op == "Conv" and not chain.is_output
    }


def rounded_outputs(graph: Graph, plan: Plan) -> dict[str, list[str]]:
    """Return the tensors whose ranges a plan may need, for each layer of convolutions."""
    found: dict[str, list[str]] = {}
    for index, name in chain_ends(graph).items() if plan.target == ONNXRUNTIME else ():
        node = graph.nodes[index]
        own = plan[str(node.layer)]
        if _is_8_bit(own.inputs) and own.inputs and own.inputs.is_static:
            found.setdefault(str(node.layer), []).append(name)
    return found


def convolutions_of_shared_codes(compiled: CompiledPlan) -> set[int]:
    """Return the Convs whose input a kernel could no longer hand over, if it were rescaled."""
    graph = compiled.graph
    if compiled.plan.target != ONNXRUNTIME:
        return set()
    return {
        index
        for start, chain in chains_of(graph).items()
        if graph.nodes[start].op == "Add" or not chain.takes_factors
        for index, _ in chain.convolutions
    }


def with_paired_weights(compiled: CompiledPlan) -> CompiledPlan:
    """Mark the int8 weights that only meet uint8 codes, where the quickest kernels can saturate."""
    if compiled.plan.target != ONNXRUNTIME or not any(step.narrows for step in compiled.steps):
        return compiled
    graph, steps, copies = compiled.graph, list(compiled.steps), dict(compiled.copies)

    def can_saturate(use: Use) -> bool:
        kernel, shape = _kernel(compiled, use), graph.weights[use.weight].shape
        is_depthwise = shape[:2] == (use.groups, 1)  # Its kernel sums in 32 bits.
        return kernel == MATMUL_INTEGER or (kernel == QLINEAR_CONV and not is_depthwise)

    for name, uses in uses_of(graph).of.items():
        for layout in copies[name]:
            if isinstance(layout, QuantLayout) and layout.format == PRESETS["int8"]:
                own = [use for use in uses if _weight_layout(compiled, use) == layout]
                if all(map(can_saturate, own)):
                    paired = replace(layout, paired=True)
                    copies[name] = tuple(paired if x == layout else x for x in copies[name])
                    for index, slot in (use.read_at for use in own):
                        narrows = {**steps[index].narrows, slot: paired}
                        steps[index] = replace(steps[index], narrows=narrows)
    return replace(compiled, steps=tuple(steps), copies=copies)


def with_kernels(compiled: CompiledPlan) -> CompiledPlan:
    if compiled.plan.target != ONNXRUNTIME or not any(step.narrows for step in compiled.steps):
        return compiled
    graph, steps, products = compiled.graph, list(compiled.steps), uses_of(compiled.graph).products
    chains, kernels, ranges = chains_of(graph), dict[int, Kernel](), _output_ranges(compiled)
    held: set[str] = set()  # The tensors that stay in 8 bits.

    def rounds(index: int, **layouts: QuantLayout) -> None:
        steps[index] = replace(steps[index], kernel=steps[index].kernel._replace(**layouts))  # type: ignore[arg-type]

    for index, node in enumerate(graph.nodes):
        use, chain, narrows = products.get(index), chains.get(index), steps[index].narrows
        op = use and _kernel(compiled, use)
        if chain and not all(_is_float32(compiled, each) for each in chain.nodes):
            chain = None
        if chain and chain.pool is not None and not _is_float32(compiled, chain.pool):
            chain = replace(chain, pool=None, convolutions=())
        output = None
        if op == QLINEAR_CONV:
            if chain and index in ranges:
                output = _readers_layout(compiled, chain, True) or ranges[index]
            op = op if output else CONV_INTEGER
        elif node.op == "Add" and chain and held.issuperset(node.inputs):
            output = _readers_layout(compiled, chain, False)
            op = QLINEAR_ADD if output else None
        elif node.op == "MatMul" and len(narrows) == 2 and _is_float32(compiled, index):
            are_computed = graph.stored.keys().isdisjoint(node.inputs) and not node.within
            if are_computed and all(_is_8_bit(each.format) for each in narrows.values()):
                op = MATMUL_INTEGER
        if op == MATMUL_NBITS and use and (weights := _weight_layout(compiled, use)):
            fmt = in_groups_of(PRESETS["int8"], block_of(weights.format, _summed(graph, use)))
            balance = narrows[0].balance if 0 in narrows else None
            rounds(index, input=QuantLayout(fmt.for_inputs, (-1,), balance=balance))
        if chain and output:
            rounds(chain.nodes[-1], output=output)
            ends = chain.nodes[-1], chain.pool
            held.update(graph.nodes[each].outputs[0] for each in ends if each is not None)
        if op:
            kernels[index] = Kernel(op, use, chain if output else None, output)
    return replace(compiled, steps=tuple(steps), kernels=kernels)


def _kernel(compiled: CompiledPlan, use: Use) -> str | None:
    graph, node = compiled.graph, compiled.graph.nodes[use.node]
    weights, inputs = _weight_layout(compiled, use), compiled.steps[use.node].narrows.get(0)
    if not (weights and use.is_whole and use.slot == 0):
        return None
    factors = {x.balance.content if x and x.balance else None for x in (weights, inputs)}
    has_fixed_bias = node.op != "Conv" or not (bias := bias_of(graph, node)) or bias in graph.stored
    is_single = _is_float32(compiled, use.node) and _is_float32(compiled, use.read_at[0])
    if len(factors) > 1 or not (has_fixed_bias and is_single):
        return None
    return kernel_for(node, weights.format, inputs.format if inputs else None, _summed(graph, use))


def _readers_layout(compiled: CompiledPlan, chain: Chain, has_scales: bool) -> QuantLayout | None:
    """Return the layout in which all convolutions read a result, which then is rounded just once.

    A kernel that has a scale for each channel can divide by their factors on the way.
    """
    layouts = {compiled.steps[index].narrows.get(slot) for index, slot in chain.convolutions}
    layout = layouts.pop() if len(layouts) == 1 else None
    if not (layout and layout.range is not None and _is_8_bit(layout.format)):
        return None
    return layout if not layout.balance or (has_scales and chain.takes_factors) else None


def _output_ranges(compiled: CompiledPlan) -> dict[int, QuantLayout]:
    starts = {name: index for index, name in chain_ends(compiled.graph).items()}
    measured = compiled.plan.calibration.outputs
    return {
        starts[name]: QuantLayout.of_range(PRESETS["uint8"], *ends)
        for path, names in rounded_outputs(compiled.graph, compiled.plan).items()
        for name, ends in zip(names, measured.get(path, ()), strict=False)
        if isinstance(ends, tuple)
    }


def _weight_layout(compiled: CompiledPlan, use: Use) -> QuantLayout | None:
    return compiled.steps[use.read_at[0]].narrows.get(use.read_at[1])


def _summed(graph: Graph, use: Use) -> int:
    return math.prod(graph.weights[use.weight].shape[axis] for axis in use.axes)


def _is_8_bit(fmt: QuantFormat | None) -> bool:
    return bool(fmt and fmt.element.is_integer and fmt.element.bits == 8 and not fmt.has_blocks)


def _is_float32(compiled: CompiledPlan, index: int) -> bool:
    return compiled.steps[index].writes == (FLOAT32,)


def _is_plain_product(node: Node) -> bool:
    given = node.attributes
    is_scaled = given.get("alpha", 1) != 1 or given.get("beta", 1) != 1
    return node.op in ("MatMul", "Gemm") and not (is_scaled or given.get("transA"))
