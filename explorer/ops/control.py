"""If and Loop, taken apart so that their bodies are ordinary nodes of the one graph.

A node that opens a region gives a token: whether the first branch is taken, or the number of the
iteration. Each value that leaves the region does so through a node of its own, so each has a
format of its own. ``explorer.runtime.regions`` decides which nodes run, and how often.
"""

from typing import Any

import numpy as np

from explorer.devices import Array, namespace
from explorer.ops.helpers import ints, positive_axis
from explorer.ops.registry import op
from explorer.ops.sequences import TensorSequence


@op("If", returns=(bool,), sizes=(0,), opens=True)
def branch(condition: Array) -> Array:
    return np.array(bool(condition.item()))


@op("IfResult", returns=(1,), moves=True, joins=True, sizes=(0,))
def branch_result(first: Array, then_value: Any, else_value: Any) -> Any:
    return then_value if first else else_value


@op("Loop", returns=(np.int64,), sizes=(0, 1), opens=True)
def loop(limit: Array = None, condition: Array = None) -> Array:
    """Return the most iterations that may run. Within the body, the tensor counts them."""
    if condition is not None and not condition.item():
        return np.array(0, np.int64)
    return np.array(np.iinfo(np.int64).max if limit is None else ints(limit)[0], np.int64)


@op("LoopState", returns=(1,), moves=True, joins=True, sizes=(0,))
def loop_state(iteration: Array, initial: Any) -> Any:
    return initial


@op("LoopResult", returns=(1,), moves=True, joins=True, sizes=(0,))
def loop_result(iteration: Array, state: Any, following: Any, *, condition: int = 0) -> Any:
    """The state for the next iteration. If it is the ``condition``, False ends the loop."""
    return state if following is None else following


@op("LoopStack", returns=(1,), moves=True, joins=True, sizes=(0,))
def loop_stack(
    iteration: Array,
    values: TensorSequence,
    *,
    axis: int = 0,
    reverse: int = 0,
    shape: list[int] | None = None,
    dtype: str = "float32",
) -> Array:
    """Stack a value of each iteration. Without any, only its declared type can be known."""
    items = values.items[::-1] if reverse else values.items
    if not items:
        sizes = list(shape or ())
        sizes.insert(positive_axis(axis, len(sizes) + 1), 0)
        return np.zeros(sizes, dtype)
    return namespace(items[0]).stack(items, axis)
