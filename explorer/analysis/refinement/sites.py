"""The units of refining: one stored copy of a weight, with the products that read it."""

from collections.abc import Iterator
from dataclasses import dataclass

from explorer.formats.layout import QuantLayout
from explorer.formats.quantized import QuantFormat
from explorer.graph.operands import Place
from explorer.graph.weight_uses import Use, uses_of
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.fusion import convolutions_of_shared_codes

Uses = tuple[Use, ...]


@dataclass(frozen=True)
class Site:
    uses: Uses
    layout: QuantLayout | None  # Of the weight.
    inputs: QuantFormat | None = None  # Only where one product has the copy to itself.
    may_rescale: bool = True  # Whether the activation may get factors, or a range of its own.

    @property
    def formats(self) -> dict[Place, QuantFormat | None]:
        """The format of each operand on which its fit depends."""
        found = {use.read_at: self.layout.format if self.layout else None for use in self.uses}
        if is_exclusive(self.uses):
            found[self.uses[0].node, self.uses[0].slot or 0] = self.inputs
        return found


def is_exclusive(uses: Uses) -> bool:
    """Whether one product reads all of the copy, so that its channels and bias may be changed."""
    return len(uses) == 1 and uses[0].is_whole


def sites_of(compiled: CompiledPlan) -> Iterator[Site]:
    """Yield what can be refined in a plan that is compiled without any fits."""
    graph, steps = compiled.graph, compiled.steps
    fixed = convolutions_of_shared_codes(compiled)
    for name, uses in uses_of(graph).of.items():
        copies: dict[QuantLayout | Use, list[Use]] = {}
        for use in uses:
            copies.setdefault(steps[use.read_at[0]].narrows.get(use.read_at[1], use), []).append(
                use
            )
        for key, own in copies.items():
            layout, first = key if isinstance(key, QuantLayout) else None, own[0]
            inputs = steps[first.node].narrows.get(first.slot or 0)
            fmt = inputs.format if inputs and is_exclusive(tuple(own)) else None
            is_stored = (name, layout) in compiled.fitted  # By an export, from the original weight.
            is_alike = len({(use.summed_first, use.groups) for use in own}) == 1
            if (layout or (fmt and fmt.is_scaled)) and is_alike and not is_stored:
                # These files have no place for factors.
                is_gguf = bool(layout and layout.format.super_block)
                is_plain = is_gguf or compiled.plan.target == "compressed-tensors"
                yield Site(
                    tuple(own),
                    layout,
                    fmt,
                    not (is_plain or (fmt and fmt.is_static and first.node in fixed)),
                )
