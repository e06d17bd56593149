"""``tensor[key]`` in terms of MXNet's operators, so that it has a gradient and can be exported."""

import numbers
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.gluon.calls.functional import F
from explorer.gluon.tensors.tensor import Tensor, array


class SubscriptError(InputError, IndexError):
    pass


def subscripted(x: Tensor, key: Any) -> Tensor:
    """Integers, slices, None and ``...`` work anywhere. Arrays of indices must come first,
    unless there is only one."""
    parts = [
        piece for part in (key if isinstance(key, tuple) else (key,)) for piece in _parts(part)
    ]
    spare = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0:
        raise SubscriptError(f"There are too many indices for a tensor of shape {x._shape}.")
    parts = [p for part in parts for p in ([slice(None)] * spare if part is Ellipsis else [part])]
    arrays = [part for part in parts if isinstance(part, Tensor)]
    if len(arrays) > 1:
        return _by_coordinates(x, parts, arrays)
    picked = [i for i, part in enumerate(parts) if isinstance(part, Tensor | numbers.Integral)]
    if arrays and picked[-1] - picked[0] >= len(picked):
        raise SubscriptError("Index with the integers first, and then with the array.")

    y, axis = x.copy(), 0
    for part in parts:
        if part is None:
            y, axis = F.expand_dims(y, axis), axis + 1
        elif isinstance(part, Tensor):
            y, axis = F.take(y, part, axis=axis, mode="raise"), axis + part.ndim
        elif isinstance(part, slice):
            y, axis = y if part == slice(None) else _sliced(y, axis, part), axis + 1
        else:
            if not -y._shape[axis] <= part < y._shape[axis]:
                raise SubscriptError(f"Index {part} is outside an axis of {y._shape[axis]}.")
            y = _sliced(y, axis, slice(part, part + 1 or None))
            # MXNet has no scalars.
            y = F.squeeze(y, axis) if y.ndim > 1 else y
    return y


def _parts(part: Any) -> list[Any]:
    if part is None or part is Ellipsis or isinstance(part, slice | numbers.Integral):
        return [part]
    if isinstance(part, Tensor) and part.dtype != bool:
        return [part]
    indices = np.asarray(part)
    if indices.dtype.kind not in "biu":
        raise SubscriptError(f"Cannot index a tensor with {part!r}.")
    return list(map(array, indices.nonzero() if indices.dtype == bool else [indices]))


def _sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    before = [None] * axis
    return F.slice(
        x, begin=(*before, part.start), end=(*before, part.stop), step=(*before, part.step)
    )


def _by_coordinates(x: Tensor, parts: list[Any], arrays: list[Tensor]) -> Tensor:
    if not all(isinstance(part, Tensor) for part in parts[: len(arrays)]):
        raise SubscriptError("Several arrays of indices must come before any other index.")
    coordinates = [each.astype(np.int64) for each in arrays]
    zeros = sum(coordinates[1:], coordinates[0]) * 0
    y: Tensor = F.gather_nd(x, F.stack(*(each + zeros for each in coordinates)))
    return y[(*[slice(None)] * zeros.ndim, *parts[len(arrays) :])]
