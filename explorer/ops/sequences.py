"""Sequences of tensors. To the rest of the engine, one looks like a vector of all its values."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.devices import Array, namespace
from explorer.ops.helpers import along, ints, onnx_dtype, positive_axis
from explorer.ops.registry import op


@dataclass(frozen=True, eq=False)
class TensorSequence:
    items: tuple[Array, ...]

    @property
    def shape(self) -> tuple[int]:
        return (sum(item.size for item in self.items),)

    @property
    def nbytes(self) -> int:
        return sum(item.nbytes for item in self.items)


def on_each(function: Callable[[Array], Array], value: Any) -> Any:
    """Apply a function to a tensor, or to each tensor of a sequence."""
    if isinstance(value, TensorSequence):
        return TensorSequence(tuple(map(function, value.items)))
    return function(value)


def _position(sequence: TensorSequence, position: Any, *, spare: int = 0) -> int:
    (index,), length = ints(position), len(sequence.items)
    if not -length <= index < length + spare:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@op("SequenceEmpty", returns=(lambda given: onnx_dtype(given.get("dtype", 1)),), moves=True)
def empty_sequence(*, dtype: int = 1) -> TensorSequence:
    return TensorSequence(())


@op("SequenceConstruct", moves=True, joins=True)
def construct_sequence(first: Array, *others: Array) -> TensorSequence:
    return TensorSequence((first, *others))


@op("SequenceInsert", moves=True, joins=True, sizes=(2,))
def insert(sequence: TensorSequence, x: Array, position: Any = None) -> TensorSequence:
    items = sequence.items
    index = len(items) if position is None else _position(sequence, position, spare=1)
    return TensorSequence((*items[:index], x, *items[index:]))


@op("SequenceErase", moves=True, sizes=(1,))
def erase(sequence: TensorSequence, position: Any = None) -> TensorSequence:
    index = _position(sequence, -1 if position is None else position)
    return TensorSequence(sequence.items[:index] + sequence.items[index + 1 :])


@op("SequenceAt", moves=True, sizes=(1,))
def item_at(sequence: TensorSequence, position: Any) -> Array:
    return sequence.items[_position(sequence, position)]


@op("SequenceLength", returns=(np.int64,), shapes=(0,))
def length_of(sequence: TensorSequence) -> Array:
    return np.array(len(sequence.items), np.int64)


@op("SplitToSequence", moves=True, joins=True, sizes=(1,))
def split_to_sequence(
    x: Array, split: Any = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = positive_axis(axis, x.ndim)
    length = x.shape[axis]
    if split is None or not np.ndim(split):
        edges = [*range(0, length, 1 if split is None else int(split)), length]
    else:
        edges = [0, *itertools.accumulate(ints(split))]
    if edges[0] or edges[-1] != length or edges != sorted(edges):
        raise ValueError(f"parts of {ints(split)} do not make an axis of {length}")
    parts = (x[along(axis, slice(*pair))] for pair in itertools.pairwise(edges))
    squeezes = split is None and not keepdims
    return TensorSequence(tuple(part.squeeze(axis) if squeezes else part for part in parts))


@op("ConcatFromSequence", moves=True)
def join_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Array:
    if not sequence.items:
        raise ValueError("the sequence is empty")
    xp = namespace(sequence.items[0])
    return (xp.stack if new_axis else xp.concatenate)(sequence.items, axis)
