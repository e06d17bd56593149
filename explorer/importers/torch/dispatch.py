"""Watching the operators that a module calls."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Observer(TorchDispatchMode):
    """A dispatch mode that sees ``torch.cond`` as one operator, and no compiled code."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise ``torch.cond``, once called under it, fails for the rest of the process."""
        return True


def written_by(function: Any, args: Any, kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the arguments that an ATen operator changes in place."""
    slots = _written_slots(function) if hasattr(function, "_schema") else ()
    targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in slots]
    return [x for x in tree_leaves(targets) if isinstance(x, torch.Tensor)] if slots else []


@functools.cache
def _written_slots(function: Any) -> list[tuple[int, str]]:
    slots = enumerate(function._schema.arguments)
    return [(at, each.name) for at, each in slots if each.alias_info and each.alias_info.is_write]
