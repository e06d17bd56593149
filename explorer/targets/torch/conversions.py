"""The conversions between a module's layers, as wrappers of their ``forward`` methods."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def add_conversions(
    root: torch.nn.Module,
    layers: Mapping[torch.nn.Module, torch.dtype],
    containers: Mapping[torch.nn.Module, torch.dtype],
) -> None:
    """Make each layer compute in its dtype, and each container in none narrower than its own."""
    for module in root.modules():
        is_called = type(module).forward is not torch.nn.Module.forward
        # A container may be called by itself, as generation calls an encoder.
        if is_called and (module in layers or module._modules or module is root):
            dtype = layers.get(module, containers.get(module))
            module.forward = _Converting(module, dtype, is_layer=module in layers)


def remove_conversions(root: torch.nn.Module) -> None:
    for module in root.modules():
        if isinstance(wrapper := vars(module).get("forward"), _Converting):
            del module.forward
            if wrapper.own_forward is not None:
                module.forward = wrapper.own_forward


class _Converting:
    """A ``forward`` that converts. Unlike a pair of hooks, it cleans up after an interrupt."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype | None, is_layer: bool) -> None:
        self.module, self.dtype, self.is_layer = module, dtype, is_layer
        self.own_forward = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own_forward or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _CALLS.entering(self.dtype) as callers:
            convert = _to(self.dtype) if self.is_layer else _widening(self.dtype)
            args, kwargs = _mapped(convert, (args, kwargs))
            result = self.__wrapped__(*args, **kwargs)
            return _mapped(
                _widening(callers), _mapped(convert, result) if self.is_layer else result
            )


class _Calls(threading.local):
    def __init__(self) -> None:
        self.dtypes: list[torch.dtype | None] = []

    @contextlib.contextmanager
    def entering(self, dtype: torch.dtype | None) -> Iterator[torch.dtype | None]:
        """Yield the dtype of the module that made this call."""
        callers = self.dtypes[-1] if self.dtypes else None
        with contextlib.nullcontext() if self.dtypes else _Reconciling():
            self.dtypes.append(dtype)
            try:
                yield callers
            finally:
                self.dtypes.pop()


_CALLS = _Calls()


class _Reconciling(TorchFunctionMode):
    """Gives one dtype to the operands of a function that refuses two, such as ``q @ k``."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return function(*args, **kwargs)
        except (RuntimeError, ValueError, TypeError, AssertionError):
            dtypes: dict[torch.dtype, None] = {}
            _mapped(lambda x: dtypes.setdefault(x.dtype) or x, (args, kwargs))
            if len(dtypes) < 2:
                raise
        name = getattr(function, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        common = torch.float64 if torch.float64 in dtypes else torch.float32
        args, kwargs = _mapped(_to(next(iter(dtypes)) if is_in_place else common), (args, kwargs))
        return function(*args, **kwargs)


_Convert = Callable[[torch.Tensor], torch.Tensor]


def _to(dtype: torch.dtype | None) -> _Convert:
    return lambda x: x if x.dtype == dtype else x.to(dtype)


def _widening(dtype: torch.dtype | None) -> _Convert:
    return lambda x: x if dtype in (None, x.dtype) else x.to(torch.promote_types(x.dtype, dtype))


def _mapped(convert: _Convert, value: Any) -> Any:
    """Convert the float tensors in nested values. What holds none to convert stays itself."""
    if isinstance(value, torch.Tensor):
        return convert(value) if value.is_floating_point() else value
    if type(value) is dict:
        items = _mapped(convert, given := tuple(value.values()))
        return value if items is given else dict(zip(value, items, strict=True))
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        items = [_mapped(convert, item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return value
