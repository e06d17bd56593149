"""Float32 tensors whose values are kept in 16 bits, and widened for each operator that reads them.

A module then computes exactly as it would in float32, without the memory of a float32 copy.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from explorer.importers.torch.dispatch import written_by
from explorer.importers.torch.tensors import address_of, tensors_of
from explorer.storage.mapping import release

SMALLEST_DEFERRED = 2**14  # Values. A smaller tensor saves too little.

_DEFERRED = WeakTensorKeyDictionary()  # The values of each tensor whose own memory is blank.


def widen(values: Mapping[torch.Tensor, np.ndarray]) -> None:
    """Give tensors these values in float32. The large ones have them only within ``widening``."""
    # The system gives a large block no memory until it is written to.
    block, start = np.zeros(sum(array.size for array in values.values()), np.float32), 0
    for tensor, array in sorted(values.items(), key=lambda pair: pair[1].size):
        own = block[start : (start := start + array.size)].reshape(array.shape)
        tensor.data = torch.from_numpy(own)
        _DEFERRED[tensor] = array
        if array.size < SMALLEST_DEFERRED:
            _fill(tensor)


def deferred_values(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    """Return the 16-bit values of those tensors that do not hold their own."""
    return {name: _DEFERRED[x] for name, x in tensors.items() if x in _DEFERRED}


@contextlib.contextmanager
def widening(module: torch.nn.Module) -> Iterator[None]:
    deferred = {address_of(x): x for x in tensors_of(module).values() if x in _DEFERRED}
    with _Widener(deferred) if deferred else contextlib.nullcontext():
        yield


class _Widener(TorchDispatchMode):
    """Hands operators the deferred values. It finds them by address, so views work too."""

    def __init__(self, deferred: dict[int | None, torch.Tensor]) -> None:
        super().__init__()
        self._deferred = deferred

    def __torch_dispatch__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.is_view:
            result = function(*args, **kwargs)
            # In inference mode, `reshape`, `contiguous` and `to` come here whole, and may copy.
            if not isinstance(result, torch.Tensor) or address_of(result) == address_of(args[0]):
                return result
        for written in written_by(function, args, kwargs):
            self._settle(written)
        named = {name: self._replaced(x) for name, x in kwargs.items()}
        return function(*map(self._replaced, args), **named)

    def _replaced(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._replaced(each) for each in argument]
        return self._with_values(argument) if isinstance(argument, torch.Tensor) else argument

    def _settle(self, x: torch.Tensor) -> None:
        """Let the tensor behind ``x`` hold its own values from now on."""
        if (owner := self._deferred.pop(address_of(x), None)) is not None:
            _fill(owner)

    def _with_values(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            self._settle(x)
        if (owner := self._deferred.get(address_of(x))) is None or not x.numel():
            return x
        # Only as much as a view spans, such as one expert's part of a weight.
        span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        part = _DEFERRED[owner].reshape(-1)[x.storage_offset() :][:span]
        return _widened(part).as_strided(x.shape, x.stride())


def _fill(tensor: torch.Tensor) -> None:
    tensor.detach().copy_(_widened(_DEFERRED.pop(tensor)))


def _widened(array: np.ndarray) -> torch.Tensor:
    wide = array.astype(np.float32)
    release(array)
    return torch.from_numpy(wide)
