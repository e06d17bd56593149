"""The Block that is being built or called: its names, and the dtypes that a Plan gives it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from explorer.formats.floats import FloatFormat, format_of
from explorer.graph.naming import join
from explorer.plan.patterns import covers
from explorer.plan.plan import Plan


@dataclass(eq=False)
class NameScope:
    """Gives Gluon's prefixes, such as ``resnetv10_conv0_``, to the Blocks made inside a Block."""

    prefix: str = ""
    child_params: Callable[[str], Any] | None = None  # Makes the `params` of such a Block.
    counts: Counter[str] = field(default_factory=Counter)

    def prefix_for(self, alias: str, given: str | None) -> str:
        if given is None:
            given = f"{alias}{self.counts[alias]}_"
            self.counts[alias] += 1
        return self.prefix + given


GLOBAL_NAMES = NameScope()


class Named(Protocol):
    @property
    def name(self) -> str: ...


@dataclass(frozen=True)
class BlockPlan:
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
    """One call of a Block."""

    block: Named
    plan: BlockPlan | None
    inner: str = ""  # Within a SymbolBlock, the path of the Block that it was exported from.
    counts: Counter[tuple[int, str]] = field(default_factory=Counter)  # Shared by a whole call.

    def next_format(self, op: str) -> FloatFormat | None:
        """Return the plan's format for the next operator of a type, named as the graph names it."""
        own = self.plan
        if own is None:
            return None
        if own.path and (own.is_leaf or own.path in own.plan):
            return own.format_at(own.path)
        key = id(own.plan), join(own.path, op)
        self.counts[key] += 1
        return own.format_at(key[1] + (f"_{self.counts[key] - 1}" if self.counts[key] > 1 else ""))
