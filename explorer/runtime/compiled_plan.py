"""The format of every tensor of a graph under a plan.

The executor, the memory model and the writers all read it, which is why an export behaves as the
notebook showed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from explorer.formats.floats import FloatFormat
from explorer.formats.kv_cache import Cached
from explorer.formats.layout import QuantLayout
from explorer.graph.chains import Chain
from explorer.graph.graph import Graph, Storage
from explorer.graph.weight_uses import Use
from explorer.plan.plan import Plan
from explorer.quantize.fit import Fit
from explorer.quantize.tensor import QuantizedTensor

Formats = tuple[FloatFormat | None, ...]


class Kernel(NamedTuple):
    """One of the target's integer kernels, which stands for a product or a chain."""

    op: str
    use: Use | None = None  # Of its weight.
    chain: Chain | None = None
    output: QuantLayout | None = None  # Of the chain's result, which stays in 8 bits.


class KernelRounding(NamedTuple):
    """What a kernel rounds at one node, beyond the plan's formats."""

    input: QuantLayout | None = None
    output: QuantLayout | None = None
    bias: bytes = b""  # A hash of the node's bias, if that is changed to a multiple of a scale.


_NO_KERNEL = KernelRounding()


@dataclass(frozen=True, slots=True)
class Step:
    """The formats of one node's inputs and outputs. None is for what is not read as a float."""

    reads: Formats
    writes: Formats
    # By slot, the operands that pass through a narrow format, and then back to the one read.
    narrows: Mapping[int, QuantLayout]
    corrections: tuple[str, ...] = ()  # The keys of the fits that changed a bias which it reads.
    kernel: KernelRounding = _NO_KERNEL
    cached: tuple[Cached, ...] = ()  # The operands that come from a KV cache with a format.

    def storage(self, slot: int) -> Storage | None:
        """How the copy of a weight that this input reads is stored."""
        return self.narrows.get(slot) or self.reads[slot]


@dataclass(frozen=True, eq=False)
class CompiledPlan:
    graph: Graph
    plan: Plan  # With its calibration.
    steps: tuple[Step, ...]  # One for each node.
    formats: dict[str, FloatFormat]  # Of each float tensor as it is produced, or was loaded.
    copies: dict[str, tuple[Storage, ...]]  # The formats needed of each float weight.
    # The weights that are not simply rounded to nearest: from an export, or refined.
    fitted: Mapping[tuple[str, QuantLayout], QuantizedTensor] = field(default_factory=dict)
    fits: tuple[Fit, ...] = ()  # Those of the plan that changed something.
    biases: Mapping[str, np.ndarray] = field(default_factory=dict)  # Those that were changed.
    kernels: Mapping[int, Kernel] = field(default_factory=dict)  # By their first node.

    @property
    def balances(self) -> dict[bytes, str | None]:
        """Each different set of balancing factors, with the first layer that needs it."""
        found: dict[bytes, str | None] = {}
        for node, step in zip(self.graph.nodes, self.steps, strict=True):
            for layout in step.narrows.values():
                if layout.balance:
                    found.setdefault(layout.balance.content, node.layer)
        return found
