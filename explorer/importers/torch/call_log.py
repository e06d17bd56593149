"""Writing down the operators that a module calls, to tell whether two compute the same."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from explorer.importers.torch.adapter import Adapter
from explorer.importers.torch.dispatch import Observer
from explorer.importers.torch.tensors import Sharing, tensors_of, to_array


def fingerprint(adapter: Adapter, example: Mapping[str, np.ndarray]) -> str:
    """Identify a module by its code and by the operators that it calls, but not by its weights.

    Its class would not do: a notebook redefines classes, and a forward pass reads globals.
    """
    inputs = adapter.tensors(example)
    known = tensors_of(adapter.module) | {f"%{position}": x for position, x in enumerate(inputs)}
    log = CallLog(known, Sharing(adapter.module))
    try:
        with torch.no_grad(), _Logging(log):
            log.note(adapter(*inputs))
    finally:
        adapter.snapshot.restore()
    for path, module in adapter.module.named_modules(remove_duplicate=False):
        code = getattr(module.forward, "__code__", None)
        literals = [c for c in code.co_consts if not hasattr(c, "co_code")] if code else ()
        log.lines.append(repr((path, code and (code.co_code, code.co_names), literals)))
    return log.digest()


class CallLog:
    """Names each tensor after the call that made it, unless it is ``known`` under a name."""

    def __init__(self, known: Mapping[str, torch.Tensor], sharing: Sharing) -> None:
        self._sharing = sharing
        self.lines = [repr((name, x.shape, x.dtype)) for name, x in known.items()]
        self.names = torch.utils.weak.WeakTensorKeyDictionary({x: n for n, x in known.items()})

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        self.note((str(function), args, kwargs))
        result = function(*args, **(kwargs or {}))
        for position, value in enumerate(tree_leaves(result)):
            if isinstance(value, torch.Tensor):
                self.names[value] = f"{len(self.lines)}.{position}"
        return result

    def note(self, values: Any) -> None:
        self.lines.append(repr(tree_map(self._name, values)))

    def digest(self) -> str:
        return hashlib.sha256("\n".join(self.lines).encode()).hexdigest()

    def _name(self, value: Any) -> Any:
        if isinstance(value, torch.fx.GraphModule):  # A branch, whether or not it is taken.
            return [each.code for each in value.modules() if isinstance(each, torch.fx.GraphModule)]
        if not isinstance(value, torch.Tensor):
            return value
        if name := self.names.get(value) or self._sharing.view_of(value):
            return name
        # Any other tensor is a constant, whose values the graph will hold.
        return (value.shape, hashlib.sha256(to_array(value).tobytes()).digest())


class _Logging(Observer):
    def __init__(self, log: CallLog) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._log.call(function, args, kwargs)
