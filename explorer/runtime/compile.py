"""Compiling a plan: giving every tensor of a graph its format."""

from dataclasses import replace
from typing import Any, Protocol

from explorer.formats.floats import FLOAT32, FLOAT64, FloatFormat, format_of, widest
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Graph, Node, Storage
from explorer.graph.operands import Operands, operands_of
from explorer.graph.roles import roles_of
from explorer.plan.plan import Plan
from explorer.quantize.fit import Fit
from explorer.quantize.tensor import QuantizedTensor
from explorer.runtime import fusion
from explorer.runtime.compiled_plan import CompiledPlan, Step
from explorer.runtime.integer_biases import with_integer_biases
from explorer.runtime.kv_cache import with_cache

# A convolution sums over neighbours, so what shares a scale there is the whole sample.
_CONVOLUTIONS = ("Conv", "ConvTranspose", "DeformConv", "CausalConvWithState")
_OF_A_SAMPLE = tuple(range(1, 8))


class Restrictions(Protocol):
    def check(self, compiled: CompiledPlan) -> None:
        """Raise an UnsupportedError if a runtime cannot take the plan."""


class RangeSource(Protocol):
    def calibrated(self, plan: Plan) -> Plan:
        """Return the plan with the ranges that its formats for inputs need."""


def compile(
    graph: Graph,
    plan: Plan,
    target: Restrictions | None = None,
    calibration: RangeSource | None = None,
) -> CompiledPlan:
    """Give every tensor its format. Without ``calibration``, the plan's own ranges are used."""
    compiled = compile_formats(graph, calibration.calibrated(plan) if calibration else plan)
    if target:
        target.check(compiled)
    return with_cache(with_integer_biases(fusion.with_kernels(compiled)))


def compile_formats(graph: Graph, plan: Plan) -> CompiledPlan:
    """Compile as far as the formats and the fits, without what integer kernels do on top."""
    # A loop's state is as wide as its first value and as what the body feeds back.
    fed_back: dict[str, FloatFormat] = {}
    while True:
        compiled = _compile(graph, plan, fed_back)
        formats = compiled.formats
        found = {state: formats[name] for state, name in graph.feedback.items() if name in formats}
        if all(formats[state] is fmt for state, fmt in found.items()):
            return _refined(fusion.with_paired_weights(compiled))
        fed_back = found


def _compile(graph: Graph, plan: Plan, fed_back: dict[str, FloatFormat]) -> CompiledPlan:
    roles = roles_of(graph)
    dtypes = dict(roles.dtypes)
    formats = {name: fmt for name in graph.stored if (fmt := format_of(dtypes[name]))}
    for port in graph.inputs:
        # The user's data keeps its bits until the first layer rounds it.
        if fmt := format_of(port.dtype):
            formats[port.tensor] = widest((fmt, FLOAT32))
    steps = []
    needed: dict[str, dict[Storage, None]] = {n: {} for n in graph.weights if n in formats}
    operands = operands_of(graph) if any(p.weights or p.inputs for p in plan.values()) else None
    for position, node in enumerate(graph.nodes):
        operator, fmt = node.operator, _format_of_node(node, plan, formats)
        stored_in = fmt
        if fmt and node.layer is not None:
            fmt = fusion.computed_in(fmt, plan.target)
        is_widened = fmt is not stored_in
        if fmt and node.outputs[0] in fed_back:
            fmt = widest((fmt, fed_back[node.outputs[0]]))
        narrows = _narrows(position, node, fmt, plan, operands) if operands and fmt else {}
        reads: list[FloatFormat | None] = []
        for slot, name in enumerate(node.inputs):
            read = None if slot in operator.shapes else formats.get(name)
            if read and fmt and operator.reads_values(slot):
                read = stored_in if is_widened and name in needed and slot not in narrows else fmt
                read = widest((fmt, FLOAT32)) if slot in operator.wide else read
            if read and name in needed:
                needed[name][narrows.get(slot, read)] = None
            reads.append(read)
        for index, name in enumerate(node.outputs):
            if own := format_of(dtypes[name]):
                if fmt and (node.layer is not None or not operator.converts):
                    own = widest((fmt, FLOAT32)) if index in operator.wide_outputs else fmt
                formats[name] = own
        steps.append(Step(tuple(reads), tuple(map(formats.get, node.outputs)), narrows))
    for port in graph.outputs:
        if port.tensor in needed:
            needed[port.tensor][formats[port.tensor]] = None
    copies = {name: tuple(wanted) or (formats[name],) for name, wanted in needed.items()}
    return CompiledPlan(graph, plan, tuple(steps), formats, copies)


def _narrows(
    position: int, node: Node, dtype: FloatFormat, plan: Plan, operands: Operands
) -> dict[int, QuantLayout]:
    narrows = {}
    own = None if node.layer is None else plan[node.layer]
    for slot, weight in operands.weights.get(position, {}).items():
        # A Transpose before a product can be a layer of its own, and setting either will do.
        wanted = (
            {own.weights} if own and own.weights else {plan[p].weights for p in weight.products}
        )
        if len(wanted) == 1 and (fmt := wanted.pop()) and fmt.changes(dtype):
            narrows[slot] = QuantLayout.of_weight(fmt, weight.axes)
    if own and own.inputs and own.inputs.changes(dtype):
        ranges = plan.calibration.ranges.get(str(node.layer), ())
        for slot, activation in operands.activations.get(position, {}).items():
            fmt = own.inputs.for_inputs
            if not fmt.is_static:
                by_sample = fmt.per_token and node.op in _CONVOLUTIONS and slot == 0
                narrows[slot] = QuantLayout(fmt, _OF_A_SAMPLE if by_sample else activation.axes)
            elif ranges and (found := ranges[activation.ordinal]) is not None:
                low, high = found if isinstance(found, tuple) else (-found, found)
                narrows[slot] = QuantLayout.of_range(fmt, low, high)
    return narrows


def _refined(compiled: CompiledPlan) -> CompiledPlan:
    """Put an export's weights and the plan's fits in place, where their formats still hold."""
    graph, steps = compiled.graph, list(compiled.steps)

    def holds(fit: Fit) -> bool:
        layouts = (steps[index].narrows.get(slot) for index, slot in fit.formats)
        return [each and each.format for each in layouts] == list(fit.formats.values())

    fits = tuple(x for x in compiled.plan.calibration.refinement.fits if x.methods and holds(x))
    stored = (each for each in graph.prequantized.values() if isinstance(each, QuantizedTensor))
    weights = {
        (each.name, each.layout.unrefined): each
        for each in (*stored, *(fit.weight for fit in fits if fit.weight))
    }
    if not fits and not weights:
        return compiled
    inputs = {place: layout for fit in fits for place, layout in fit.inputs.items()}
    correctors = {name: fit.key for fit in fits for name in fit.biases}

    def fitted(name: str, storage: Storage) -> Any:
        found = weights.get((name, storage.unrefined)) if isinstance(storage, QuantLayout) else None
        return found.layout if found else storage

    for index, (node, step) in enumerate(zip(graph.nodes, compiled.steps, strict=True)):
        corrections = tuple(correctors[name] for name in node.inputs if name in correctors)
        if step.narrows or corrections:
            narrows = {
                slot: inputs.get((index, slot)) or fitted(node.inputs[slot], layout)
                for slot, layout in step.narrows.items()
            }
            steps[index] = replace(step, narrows=narrows, corrections=corrections)
    return replace(
        compiled,
        steps=tuple(steps),
        copies={n: tuple(fitted(n, x) for x in each) for n, each in compiled.copies.items()},
        fitted={(each.name, each.layout): each for each in weights.values()},
        fits=fits,
        biases={name: bias for fit in fits for name, bias in fit.biases.items()},
    )


def reference_plan(graph: Graph, fmt: FloatFormat | None = None) -> Plan:
    """Return every layer in ``fmt``: by default float32, or float64 if the model has any."""
    if fmt is None:
        loaded = {_format_of_node(node, graph.plan, {}) for node in graph.nodes}
        fmt = FLOAT64 if FLOAT64 in loaded else FLOAT32
    return Plan(dict.fromkeys(graph.layers, fmt))


def _format_of_node(node: Node, plan: Plan, formats: dict[str, FloatFormat]) -> FloatFormat | None:
    if node.layer is not None:
        return node.dtype if node.layer in plan.upcasts else plan[node.layer].dtype
    operator = node.operator
    arriving = [
        formats[name]
        for slot, name in enumerate(node.inputs)
        if name in formats and operator.reads_values(slot) and slot not in operator.fills
    ]
    return widest(arriving) if arriving else None
