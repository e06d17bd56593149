"""The tape of operators that ran under ``autograd.record``, and the backward pass over it."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from explorer.devices import Array, device_of
from explorer.errors import InputError, ModelError, UnsupportedError
from explorer.formats.floats import format_of, parse_format
from explorer.gluon.tensors.base import (
    BaseTensor,
    Record,
    Source,
    on_device,
)
from explorer.ops import Operator
from explorer.ops.calling import gradients_of

_CLOCK = itertools.count()


def record(
    operator: Operator,
    attributes: Mapping[str, Any],
    inputs: Sequence[BaseTensor | None],
    arrays: Sequence[Array],
    outputs: Sequence[BaseTensor],
) -> None:
    """Put an operator's call on the tape, if any of its inputs needs a gradient."""
    sources = {
        slot: source
        for slot, x in enumerate(inputs)
        if x is not None and operator.reads_values(slot) and (source := _source(x)) is not None
    }
    if sources:
        formats = [format_of(y.dtype) for y in outputs]
        values = [y._values for y in outputs]
        made = Record(next(_CLOCK), operator, attributes, arrays, values, formats, sources)
        for index, y in enumerate(outputs):
            y._origin = (made, index) if formats[index] else None


def backward(heads: Sequence[BaseTensor], head_gradients: Sequence[Any]) -> None:
    """Give each attached tensor that the heads depend on its gradient, in its own dtype."""
    for leaf, gradient in _leaf_gradients(heads, head_gradients):
        device, fmt = leaf._device, format_of(leaf.dtype)
        if leaf.grad is None or fmt is None:
            continue
        if leaf._grad_req == "add":
            gradient = gradient + device.widen(leaf.grad._values)
        leaf.grad._values = device.round(gradient, fmt)


def gradients(
    heads: Sequence[BaseTensor], head_gradients: Sequence[Any], variables: Sequence[BaseTensor]
) -> list[BaseTensor]:
    """Return the gradients of attached tensors, and leave their ``grad`` alone."""
    found = {id(leaf): gradient for leaf, gradient in _leaf_gradients(heads, head_gradients)}
    if not all(id(x) in found for x in variables):
        raise ModelError(
            "A variable has no gradient. Call attach_grad() on it, and then compute the heads "
            "from it inside `with autograd.record():`."
        )
    return [
        type(x)(x._device.round(found[id(x)], parse_format(x.dtype)), x.dtype) for x in variables
    ]


def _leaf_gradients(
    heads: Sequence[BaseTensor], head_gradients: Sequence[Any]
) -> list[tuple[BaseTensor, Array]]:
    """Visit records latest first, so that each has all of its gradients by its turn."""
    queue: list[tuple[int, Record]] = []
    pending: dict[Record, dict[int, Array]] = {}
    leaves: dict[int, tuple[BaseTensor, Array]] = {}

    def send(source: Source, gradient: Array) -> None:
        if isinstance(source, BaseTensor):
            _, total = leaves.get(id(source), (source, None))
            leaves[id(source)] = source, _sum(total, gradient)
            return
        made, index = source
        if made not in pending:
            heapq.heappush(queue, (-made.time, made))
        sums = pending.setdefault(made, {})
        sums[index] = _sum(sums.get(index), gradient)

    for head, given in zip(heads, head_gradients, strict=True):
        source = _source(head) if isinstance(head, BaseTensor) else None
        if source is None:
            raise ModelError(
                "There is nothing to differentiate. Compute the result inside `with "
                "autograd.record():`, from a parameter or a tensor with attach_grad()."
            )
        given = np.ones(head._shape) if given is None else given
        gradient = BaseTensor._from_array(given, head.context, head.dtype)
        if gradient._shape != head._shape:
            raise InputError(f"The head gradient has shape {gradient._shape}, not {head._shape}.")
        send(source, gradient._device.widen(gradient._values))
    while queue:
        _, made = heapq.heappop(queue)
        gradients = _input_gradients(made, pending.pop(made))
        for slot, source in made.sources.items():
            send(source, gradients[slot])
    return [(leaf, on_device(dx, dx.dtype, leaf._device)) for leaf, dx in leaves.values()]


def _input_gradients(made: Record, sums: Mapping[int, Array]) -> Any:
    if made.operator.backward is None:
        raise UnsupportedError(f"{made.operator.name} has no gradient.")
    device = device_of(made.outputs[0])
    # A gradient has the dtype of its tensor, as it would on hardware.
    rounded = [
        device.round(on_device(sums[i], sums[i].dtype, device), fmt) if fmt and i in sums else None
        for i, fmt in enumerate(made.formats)
    ]
    return gradients_of(made.operator, made.inputs, made.attributes, made.outputs, rounded, device)


def _source(x: BaseTensor) -> Source | None:
    return x._origin or (None if x._grad_req == "null" else x)


def _sum(total: Array | None, gradient: Array) -> Array:
    if total is None:
        return gradient
    return total + on_device(gradient, gradient.dtype, device_of(total))
