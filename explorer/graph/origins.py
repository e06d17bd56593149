"""Following a weight's axes through the nodes that only move its values."""

import itertools
import math
import operator
from dataclasses import dataclass, replace

import numpy as np

from explorer.graph.graph import Graph, Node

Axes = tuple[int, ...]
Place = tuple[int, int]  # The positions of a node and of its input.

_KEEP_AXES = ("Slice", "Split", "Concat", "SequenceAt")
_NONE: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Origin:
    """A tensor that is a weight, moved."""

    place: Place | None  # None until a node has read it.
    # For each of its axes, those of the weight that it has a part of. None if that is not known.
    axes: tuple[frozenset[int], ...] | None
    shape: Axes | None
    innermost: int | None  # The axis of a matrix whose values still lie side by side.
    is_open: bool = False  # Whether more axes may stand before `axes`.
    is_repeated: bool = False

    @classmethod
    def of(cls, shape: Axes) -> "Origin":
        axes = tuple(frozenset([axis]) for axis in range(len(shape)))
        return cls(None, axes, shape, 1 if len(shape) == 2 else None)

    def stored_axes(self, summed: Axes) -> Axes | None:
        """Return the weight's axes for some of these, or None if they cut across its own."""
        if self.axes is None or (self.is_open and min(summed, default=0) < -len(self.axes)):
            return None
        rank = len(self.axes)
        chosen = {max(axis, -rank) % rank for axis in summed if axis < rank} if rank else set()
        within = _NONE.union(*(self.axes[axis] for axis in chosen))
        others = (each for axis, each in enumerate(self.axes) if axis not in chosen)
        return tuple(sorted(within)) if all(map(within.isdisjoint, others)) else None


def moved(graph: Graph, node: Node, origin: Origin) -> Origin | None:
    """Return what a node makes of a weight, or None if it does more than move it."""
    if node.op in ("Identity", "Cast"):
        return origin
    if node.op in _KEEP_AXES or (
        node.op == "SplitToSequence"
        and (len(node.inputs) > 1 or node.attributes.get("keepdims", 1))
    ):
        return replace(origin, shape=None)
    given = graph.stored.get(node.inputs[1]) if node.inputs[1:] else node.attributes.get("axes")
    match node.op:
        case "Expand":
            return replace(origin, shape=None, is_open=True, is_repeated=True)
        case "Gather":
            return _gathered(node, origin, given)
        case "GatherND" if not node.attributes.get("batch_dims"):
            # PyTorch's `stack[i]`. Indices of unknown shape are taken to have one coordinate.
            if given is None or given.shape[-1:] == (1,):
                return _gathered(node, origin, None if given is None else given[..., 0])
        case "Reshape" | "Flatten":
            return _reshaped(node, origin, given)
        case "Transpose" | "SwapAxes":
            return _transposed(node, origin)
        case "Squeeze" | "Unsqueeze":
            return _squeezed(node, origin, given)
    return None


def picks_one_row(graph: Graph, node: Node) -> bool:
    """Whether a Gather takes one fixed row, such as ``scales[0]``, which is no lookup."""
    indices = graph.stored.get(node.inputs[1])
    return indices is not None and indices.ndim == (node.op == "GatherND")


def _lost(origin: Origin) -> Origin:
    return replace(origin, axes=None, shape=None)


def _reordered(origin: Origin, order: list[int | None]) -> Origin:
    """Return an origin with its axes in another order, in which None is a new axis."""
    axes, shape = origin.axes, origin.shape
    if axes is None or any(at is not None and not -len(axes) <= at < len(axes) for at in order):
        return _lost(origin)
    return replace(
        origin,
        axes=tuple(_NONE if axis is None else axes[axis] for axis in order),
        shape=shape and tuple(1 if axis is None else shape[axis] for axis in order),
    )


def _gathered(node: Node, origin: Origin, indices: np.ndarray | None) -> Origin | None:
    """Return the origin of one matrix of a stack, or None for rows of a table."""
    if origin.axes is None:
        return None if indices is None else origin
    rank, axis = len(origin.axes), node.attributes.get("axis", 0)
    if not rank or (origin.is_open and not -rank <= axis < 0):
        return None
    if indices is not None and not indices.ndim:
        return _reordered(origin, [at for at in range(rank) if at != axis % rank])
    if rank > 2 and axis % rank == 0:
        return replace(origin, axes=origin.axes[1:], shape=None, is_open=True)
    return None


def _transposed(node: Node, origin: Origin) -> Origin:
    if origin.axes is None:
        return replace(origin, innermost=None)
    rank, given = len(origin.axes), node.attributes
    if node.op == "SwapAxes" and (max(given["axes"]) < 0 or not origin.is_open):
        order, (first, second) = list[int | None](range(rank)), given["axes"]
        if not -rank <= min(first, second) <= max(first, second) < rank:
            return replace(_lost(origin), innermost=None)
        order[first], order[second] = order[second], order[first]
    elif perm := given.get("perm"):
        order = list(perm)
        origin = replace(origin, axes=(_NONE,) * (len(perm) - rank) + origin.axes, is_open=False)
    elif origin.is_open:
        return replace(_lost(origin), innermost=None)
    else:
        order = list(reversed(range(rank)))
    origin = _reordered(origin, order)
    last = origin.axes[-1] if origin.axes and origin.innermost is not None else _NONE
    return replace(origin, innermost=min(last) if len(last) == 1 else None)


def _squeezed(node: Node, origin: Origin, given: object) -> Origin:
    chosen = np.ravel(np.asarray(() if given is None else given))
    is_unknown = given is None and any(node.inputs[1:])
    if node.op == "Squeeze" and not (chosen.size or is_unknown) and origin.shape is not None:
        return _reordered(origin, [at for at, size in enumerate(origin.shape) if size != 1])
    if not origin.axes or not chosen.size or (origin.is_open and chosen.max() >= 0):
        return _lost(origin)
    rank = len(origin.axes)
    if chosen.min() < -rank - (0 if node.op == "Squeeze" else chosen.size):
        return _lost(origin)
    if node.op == "Squeeze":
        return _reordered(origin, [axis for axis in range(rank) if axis not in chosen % rank])
    order: list[int | None] = list(range(rank))
    for axis in sorted(chosen % (rank + chosen.size)):
        order.insert(axis, None)
    return _reordered(origin, order)


def _reshaped(node: Node, origin: Origin, sizes: object) -> Origin:
    if origin.axes is None or origin.shape is None or (sizes is None and node.op == "Reshape"):
        return _lost(origin)
    hollow = np.empty(origin.shape, np.dtype([]))  # It has a shape, and takes no memory.
    try:
        new = node.operator(hollow, *(() if sizes is None else (sizes,)), **node.attributes).shape
    except (ValueError, IndexError):
        return _lost(origin)
    if not math.prod(new):
        return _lost(origin)
    old = list(zip(_extents(origin.shape), origin.axes, strict=True))
    axes = tuple(
        _NONE.union(*(each for (start, stop), each in old if max(start, low) < min(stop, high)))
        for low, high in _extents(new)
    )
    return replace(origin, axes=axes, shape=new)


def _extents(shape: Axes) -> list[tuple[int, int]]:
    """Count the positions before each axis and with it. Axes mix where these ranges overlap."""
    return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))
