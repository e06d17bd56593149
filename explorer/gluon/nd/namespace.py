"""``explorer.nd``, which is also the ``F`` of ``hybrid_forward``."""

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from explorer.devices import select_device
from explorer.errors import InputError, UnsupportedError
from explorer.gluon.mxnet.operators import TRANSLATIONS
from explorer.gluon.mxnet.operators.arithmetic import BINARY
from explorer.gluon.mxnet.operators.registry import as_list, translation_names
from explorer.gluon.nd.tensor import DISPATCHER, Tensor, array
from explorer.gluon.state import RANDOM, STATE, seed
from explorer.gluon.tensors.base import is_array
from explorer.gluon.tensors.context import ContextLike
from explorer.importers.checkpoints.mxnet import read_params, save_params
from explorer.storage.files import PathLike, existing_file


def save(fname: PathLike, data: Any, *, overwrite: bool = False) -> None:
    """Write a tensor, a list of them or a dict of them as a ``.params`` file."""
    named = isinstance(data, Mapping)
    tensors = data if named else dict(enumerate([data] if is_array(data) else as_list(data)))
    arrays = {str(name): DISPATCHER.as_tensor(x).asnumpy() for name, x in tensors.items()}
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
    if STATE.tracer:
        STATE.tracer.replayable = False
        STATE.tracer.unrepeatable = "draws random values"
    drawn = array(values, ctx, np.float32 if dtype is None else dtype)
    drawn._untyped = dtype is None and STATE.scope is not None
    return drawn


class UnknownOperatorError(UnsupportedError, AttributeError):
    pass


class Namespace:
    """Each attribute is the MXNet operator of that name. One with several outputs gives a list."""

    array, waitall = staticmethod(array), staticmethod(waitall)
    save, load = staticmethod(save), staticmethod(load)
    random = SimpleNamespace(normal=normal, uniform=uniform, seed=seed)
    NDArray = Tensor
    _prefix = ""  # On the class too: copy and pickle look up attributes before restoring any.

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        if name in ("contrib", "linalg") and not self._prefix:
            return Namespace(f"_{name}_")
        if name in BINARY:
            return functools.partial(DISPATCHER.binary, name)
        if self._prefix + name not in TRANSLATIONS:
            raise UnknownOperatorError(
                f"There is no operator {name!r}. docs/mxnet.md lists those that there are."
            )
        return _function(TRANSLATIONS[self._prefix + name].name)

    def __dir__(self) -> list[str]:
        return [name for name in translation_names() if not name.startswith("_")]


@functools.cache
def _function(op: str) -> Callable[..., Any]:
    function = functools.partial(DISPATCHER.call, op)
    vars(function)["__name__"] = op
    return function


F = Namespace()
