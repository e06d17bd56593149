"""Conversions kept on disk, under a key that changes whenever the graph could."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from explorer.errors import ExplorerError
from explorer.importers.torch.adapter import Adapter
from explorer.importers.torch.dispatch import Observer
from explorer.importers.torch.tensors import Sharing, tensors_of, to_array
from explorer.storage.files import read_bytes, replacing

_LAYOUT = 3  # Raise it whenever `convert` writes something else.
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("EXPLORER_CACHE") or Path(base) / "precision-explorer")


class Entry:
    """One conversion's file. A damaged one is a miss, and a failed write is ignored."""

    def __init__(self, key: object) -> None:
        versions = [metadata.version(package) for package in ("torch", "onnxscript")]
        self._path = cache_folder() / _digest(repr((_LAYOUT, versions, key)).encode()).hex()

    def read(self) -> bytes | None:
        with contextlib.suppress(ExplorerError):
            entry = read_bytes(self._path)
            if entry[:_DIGEST_BYTES] == _digest(entry[_DIGEST_BYTES:]):
                return entry[_DIGEST_BYTES:]
        return None

    def write(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as scratch:
                scratch.write_bytes(_digest(content) + content)


def fingerprint(adapter: Adapter, example: Mapping[str, np.ndarray]) -> str:
    """Identify a module by its code and by the operators that it calls, but not by its weights.

    Its class would not do: a notebook redefines classes, and a forward pass reads globals.
    """
    inputs = adapter.tensors(example)
    known = tensors_of(adapter.module) | {f"%{position}": x for position, x in enumerate(inputs)}
    try:
        with torch.no_grad(), _Log(known, Sharing(adapter.module)) as log:
            log.note(adapter(*inputs))
    finally:
        adapter.snapshot.restore()
    for path, module in adapter.module.named_modules(remove_duplicate=False):
        code = getattr(module.forward, "__code__", None)
        literals = [c for c in code.co_consts if not hasattr(c, "co_code")] if code else ()
        log.lines.append(repr((path, code and (code.co_code, code.co_names), literals)))
    return _digest("\n".join(log.lines).encode()).hex()


class _Log(Observer):
    def __init__(self, known: Mapping[str, torch.Tensor], sharing: Sharing) -> None:
        super().__init__()
        self._sharing = sharing
        self.lines = [repr((name, x.shape, x.dtype)) for name, x in known.items()]
        self._names = torch.utils.weak.WeakTensorKeyDictionary({x: n for n, x in known.items()})

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.note((str(function), args, kwargs))
        result = function(*args, **(kwargs or {}))
        for position, value in enumerate(tree_leaves(result)):
            if isinstance(value, torch.Tensor):
                self._names[value] = f"{len(self.lines)}.{position}"
        return result

    def note(self, values: Any) -> None:
        self.lines.append(repr(tree_map(self._name, values)))

    def _name(self, value: Any) -> Any:
        if isinstance(value, torch.fx.GraphModule):  # A branch, whether or not it is taken.
            return [each.code for each in value.modules() if isinstance(each, torch.fx.GraphModule)]
        if not isinstance(value, torch.Tensor):
            return value
        if name := self._names.get(value) or self._sharing.view_of(value):
            return name
        # Any other tensor is a constant, whose values the graph will hold.
        return (value.shape, _digest(to_array(value).tobytes()))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
