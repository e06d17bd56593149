"""Saying in one sentence where values left a format's range, and what to do about it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from explorer.analysis.diagnostics.clipping import Clip
from explorer.analysis.diagnostics.ranges import wider
from explorer.analysis.diagnostics.violations import Fault, RangeViolation
from explorer.formats.floats import FloatFormat
from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of

_KINDS = {
    Fault.TOO_LARGE: "overflow",
    Fault.INFINITE: "overflow",
    Fault.MASKED_SUM: "overflow",
    Fault.SATURATED: "saturated",
    Fault.MASK: "saturated",
    Fault.NAN: "nan",
    Fault.GUARD: "underflow",
    Fault.TOO_SMALL: "underflow",
}
_FROM_CACHE = (
    "reads keys or values from a float16 KV cache, and gives NaN or infinities where the reference "
    "has none: they may be beyond its range, so give the cache bfloat16 or q8_0"
)
_EAGER = "; eager PyTorch may upcast inside this layer, but an exported graph will not"


@dataclass(frozen=True)
class Finding:
    kind: str  # "overflow", "underflow", "saturated", "nan", "clipped", "shape" or "order"
    layer: str
    message: str
    count: int  # How many values it concerns, or for an output how many batches.
    harmless: bool = False  # On these inputs it reaches no output.
    others: tuple[str, ...] = ()  # Further layers that read the same mask or harmless constant.
    violation: RangeViolation | None = field(default=None, repr=False)


def findings_of(
    graph: Graph,
    verdicts: Mapping[RangeViolation, bool],
    clips: Iterable[Clip],
    *,
    reference_dtype: FloatFormat,
    from_pytorch: bool,
    half_cached: Collection[int],
) -> list[Finding]:
    """Return the harmful causes in order of execution, then clipping, then the harmless.

    ``half_cached`` has the nodes that read a KV cache in float16.
    """
    groups: dict[object, list[RangeViolation]] = {}
    for each, harmless in verdicts.items():
        is_constant = each.fault in (Fault.MASK, Fault.GUARD, Fault.SATURATED)
        repeats = (each.fault, each.value, each.location.fmt, harmless)
        merges = each.fault is Fault.MASK or (harmless and is_constant)
        key: object = repeats if merges else each
        if each.fault is Fault.TOO_LARGE:  # Once for all of an operator's outputs and calls.
            node = graph.nodes[each.location.node]
            key = node.layer, node.op, each.location.reads, each.location.fmt, harmless
        groups.setdefault(key, []).append(each)

    findings = []
    for group in groups.values():
        first, harmless = group[0], verdicts[group[0]]
        layer, *others = dict.fromkeys(str(graph.nodes[each.location.node].layer) for each in group)
        subject = _subject(graph.nodes[first.location.node])
        if others:
            subject += f" (and {len(others)} more layer{'s' * (len(others) > 1)})"
        remark = _EAGER if from_pytorch and _has_several_operators(graph, layer) else ""
        remedy = _remedy(first)
        remedy = remedy if reference_dtype.holds(remedy) else reference_dtype
        message = f"{subject} {_predicate(graph, first, harmless, remedy)}{remark}."
        if first.location.node in half_cached and first.fault in (Fault.NAN, Fault.INFINITE):
            message = f"{subject} {_FROM_CACHE}."
        count = sum(each.count for each in group)
        kind = _KINDS[first.fault]
        findings.append(Finding(kind, layer, message, count, harmless, tuple(others), first))
    findings += _clipping(graph, clips)
    # Of the harmless, a lost guard is the likeliest to matter on other inputs.
    return sorted(findings, key=lambda f: (f.harmless, f.harmless and f.kind != "underflow"))


def _predicate(graph: Graph, violation: RangeViolation, harmless: bool, target: FloatFormat) -> str:
    location, value, roles = violation.location, violation.value, roles_of(graph)
    name, fmt = location.tensor(graph), location.fmt
    verb = "reads" if location.reads else "gives"
    if location.reads and name in roles.parameters:
        verb = f"reads {name}, with"
    top = f"the largest {fmt} is {fmt.max:.6g}"
    bottom = f"the smallest {fmt} is {fmt.smallest_subnormal:.2g}"
    lowest = f"{-fmt.max:.6g}, the lowest {fmt}"

    match violation.fault:
        case Fault.MASK if name in roles.bans and harmless:
            return (
                f"reads a constant of {-value:.6g}, which saturates at {lowest}: that is harmless "
                f"if it bans scores, and otherwise set the layer to {target}"
            )
        case Fault.MASK:
            fact = f"reads an attention mask of {-value:.6g}, which saturates at {lowest},"
            if harmless:
                return f"{fact} and still hides what it masks, so nothing need change"
            return f"{fact} and so breaks a wholly masked row: set the mask's layers to {target}"
        case Fault.MASKED_SUM:
            fact = f"gives -inf, since a masked score falls below {lowest}"
        case Fault.GUARD if harmless:
            return (
                f"reads a constant of {value:.6g}, which rounds to zero since {bottom}: these "
                f"inputs do without it, but if it guards a division, set the layer to {target}"
            )
        case Fault.GUARD:
            fact = f"reads a constant of {value:.6g}, which rounds to zero since {bottom}"
        case Fault.TOO_LARGE:
            fact = f"{verb} a magnitude of {value:.6g}, which becomes infinite since {top}"
        case Fault.SATURATED:
            fact = f"{verb} a magnitude of {value:.6g}, which saturates since {top}"
        case Fault.TOO_SMALL:
            fate = "rounds to zero" if value <= fmt.smallest_subnormal / 2 else "loses its digits"
            fact = f"{verb} a magnitude of {value:.3g}, which {fate} since {bottom}"
        case Fault.NAN if not roles.masks.isdisjoint(graph.nodes[location.node].inputs):
            fact = f"gives NaN where a whole row is masked, since its scores pass {lowest}"
        case Fault.NAN | Fault.INFINITE:
            what = "NaN" if violation.fault is Fault.NAN else "infinities"
            fact = f"gives {what} in {fmt}, where the reference has none"

    if violation.fault in (Fault.NAN, Fault.INFINITE):
        layers = "the layer and what it reads"
    else:
        layers = (
            "the layer and its readers"
            if name in roles.layer_outputs and not location.reads
            else "the layer"
        )
    if harmless:
        return f"{fact}, but here that reaches no output: to be safe, set {layers} to {target}"
    return f"{fact}: set {layers} to {target}, or use Fix"


def _remedy(violation: RangeViolation) -> FloatFormat:
    value = violation.value
    if math.isnan(value) or violation.fault is Fault.MASK:
        return wider(violation.location.fmt, largest=violation.location.fmt.max * 1.001)
    if violation.location.at_top:
        return wider(violation.location.fmt, largest=value)
    return wider(violation.location.fmt, smallest=value)


def _clipping(graph: Graph, clips: Iterable[Clip]) -> Iterator[Finding]:
    reported: set[object] = set()
    for clip in clips:
        node, copy = graph.nodes[clip.node], (clip.weight, clip.layout)
        if clip.is_heavy and not (clip.weight and copy in reported):
            reported.add(copy)
            message = f"{_subject(node)} {_clips(clip)}."
            yield Finding("clipped", str(node.layer), message, int(clip.found.overflows))


def _clips(clip: Clip) -> str:
    operand, layout, clipped = clip.weight or "an input", clip.layout, clip.found
    fmt, share = layout.format, clipped.overflows / (clipped.count or math.nan)
    amount = f"{100 * share:.3g}%" if share > 0 else f"{clipped.overflows:,.0f}"
    fact = f"clips {amount} of the values of {operand}, which reach {clipped.absmax:.6g}"
    if layout.range is not None:
        low = f"{layout.low:.6g} to " * fmt.has_zero_point
        return (
            f"{fact}, to the {low}{layout.range:.6g} for which {fmt} was calibrated: calibrate "
            "it on these inputs with a higher percentile, or leave the layer's inputs in its dtype"
        )
    scaled = " times their scale" if fmt.is_scaled else ""
    return f"{fact}, to {fmt}'s limit of {fmt.element.max:g}{scaled}: choose another format"


def _subject(node: Node) -> str:
    return f"The layer {node.op}" if node.layer == node.op else f"The {node.op} in {node.layer}"


def _has_several_operators(graph: Graph, path: str) -> bool:
    nodes = [graph.nodes[index] for index in graph.layers[path]]
    return len({node.op for node in nodes if not node.operator.moves}) > 1
