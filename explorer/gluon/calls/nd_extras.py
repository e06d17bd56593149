"""The functions of ``explorer.nd`` that are no operators: files, random draws and waiting."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from explorer.devices import select_device
from explorer.errors import InputError
from explorer.gluon.mxnet.operators.registry import as_list
from explorer.gluon.state import RANDOM, STATE, seed
from explorer.gluon.tensors.context import ContextLike
from explorer.gluon.tensors.tensor import Tensor, array, as_tensor, is_array
from explorer.importers.checkpoints.mxnet import read_params, save_params
from explorer.storage.files import PathLike, existing_file


def save(fname: PathLike, data: Any, *, overwrite: bool = False) -> None:
    """Write a tensor, a list of them or a dict of them as a ``.params`` file."""
    named = isinstance(data, Mapping)
    tensors = data if named else dict(enumerate([data] if is_array(data) else as_list(data)))
    arrays = {str(name): as_tensor(x).asnumpy() for name, x in tensors.items()}
    save_params(fname, arrays, overwrite=overwrite, named=named)


def load(fname: PathLike) -> dict[str, Tensor] | list[Tensor]:
    """Return the tensors of a ``.params`` file by name, or as a list if they have no names."""
    tensors = {name: array(x) for name, x in read_params(existing_file(fname)).items()}
    nameless = list(tensors) == [f"arr_{index}" for index in range(len(tensors))]
    return list(tensors.values()) if nameless else tensors


def waitall() -> None:
    select_device("auto").synchronize()


def normal(
    loc: float = 0, scale: float = 1, shape: Any = 1, dtype: object = None, ctx: ContextLike = None
) -> Tensor:
    return _drawn(lambda size: RANDOM.normal(loc, scale, size), shape, dtype, ctx)


def uniform(
    low: float = 0, high: float = 1, shape: Any = 1, dtype: object = None, ctx: ContextLike = None
) -> Tensor:
    return _drawn(lambda size: RANDOM.uniform(low, high, size), shape, dtype, ctx)


def _drawn(
    draw: Callable[[list[int]], np.ndarray], shape: Any, dtype: object, ctx: ContextLike
) -> Tensor:
    try:
        values = draw(as_list(shape))
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot draw random values of shape {shape}: {error}.") from error
    if STATE.recording:
        STATE.recording.replayable = False
        STATE.recording.unrepeatable = "draws random values"
    drawn = array(values, ctx, np.float32 if dtype is None else dtype)
    drawn._untyped = dtype is None and STATE.scope is not None
    return drawn


random = SimpleNamespace(normal=normal, uniform=uniform, seed=seed)
