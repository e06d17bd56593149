"""Finding the blocks of a module that do just what an earlier one does, with their own weights.

They must be built alike, be given alike arguments, and call the same operators in a real run.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_leaves

from explorer.errors import UnsupportedError
from explorer.graph.naming import join
from explorer.importers.torch.adapter import Adapter
from explorer.importers.torch.call_log import CallLog
from explorer.importers.torch.dispatch import Observer, written_by
from explorer.importers.torch.tensors import Sharing, address_of, tensors_of

_FEWEST = 3  # Finding repeats takes a run, which a single one would not pay for.
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device


def find_repeats(adapter: Adapter, example: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Return, for the path of each block that repeats another, the path of the first such.

    It may raise anything, since the module's own code runs without some of its attributes.
    """
    module, sharing = adapter.module, Sharing(adapter.module)
    kinds = {
        path: kind
        for path, kind in _built_alike(module, "")
        if not any(name.startswith(f"{path}.") for name in sharing.views)
    }
    if not kinds:
        return {}
    inputs = adapter.tensors(example)
    watch = _Watch(sharing, [*inputs, *tensors_of(module).values()])
    try:
        # A block that reads its number could branch on it, at sizes that no run has.
        for part, name in [x for pair in kinds.items() for x in _counters(module, *pair)]:
            vars(part)[name] = _Unreadable()
        with torch.no_grad(), forwards_replaced(module, kinds, watch.run_block), watch:
            watch.note_reads(adapter(*inputs))
    finally:
        adapter.snapshot.restore()
    firsts: dict[object, str] = {}
    counts = Counter(path for path, _ in watch.calls)
    templates = {
        path: firsts.setdefault((kinds[path], digest), path)
        for path, digest in watch.calls
        if counts[path] == 1 and path not in watch.entangled
    }
    return {path: first for path, first in templates.items() if path != first}


@contextlib.contextmanager
def forwards_replaced(module: torch.nn.Module, paths: Any, call: Any) -> Iterator[None]:
    """Make some blocks run ``call(path, block, forward, args, kwargs)`` for a while."""

    def replaced(path: str, block: torch.nn.Module) -> Any:
        forward = block.forward
        return functools.wraps(forward)(lambda *a, **k: call(path, block, forward, a, k))

    with contextlib.ExitStack() as undo:
        for path in paths:
            own = vars(block := module.get_submodule(path))
            if "forward" in own:
                undo.callback(own.update, forward=own["forward"])
            else:
                undo.callback(own.pop, "forward", None)
            own["forward"] = replaced(path, block)
        yield


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Return each tensor of a nested structure, once."""
    return list({id(x): x for x in tree_leaves(values) if isinstance(x, torch.Tensor)}.values())


def _built_alike(parent: torch.nn.Module, path: str) -> Iterator[tuple[str, str]]:
    """Yield the outermost blocks that have alike siblings, each with the first of these."""
    children = list(parent.named_children())
    groups: dict[int, list[int]] = {}
    for place, (_, child) in enumerate(children):
        if next(child.children(), None) is not None:
            alike = (at for at in groups if _are_alike(children[at][1], child, place - at))
            groups.setdefault(next(alike, place), []).append(place)
    for first, places in groups.items():
        for name, child in map(children.__getitem__, places):
            if len(places) >= _FEWEST:
                yield join(path, name), join(path, children[first][0])
            else:
                yield from _built_alike(child, join(path, name))


def _are_alike(first: torch.nn.Module, other: torch.nn.Module, distance: int) -> bool:
    """Whether all settings are equal, but for those that count the blocks."""

    def settings(block: torch.nn.Module) -> dict[object, Any]:
        found: dict[object, Any] = {}
        for path, part in block.named_modules():
            found[path] = type(part)
            found |= {(path, k): v for k, v in vars(part).items() if k not in _OF_ANY_MODULE}
        return found

    if type(first) is not type(other):
        return False
    ours, theirs = settings(first), settings(other)
    return ours.keys() == theirs.keys() and all(
        _setting(x) == _setting(theirs[key])
        or (type(x) is int and _setting(x + distance) == _setting(theirs[key]))
        for key, x in ours.items()
    )


def _counters(module: torch.nn.Module, path: str, other: str) -> Iterator[tuple[Any, str]]:
    """Yield the parts of two alike blocks that have different numbers, with their attributes."""
    blocks = (module.get_submodule(each).modules() for each in (path, other))
    for ours, theirs in zip(*blocks, strict=True):
        for name, value in vars(ours).items():
            if type(value) is int and value != vars(theirs)[name]:
                yield from ((ours, name), (theirs, name))


class _Unreadable:
    """Fails in a test or a lookup, as any object does in arithmetic."""

    def _fail(self, *_: object) -> Any:
        raise UnsupportedError("A block reads its number.")

    __bool__ = __eq__ = __ne__ = __hash__ = __format__ = __str__ = _fail


def _setting(value: Any) -> object:
    if isinstance(value, torch.Tensor):  # A run shows its values.
        return value.shape, value.dtype
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, functools.partial):
        return _setting((value.func, value.args, value.keywords))
    if isinstance(value, torch.nn.Module):  # It is no child, so only its code counts.
        return repr(value), id(type(value).forward)
    leaves, structure = tree_flatten(value)
    if not structure.is_leaf():
        return structure, *map(_setting, leaves)
    return id(getattr(value, "__func__", value))


class _Watch(Observer):
    """Logs each block's calls apart, and notices what passes its border other than by a call."""

    def __init__(self, sharing: Sharing, outside: list[torch.Tensor]) -> None:
        super().__init__()
        self.calls: list[tuple[str, object]] = []
        self.entangled: set[str] = set()
        self._sharing, self._block = sharing, ""  # The empty path is for all outside the blocks.
        self._log: CallLog | None = None
        self._makers = torch.utils.weak.WeakTensorKeyDictionary(dict.fromkeys(outside, ""))
        self._borrowed: set[int | None] = set()

    def run_block(self, path: str, block: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        if self._log is not None:  # One block calls another.
            self.entangled |= {path, self._block}
            return forward(*args, **kwargs)
        self.note_reads(given := tensors_in((args, kwargs)))
        known = tensors_of(block) | {f"%{position}": x for position, x in enumerate(given)}
        self._block, self._log = path, (log := CallLog(known, self._sharing))
        self._borrowed = set(map(address_of, known.values()))
        log.note((args, kwargs))
        try:
            result = forward(*args, **kwargs)
            self.note_reads(result)
        finally:
            self._block, self._log = "", None
        if not all(isinstance(x, (torch.Tensor, *_PLAIN)) for x in tree_leaves(result)):
            self.entangled.add(path)
        log.note(result)
        self._makers.update(dict.fromkeys(tensors_in(result), ""))
        others = (x for x in tree_leaves((args, kwargs)) if not isinstance(x, torch.Tensor))
        self.calls.append((path, (log.digest(), *map(_setting, others))))
        return result

    def note_reads(self, values: Any) -> None:
        for x in tensors_in(values):
            maker = self._makers.get(x, self._block)
            if maker != self._block and not (self._log is not None and x in self._log.names):
                self.entangled |= {maker, self._block}

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.note_reads((args, kwargs))
        if self._log is None:
            result = function(*args, **(kwargs or {}))
        else:
            written = map(address_of, written_by(function, args, kwargs or {}))
            if not self._borrowed.isdisjoint(written) or not hasattr(function, "_schema"):
                self.entangled.add(self._block)
            result = self._log.call(function, args, kwargs)
        self._makers.update(dict.fromkeys(tensors_in(result), self._block))
        return result
