"""What the scaled formats clipped in a run, and whether that is more than they usually do."""

from collections.abc import Mapping
from dataclasses import dataclass

from explorer.devices.statistics import Statistics
from explorer.formats.layout import QuantLayout
from explorer.runtime.measurements import NARROWED, Tag
from explorer.runtime.program import Program

# The share of clipped values that is heavy. Scales of blocks are rounded, and so always clip a
# little: under the MX rule, up to a quarter of evenly spread values.
_HEAVY, _HEAVY_IN_BLOCKS = 0.02, 0.3
_FAR_OUT = 10  # A value so many times a calibrated range is lost, however rare it is.


@dataclass(frozen=True)
class Clip:
    node: int
    weight: str | None  # None for an activation.
    layout: QuantLayout
    found: Statistics  # Its overflows are the clipped values.

    @property
    def is_heavy(self) -> bool:
        layout = self.layout
        if layout.range is not None and self.found.absmax >= _FAR_OUT * max(
            layout.range, -layout.low
        ):
            return True
        if layout.format.scale.is_searched:  # It clips just where that lowers the error.
            return False
        share = _HEAVY_IN_BLOCKS if self.layout.format.has_blocks else _HEAVY
        return self.found.overflows >= share * self.found.count


def clips_of(program: Program, found: Mapping[Tag, Statistics]) -> list[Clip]:
    """Return each operand of which anything was clipped. A layer's weight counts once."""
    graph, clips = program.graph, {}
    for index, (node, step) in enumerate(zip(graph.nodes, program.compiled.steps, strict=True)):
        for slot, layout in step.narrows.items():
            weight = node.inputs[slot] if slot >= 0 and node.inputs[slot] in graph.stored else None
            tag: Tag = (weight, layout) if weight else (index, slot, NARROWED)
            if tag in found and found[tag].overflows:
                clips[node.layer, tag] = Clip(index, weight, layout, found[tag])
    return list(clips.values())
