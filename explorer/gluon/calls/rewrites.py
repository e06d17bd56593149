"""Rewriting calls that MXNet would refuse or misread into calls that it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.gluon.mxnet.operators.registry import as_list, parse_dtype
from explorer.gluon.state import STATE
from explorer.gluon.tensors.base import (
    BaseTensor,
)

Call = Callable[..., Any]  # Calls an operator by name, as Dispatcher.call does.


def _broadcast_to(call: Call, data: BaseTensor, *, shape: Any) -> Any:
    if len(as_list(shape)) <= data.ndim:
        return None
    return call("broadcast_to", call("expand_dims", data, 0), shape=shape)


def _pad(call: Call, data: BaseTensor, *, pad_width: Any, **rest: Any) -> Any:
    if len(pad_width) != 2 * data.ndim:
        raise InputError(f"pad_width needs two numbers for each axis of {data._shape}.")
    # MXNet pads the last two of four axes, or the last three of five.
    if data.ndim >= 5 or (data.ndim == 4 and not any(pad_width[:4])):
        return None
    y = call("Pad", call("expand_dims", data, 0), pad_width=(0, 0, *pad_width), **rest)
    return call("squeeze", y, 0)


def _where(call: Call, condition: BaseTensor, x: BaseTensor, y: BaseTensor) -> Any:
    if x._shape == y._shape:
        if condition._shape in (x._shape, x._shape[:1]):
            return None
        sizes = zip(condition._shape, x._shape, strict=False)
        if condition.ndim == x.ndim and all(own in (1, size) for own, size in sizes):
            return call("where", call("broadcast_like", condition, x), x, y)
    raise InputError(
        f"where takes two tensors of one shape, and a condition with their axes or a value for "
        f"each row, not {x._shape}, {y._shape} and {condition._shape}. Use broadcast_like."
    )


def _softmax(op: str) -> Callable[..., Any]:
    def rewrite(call: Call, data: BaseTensor, *, dtype: object = None, **rest: Any) -> Any:
        return None if dtype is None else call(op, call("Cast", data, dtype=dtype), **rest)

    return rewrite


def _filled(call: Call, *, shape: Any, dtype: object = "float32", **_: Any) -> Any:
    """Outside a Block, a size of 0 gives an empty array. Inside, it stands for the batch."""
    if STATE.scope or 0 not in as_list(shape):
        return None
    return np.empty(as_list(shape), parse_dtype(dtype))


# Each returns None to leave the call as it is.
REWRITES: dict[str, Callable[..., Any]] = {
    "broadcast_to": _broadcast_to,
    "Pad": _pad,
    "where": _where,
    "softmax": _softmax("softmax"),
    "log_softmax": _softmax("log_softmax"),
    "_zeros": _filled,
    "_ones": _filled,
    "_full": _filled,
}
