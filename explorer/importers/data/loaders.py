"""Going through a DataLoader or an iterator, and telling its targets from its inputs."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.importers.data import limits
from explorer.importers.data.binding import to_numpy

_LABEL_KEYS = ("labels", "label")


def read_loader(
    loader: Iterable[Any], notes: list[str]
) -> tuple[list[Any], list[np.ndarray] | None]:
    """Return the batches, and the class numbers of each if they came with them.

    It goes through once, since a loader that shuffles would part inputs from labels.
    """
    count = 0
    with contextlib.suppress(TypeError):  # A stream has no length.
        count = len(loader)  # type: ignore[arg-type]
    items = [_parted(item) for item in limits.collected(map(_copied, loader), count)]
    if not items:
        raise InputError("The inputs gave no batches.")
    lasts = [item.last for item in items if item.last is not None]
    if len(lasts) < len(items) or not (items[0].is_named or _are_targets(lasts)):
        return [item.whole for item in items], None
    batches = [item.rest for item in items]
    labels = [y for y in map(_class_numbers, lasts) if y is not None]
    if len(labels) < len(lasts):
        notes.append(
            "The targets that came with the batches are not one class number for each "
            "sample, so they were left out. Pass labels to measure accuracy."
        )
        return batches, None
    notes.append("The class numbers that came with the batches are not taken as inputs.")
    return batches, labels


@dataclass(frozen=True)
class _Item:
    """A loader's batch, and its two parts if what comes last may be the targets."""

    whole: Any
    rest: Any = None
    last: np.ndarray | None = None
    is_named: bool = False


def _parted(item: Any) -> _Item:
    if isinstance(item, Mapping):
        key = next((key for key in _LABEL_KEYS if item.get(key) is not None), None)
        if key is not None:
            rest = {name: value for name, value in item.items() if name != key}
            return _Item(item, rest, to_numpy(item[key], "labels"), is_named=True)
    elif isinstance(item, list) and len(item) > 1 and not isinstance(item[-1], str | None):
        last = to_numpy(item[-1], f"Input {len(item) - 1}")
        return _Item(item, item[0] if len(item) == 2 else item[:-1], last)
    return _Item(item)


def _copied(value: Any) -> Any:
    """Copy a batch, since a generator may fill one buffer again and again."""
    if isinstance(value, Mapping):
        return {name: _copied(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(x) for x in value]
    if not hasattr(value, "shape"):
        return value
    array = to_numpy(value, "A batch")
    if array.nbytes > limits.FEW_BYTES:
        limits.check_bytes(array.nbytes, "A batch", limits.max_bytes())
    return array.copy()


def _are_targets(lasts: Sequence[np.ndarray]) -> bool:
    """Whether they are vectors, columns or one-hot rows. A mask's rows have more ones."""
    if len({y.shape[1:] for y in lasts}) > 1:
        return False
    return all(y.ndim == 1 or y.shape[1:] == (1,) or _is_one_hot(y) for y in lasts)


def _is_one_hot(y: np.ndarray) -> bool:
    are_flags = y.ndim == 2 and y.shape[1] > 1 and ((y == 0) | (y == 1)).all()
    return bool(are_flags and ((y == 1).sum(1) == 1).all())


def _class_numbers(y: np.ndarray) -> np.ndarray | None:
    if _is_one_hot(y):
        return (y == 1).argmax(1)
    is_vector = y.ndim == 1 or y.shape[1:] == (1,)
    return y.reshape(-1) if is_vector and y.dtype.kind in "iub" else None
