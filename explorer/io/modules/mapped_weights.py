"""The weights of a module that we loaded ourselves, left in its checkpoint where they are in it."""

import contextlib
from pathlib import Path

import numpy as np
import torch

from explorer.errors import ExplorerError
from explorer.io.checkpoints.reader import read_checkpoint
from explorer.io.modules.tensors import Sharing, to_array
from explorer.io.modules.widening import widen
from explorer.mapping import file_of, release

_PIECE = 2**22  # Bytes that are compared at once.


def take_weights(module: torch.nn.Module, folder: Path | None) -> dict[str, np.ndarray]:
    """Return the tensors as they were loaded, and leave the module in float32.

    PyTorch maps the checkpoint too, but would not notice a change to it. A module that was in 16
    bits must from now on run within ``widening``.
    """
    _detach_buffers(module)
    saved, owners = _mapped_arrays(folder), Sharing(module).owners
    weights = {name: _as_saved(to_array(tensor), saved) for name, tensor in owners.items()}
    narrow = [n for n, x in owners.items() if x.is_floating_point() and x.element_size() == 2]
    for name in narrow:
        owners[name].data = torch.empty(0)
    module.float()
    widen({owners[name]: weights[name] for name in narrow})
    return weights


def _detach_buffers(module: torch.nn.Module) -> None:
    """A loaded buffer is a view, and the exporter refuses one whose dtype is not its base's."""
    detached = {buffer: buffer.detach() for buffer in module.buffers()}
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(owner, name, detached[buffer])


def _mapped_arrays(folder: Path | None) -> dict[object, list[np.ndarray]]:
    found: dict[object, list[np.ndarray]] = {}
    with contextlib.suppress(ExplorerError):  # transformers reads more kinds of file than we do.
        for array in read_checkpoint(folder).arrays.values() if folder else ():
            if file_of(array) is not None:
                found.setdefault(_outline(array), []).append(array)
                release(array)
    return found


def _as_saved(array: np.ndarray, saved: dict[object, list[np.ndarray]]) -> np.ndarray:
    """Tensors are matched by their bytes, since transformers renames and converts some."""
    for candidate in saved.get(_outline(array), ()):
        ours, theirs = _bytes(candidate), _bytes(array)
        pieces = (slice(start, start + _PIECE) for start in range(0, ours.size, _PIECE))
        is_same = all(np.array_equal(ours[piece], theirs[piece]) for piece in pieces)
        release(candidate)
        if is_same:
            return candidate
    return array.copy()


def _outline(array: np.ndarray) -> object:
    return array.dtype, array.shape, _bytes(array)[:64].tobytes()


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
