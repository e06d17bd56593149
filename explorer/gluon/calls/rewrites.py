"""Calls that MXNet's own operator would refuse or misread, in terms of those that it runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.gluon.mxnet.operators.registry import as_list
from explorer.gluon.state import STATE
from explorer.gluon.tensors.tensor import Tensor, array
from explorer.gluon.tensors.tensor import call_operator as call


def _broadcast_to(data: Tensor, *, shape: Any) -> Tensor | None:
    if len(as_list(shape)) <= data.ndim:
        return None
    return call("broadcast_to", call("expand_dims", data, 0), shape=shape)


def _pad(data: Tensor, *, pad_width: Any, **rest: Any) -> Tensor | None:
    if len(pad_width) != 2 * data.ndim:
        raise InputError(f"pad_width needs two numbers for each axis of {data._shape}.")
    # MXNet pads the last two of four axes, or the last three of five.
    if data.ndim >= 5 or (data.ndim == 4 and not any(pad_width[:4])):
        return None
    y = call("Pad", call("expand_dims", data, 0), pad_width=(0, 0, *pad_width), **rest)
    return call("squeeze", y, 0)


def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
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


def _softmax(op: str) -> Callable[..., Tensor | None]:
    def rewrite(data: Tensor, *, dtype: object = None, **rest: Any) -> Tensor | None:
        return None if dtype is None else call(op, data.astype(dtype), **rest)

    return rewrite


def _filled(*, shape: Any, dtype: object = "float32", **_: Any) -> Tensor | None:
    """A size of 0 stands for the batch only in a graph."""
    if STATE.scope or 0 not in as_list(shape):
        return None
    return array(np.empty(as_list(shape)), dtype=dtype)


# Each returns None to leave the call as it is.
REWRITES: dict[str, Callable[..., Tensor | None]] = {
    "broadcast_to": _broadcast_to,
    "Pad": _pad,
    "where": _where,
    "softmax": _softmax("softmax"),
    "log_softmax": _softmax("log_softmax"),
    "_zeros": _filled,
    "_ones": _filled,
    "_full": _filled,
}
