"""Using a module and putting it back as it was, since a forward pass may change anything in it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from explorer.errors import UnsupportedError
from explorer.importers.torch.dispatch import Observer, written_by
from explorer.importers.torch.tensors import address_of, check_tensors, unusual_kind


class Snapshot:
    """The attributes of a module and of all beneath it, and their tensors' values if asked."""

    def __init__(self, module: torch.nn.Module, *, values: bool) -> None:
        attributes = [vars(each) for each in module.modules()]
        nested = [
            x for each in attributes for x in each.values() if isinstance(x, dict | list | set)
        ]
        self._containers = [(each, copy.copy(each)) for each in (*attributes, *nested)]
        self._tensors = {
            id(x): (x, x.data)
            for _, items in self._containers
            for x in (items.values() if isinstance(items, dict) else items)
            if isinstance(x, torch.Tensor) and not unusual_kind(x)
        }
        self._copies = {key: x.clone() for key, (_, x) in self._tensors.items()} if values else {}

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for tensor, _ in self._tensors.values()]

    def value(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._copies.get(id(tensor), tensor)

    def saving_before_writes(self) -> contextlib.AbstractContextManager[object]:
        """Take the values that were not asked for, of each tensor that is about to change."""
        unsaved: dict[int | None, list[int]] = {}
        for key in self._tensors.keys() - self._copies.keys():
            unsaved.setdefault(address_of(self._tensors[key][1]), []).append(key)

        def save(written: torch.Tensor) -> None:
            for key in unsaved.pop(address_of(written), ()):
                self._copies[key] = self._tensors[key][1].clone()

        return _BeforeWrites(save) if unsaved else contextlib.nullcontext()

    def restore(self) -> None:
        for container, items in self._containers:
            if isinstance(container, list):
                container[:] = items
            elif container or items:
                container.clear()
                container.update(items)
        for key, (tensor, data) in self._tensors.items():
            if (tensor.dtype, tensor.device) != (data.dtype, data.device) or not (
                tensor.is_set_to(data)
            ):
                tensor.data = data
            if key in self._copies and not torch.equal(data, self._copies[key]):
                data.copy_(self._copies[key])


class _BeforeWrites(Observer):
    def __init__(self, notify: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._notify = notify

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for written in written_by(function, args, kwargs or {}):
            self._notify(written)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def evaluating(module: torch.nn.Module, *, written_out: bool = True) -> Iterator[None]:
    """Put a module in inference mode, with Hugging Face's attention ``written_out``, and back."""
    modules = list(module.modules())
    modes = [each.training for each in modules]
    configs: list[Any] = [getattr(each, "config", None) for each in modules if written_out]
    attention = [(c, c._attn_implementation) for c in configs if hasattr(c, "_attn_implementation")]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        module.eval()
        for config, _ in attention:
            config._attn_implementation = "eager"
        # It cannot be exported, and gives zeros at padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for config, implementation in attention:
            config._attn_implementation = implementation
        for each, mode in zip(modules, modes, strict=True):
            each.training = mode


@contextlib.contextmanager
def uncompiled(module: torch.nn.Module) -> Iterator[None]:
    """Take away ``torch.compile`` from the parts of a module, whose paths it would change."""
    wrapped = [
        (parent, name, child)
        for parent in module.modules()
        for name, child in parent._modules.items()
        if child is not None and "_orig_mod" in child._modules
    ]
    calls = [(m, m._compiled_call_impl) for m in module.modules() if m._compiled_call_impl]
    try:
        for parent, name, child in wrapped:
            parent._modules[name] = unwrapped(child)
        for each, _ in calls:
            each._compiled_call_impl = None
        yield
    finally:
        for parent, name, child in wrapped:
            parent._modules[name] = child
        for each, call in calls:
            each._compiled_call_impl = call


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Look through ``torch.compile`` and the data-parallel wrappers."""
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError("A TorchScript module cannot be converted. Pass the original.")
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    if (inner := module._modules.get("_orig_mod")) is not None:
        return unwrapped(inner)
    check_tensors(module)
    return module
