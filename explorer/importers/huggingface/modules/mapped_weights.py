"""The weights of a module that we loaded ourselves, as its checkpoint has them."""

from collections.abc import Collection, Mapping

import numpy as np
import torch

from explorer.formats.floats import format_of
from explorer.importers.torch.tensors import Sharing, to_array
from explorer.importers.torch.widening import widen
from explorer.storage.mapping import release

_PIECE = 2**20  # Values that are compared at once.


def take_weights(module: torch.nn.Module, saved: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the tensors in the dtypes in which they were saved, and leave the module in float32.

    PyTorch maps the checkpoint itself, where a later write would reach it, so the arrays are those
    of ``saved``. A module that had 16-bit weights must from now on run within ``widening``.
    """
    _detach_buffers(module)
    owners, index, loaded = Sharing(module).owners, _Index(saved), module.state_dict().keys()
    weights = {
        name: index.as_saved(name, to_array(x)) if name in loaded else to_array(x).copy()
        for name, x in owners.items()
    }
    narrow = [n for n, x in owners.items() if x.is_floating_point() and weights[n].itemsize == 2]
    for name in narrow:
        owners[name].data = torch.empty(0)
    module.float()
    widen({owners[name]: weights[name] for name in narrow})
    return weights


def _detach_buffers(module: torch.nn.Module) -> None:
    """Detach buffers from their base: the exporter refuses a view in another dtype."""
    detached = {buffer: buffer.detach() for buffer in module.buffers()}
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, name, detached[buffer])


class _Index:
    """Finds a tensor in a checkpoint by its values, since transformers renames and widens some."""

    def __init__(self, saved: Mapping[str, np.ndarray]) -> None:
        self._saved = saved
        self._names: dict[object, list[str]] = {}
        for name, array in saved.items():
            self._names.setdefault(_outline(array), []).append(name)
            release(array)
        self._dtypes = {x.dtype for x in saved.values() if format_of(x.dtype)}

    def as_saved(self, name: str, array: np.ndarray) -> np.ndarray:
        # Among equal tensors, such as a norm's ones, only the name tells the dtype.
        for other in _by_likeness(self._names.get(_outline(array), ()), name, self._saved):
            is_same = _equal(self._saved[other], array)
            release(self._saved[other])
            if is_same:
                return self._saved[other]
        # It was joined from several tensors, or cut from one.
        for dtype in sorted(self._dtypes, key=lambda each: (each.itemsize, each.name)):
            if format_of(array.dtype) and dtype.itemsize < array.itemsize:
                with np.errstate(all="ignore"):
                    if _equal(narrow := array.astype(dtype), array):
                        return narrow
        return array.copy()


def _by_likeness(names: Collection[str], name: str, saved: Collection[str]) -> list[str]:
    if name in saved and name in names:
        return [name, *names]
    parts = set(enumerate(reversed(name.split("."))))
    return sorted(names, key=lambda n: -len(parts.intersection(enumerate(reversed(n.split("."))))))


def _outline(array: np.ndarray) -> object:
    kind = "float" if format_of(array.dtype) else array.dtype
    return kind, array.shape, array.flat[:16].astype(np.float64).tobytes()


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    a, b = sorted((a.reshape(-1), b.reshape(-1)), key=lambda x: x.itemsize)
    common = b.dtype if a.dtype == b.dtype or a.itemsize < b.itemsize else np.float32
    pieces = (slice(start, start + _PIECE) for start in range(0, a.size, _PIECE))
    return all(
        a[piece].astype(common).tobytes() == b[piece].astype(common).tobytes() for piece in pieces
    )
