"""``tensor[key]`` in terms of MXNet's operators, so that it has a gradient and can be exported."""

import numbers
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.gluon.calls.rewrites import Call
from explorer.gluon.tensors.base import (
    BaseTensor,
)


class SubscriptError(InputError, IndexError):
    pass


def subscripted(call: Call, x: BaseTensor, key: Any) -> Any:
    """Return ``x[key]``. Where there are several arrays of indices, they must come first."""
    parts = [
        piece for part in (key if isinstance(key, tuple) else (key,)) for piece in _parts(x, part)
    ]
    spare = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0:
        raise SubscriptError(f"There are too many indices for a tensor of shape {x._shape}.")
    parts = [p for part in parts for p in ([slice(None)] * spare if part is Ellipsis else [part])]
    arrays = [part for part in parts if isinstance(part, BaseTensor)]
    if len(arrays) > 1:
        return _by_coordinates(call, x, parts, arrays)
    picked = [i for i, part in enumerate(parts) if isinstance(part, BaseTensor | numbers.Integral)]
    if arrays and picked[-1] - picked[0] >= len(picked):
        raise SubscriptError("Index with the integers first, and then with the array.")

    y, axis = call("identity", x), 0
    for part in parts:
        if part is None:
            y, axis = call("expand_dims", y, axis), axis + 1
        elif isinstance(part, BaseTensor):
            y, axis = call("take", y, part, axis=axis, mode="raise"), axis + part.ndim
        elif isinstance(part, slice):
            y, axis = y if part == slice(None) else _sliced(call, y, axis, part), axis + 1
        else:
            if not -y._shape[axis] <= part < y._shape[axis]:
                raise SubscriptError(f"Index {part} is outside an axis of {y._shape[axis]}.")
            y = _sliced(call, y, axis, slice(part, part + 1 or None))
            # MXNet has no scalars.
            y = call("squeeze", y, axis) if y.ndim > 1 else y
    return y


def _parts(x: BaseTensor, part: Any) -> list[Any]:
    if part is None or part is Ellipsis or isinstance(part, slice | numbers.Integral):
        return [part]
    if isinstance(part, BaseTensor) and part.dtype != bool:
        return [part]
    indices = np.asarray(part)
    if indices.dtype.kind not in "biu":
        raise SubscriptError(f"Cannot index a tensor with {part!r}.")
    return list(map(x._from_array, indices.nonzero() if indices.dtype == bool else [indices]))


def _sliced(call: Call, x: BaseTensor, axis: int, part: slice) -> Any:
    begin, end, step = ((*[None] * axis, each) for each in (part.start, part.stop, part.step))
    return call("slice", x, begin=begin, end=end, step=step)


def _by_coordinates(call: Call, x: BaseTensor, parts: list[Any], arrays: list[Any]) -> Any:
    if not all(isinstance(part, BaseTensor) for part in parts[: len(arrays)]):
        raise SubscriptError("Several arrays of indices must come before any other index.")
    coordinates = [each.astype(np.int64) for each in arrays]
    zeros = sum(coordinates[1:], coordinates[0]) * 0
    y = call("gather_nd", x, call("stack", *(each + zeros for each in coordinates)))
    return y[(*[slice(None)] * zeros.ndim, *parts[len(arrays) :])]
