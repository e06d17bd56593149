"""A module's tensors: their values as arrays, and which of them share memory."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np
import torch

from explorer.errors import ModelError, UnsupportedError, listing
from explorer.formats.floats import BFLOAT16
from explorer.importers.onnx.views import View


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return every parameter and buffer, with a tied one under each of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return {**dict(parameters), **dict(module.named_buffers(remove_duplicate=False))}


def check_tensors(module: torch.nn.Module) -> None:
    tensors = tensors_of(module)
    if lazy := [name for name, x in tensors.items() if torch.nn.parameter.is_lazy(x)]:
        raise ModelError(
            f"The lazy parameters {listing(lazy)} have no shape yet. Run the module once, or load "
            "its state_dict, first."
        )
    for name, tensor in tensors.items():
        if kind := unusual_kind(tensor):
            raise UnsupportedError(f"{name} is a {kind} tensor, which is not supported.")


def unusual_kind(tensor: torch.Tensor) -> str | None:
    """Say why no array can hold a tensor's values."""
    kinds = {
        "meta": tensor.is_meta,
        "quantized": tensor.is_quantized,
        "complex": tensor.is_complex(),
        "sparse or nested": tensor.layout != torch.strided or tensor.is_nested,
        "float8": tensor.is_floating_point() and tensor.element_size() == 1,
    }
    return next((kind for kind, applies in kinds.items() if applies), None)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor as an array, which may share its memory."""
    if kind := unusual_kind(tensor):
        raise UnsupportedError(f"The module uses a {kind} tensor, which is not supported.")
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Return a copy of an array as a tensor."""
    if array.dtype == BFLOAT16.dtype:
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C"))


def address_of(x: torch.Tensor) -> int | None:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided and x.numel() else None


class Sharing:
    """Sorts a module's parameters and buffers into those that own their memory, and views."""

    def __init__(self, module: torch.nn.Module) -> None:
        tensors, saved = tensors_of(module), module.state_dict(keep_vars=True)
        self.views: dict[str, View] = {}
        self._by_storage: dict[object, dict[str, torch.Tensor]] = {}

        def rank(name: str) -> tuple[bool, int, bool]:
            return name not in saved, -tensors[name].numel(), not tensors[name].is_contiguous()

        for name in sorted(tensors, key=rank):
            if view := self.view_of(tensors[name]):
                self.views[name] = view
            else:
                self._by_storage.setdefault(_storage(tensors[name]), {})[name] = tensors[name]
        self.owners: Mapping[str, torch.Tensor] = {
            name: tensor for name, tensor in tensors.items() if name not in self.views
        }

    def view_of(self, tensor: object) -> View | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        owners = self._by_storage.get(_storage(tensor), {})
        return next(filter(None, (_view(tensor, *owner) for owner in owners.items())), None)

    def holder_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the owner whose memory has all of a tensor's, in any layout."""
        first = tensor.storage_offset()
        last = first + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        for owner in self._by_storage.get(_storage(tensor), {}).values():
            start = owner.storage_offset()
            if owner.is_contiguous() and start <= first and last < start + owner.numel():
                return owner
        return None


def _storage(tensor: torch.Tensor) -> object:
    if unusual_kind(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.dtype, tensor.untyped_storage().data_ptr()


def _view(tensor: torch.Tensor, name: str, owner: torch.Tensor) -> View | None:
    start = int(tensor.storage_offset() - owner.storage_offset())
    if (start, tensor.shape, tensor.stride()) == (0, owner.shape, owner.stride()):
        return View(name)
    if not owner.is_contiguous() or not 0 <= start < owner.numel():
        return None
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    axes = None if order == sorted(order) else tuple(np.argsort(order).tolist())
    laid_out = tensor.detach().permute(order)
    shape = tuple(laid_out.shape)
    if laid_out.stride() == owner.stride():
        corner = np.unravel_index(start, owner.shape)
        bounds = tuple((int(at), int(at) + size) for at, size in zip(corner, shape, strict=True))
        if all(stop <= size for (_, stop), size in zip(bounds, owner.shape, strict=True)):
            return View(name, bounds=None if shape == owner.shape else bounds, axes=axes)
    if laid_out.is_contiguous() and (stop := start + tensor.numel()) <= owner.numel():
        return View(name, flatten=True, bounds=((start, stop),), shape=shape, axes=axes)
    return None
