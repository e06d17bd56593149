"""Which Block is being called, and the dtypes that a Plan has fixed for its operators."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from explorer.formats.floats import FloatFormat, format_of
from explorer.gluon.state import STATE
from explorer.graph.naming import join
from explorer.plan.patterns import covers
from explorer.plan.plan import Plan

if TYPE_CHECKING:
    from explorer.gluon.blocks.block import Block


@dataclass(frozen=True)
class Pins:
    """A plan as one Block sees it. Without one, a layer follows its parameters or its input."""

    plan: Plan
    path: str  # The Block's, in the plan.
    is_leaf: bool

    def format_at(self, path: str) -> FloatFormat | None:
        if path in self.plan.upcasts:
            return None
        found = [precision for pattern, precision in self.plan.items() if covers(pattern, path)]
        # Values in a custom format arrive from a checkpoint in the dtype that holds them.
        return format_of(found[-1].dtype.dtype) if found else None


@dataclass(frozen=True)
class Scope:
    block: "Block"
    pins: Pins | None
    inner: str = ""  # Within a SymbolBlock, the path of the Block that it was exported from.
    counts: Counter[tuple[int, str]] = field(default_factory=Counter)  # Shared by a whole call.

    def next_format(self, op: str) -> FloatFormat | None:
        """Return the plan's format for the next operator of a type, named as the graph names it."""
        pins = self.pins
        if pins is None:
            return None
        if pins.path and (pins.is_leaf or pins.path in pins.plan):
            return pins.format_at(pins.path)
        key = id(pins.plan), join(pins.path, op)
        self.counts[key] += 1
        return pins.format_at(key[1] + (f"_{self.counts[key] - 1}" if self.counts[key] > 1 else ""))


@contextlib.contextmanager
def entering(block: "Block", pins: Pins | None, inner: str = "") -> Iterator[None]:
    outer = STATE.scope
    STATE.scope = Scope(block, pins, inner, outer.counts if outer else Counter())
    try:
        yield
    finally:
        STATE.scope = outer
