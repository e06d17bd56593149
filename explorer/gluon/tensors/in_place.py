"""``x[key] = value`` and ``x += y``, which reach the tensor that ``x`` is a slice of."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.errors import DtypeError, InputError, ModelError
from explorer.formats.floats import format_of
from explorer.gluon.state import STATE
from explorer.gluon.tensors.base import (
    BaseTensor,
    on_device,
)


def assign(x: BaseTensor, key: Any, value: Any) -> None:
    value = value if isinstance(value, BaseTensor) else x._from_array(value, dtype=x.dtype)
    has_gradient = x._origin or value._origin or value._grad_req != "null"
    if STATE.tracer or (STATE.recording and has_gradient):
        raise ModelError("Assigning to part of a tensor cannot be recorded. Use F.where.")
    key = tuple(map(_as_index, key)) if isinstance(key, tuple) else _as_index(key)
    shared = _refresh(x)
    values = x.asnumpy()
    try:
        values[key] = x._from_array(value, dtype=x.dtype).asnumpy()
    except (ValueError, IndexError, TypeError) as error:
        raise InputError(f"Cannot assign to a tensor of shape {x._shape}: {error}") from error
    x._values = on_device(values, x.dtype, x._device)
    if shared:
        _write_back(x, *shared)


def update(
    x: BaseTensor, compute: Callable[[], BaseTensor], cast: Callable[..., BaseTensor]
) -> BaseTensor:
    """Make an augmented assignment, which keeps the dtype, the shape and the device."""
    # Neither a graph nor the tape could follow a change to the tensor behind a slice.
    if STATE.scope or STATE.recording:
        x._view = None
    shared = _refresh(x)
    result = compute()
    if result is NotImplemented:
        return result
    if format_of(result.dtype) and not format_of(x.dtype):
        raise DtypeError(
            f"A result of {result.dtype} cannot replace {x.dtype} in place. Write x = x + y."
        )
    if result._shape != x._shape:
        raise InputError(f"A result of shape {result._shape} cannot replace {x._shape}.")
    if result._origin and x._grad_req != "null":
        raise ModelError(
            "A tensor that takes a gradient cannot change in place while recording. Write "
            "x = x + y, or make the update inside autograd.pause()."
        )
    if result.dtype != x.dtype:
        result = cast(result, x.dtype)
    if STATE.tracer:
        STATE.tracer.overwrite(x)
    x._values = on_device(result._values, x.dtype, x._device)
    x._origin, x._edge, x._untyped = result._origin, result._edge, result._untyped
    if x._parameter is None:
        x._weights, x._checks = result._weights, result._checks
    if shared:
        _write_back(x, *shared)
    return x


def _as_index(part: Any) -> Any:
    if not isinstance(part, BaseTensor):
        return part
    return part.asnumpy() if part.dtype == bool else part.asnumpy().astype(np.int64)


def _refresh(x: BaseTensor) -> tuple[BaseTensor, slice] | None:
    """If ``x`` would be a view in MXNet, give it the current values and say where they are."""
    root = x._view[0]() if x._view else None
    if x._view is None or root is None or root.dtype != x.dtype:
        return None
    places = np.arange(math.prod(root._shape)).reshape(root._shape)
    for key, shape in x._view[1]:
        places = places[key].reshape(shape)
        if not places.size or (np.diff(places.ravel()) != 1).any():
            return None
    span = slice(places.min(), places.max() + 1)
    x._values = on_device(root.asnumpy().ravel()[span].reshape(x._shape), x.dtype, x._device)
    return root, span


def _write_back(x: BaseTensor, root: BaseTensor, span: slice) -> None:
    values = root.asnumpy()
    values.reshape(-1)[span] = x.asnumpy().ravel()
    root._values = on_device(values, root.dtype, root._device)
