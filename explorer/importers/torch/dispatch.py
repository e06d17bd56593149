"""Watching the operators that a module calls."""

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
    slots = function._schema.arguments if hasattr(function, "_schema") else ()
    given = dict(zip((slot.name for slot in slots), args, strict=False)) | dict(kwargs)
    targets = [given.get(s.name) for s in slots if s.alias_info and s.alias_info.is_write]
    return [x for x in tree_leaves(targets) if isinstance(x, torch.Tensor)]
