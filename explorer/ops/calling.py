"""Calling one operator, forward or backward. The executor and Blocks both go through here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from explorer.devices import Array, Device, device_of
from explorer.devices.fusion import Formula
from explorer.errors import ExplorerError, InputError, UnsupportedError
from explorer.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from explorer.ops import Operator
from explorer.ops.helpers import unbroadcast
from explorer.ops.sequences import on_each

# What NumPy and CuPy raise for tensors or attributes that do not fit an operator.
OPERATOR_ERRORS = (ValueError, IndexError, TypeError, KeyError, ArithmeticError, AttributeError)
_FUSED_DTYPES = frozenset(fmt.dtype for fmt in (FLOAT32, FLOAT16, BFLOAT16))


def compute(
    operator: Operator,
    inputs: Sequence[Array],
    attributes: Mapping[str, Any],
    count: int,
    device: Device,
    *,
    verify: bool,
    fuse: bool = False,
    spare: Sequence[Array] = (),
) -> list[Array]:
    """Apply an operator to inputs that are already rounded, and return outputs that are not.

    With ``fuse``, an output may be a Formula, for ``device.round`` to compute. It may then take
    the memory of an input that is ``spare``.
    """
    if fuse and count == 1 and (y := _fused(operator, inputs, attributes, device)) is not None:
        if isinstance(y, Formula) and not y.spare and any(x is y.operands[0] for x in spare):
            y = Formula(y.name, y.operands, y.shape, y.constant, spare=True)
        return [y]
    if operator.shapes:
        device.wait(*[x for slot, x in enumerate(inputs) if slot not in operator.shapes])
    elif not operator.restrides:
        device.wait(*inputs)
    arguments = [_argument(operator, slot, x, device) for slot, x in enumerate(inputs)]
    if operator.variadic or operator.counts_outputs:
        attributes = {**attributes, "count": count}
    if verify and operator.verify:
        operator.verify(*arguments, **attributes)
    # Overflow and NaN are results here, which the statistics report.
    with np.errstate(all="ignore"):
        outputs = operator.forward(*arguments, **attributes)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if len(outputs) < count:
        raise UnsupportedError(f"it has {len(outputs)} outputs in this mode, not {count}")
    return [on_each(device.upload, y) for y in outputs[:count]]


def _fused(
    operator: Operator, inputs: Sequence[Array], attributes: Mapping[str, Any], device: Device
) -> Any:
    if operator.fused is None:
        return None
    largest = 0
    for slot, x in enumerate(inputs):
        if x is not None and slot not in operator.sizes:
            if x.dtype not in _FUSED_DTYPES or not x.size:
                return None
            largest = max(largest, x.size)
    if largest < device.fuses_from:
        return None
    arguments = [
        _argument(operator, slot, x, device, widens=False) for slot, x in enumerate(inputs)
    ]
    with np.errstate(all="ignore"):
        return operator.fused(*arguments, **attributes)


def gradients_of(
    operator: Operator,
    inputs: Sequence[Array],
    attributes: Mapping[str, Any],
    outputs: Sequence[Array],
    output_gradients: Sequence[Array | None],
    device: Device,
    wanted: Sequence[int] | None = None,
) -> list[Array | None]:
    """Return the unrounded gradient of each float input, or of those at the ``wanted`` slots.

    An unused output counts as zeros.
    """
    backward = (operator.data_backward if wanted == [0] else None) or operator.backward
    assert backward is not None
    xp = device.xp
    arguments = [_argument(operator, slot, x, device) for slot, x in enumerate(inputs)]
    arguments = [None if x is None else device.widen(x) for x in arguments]
    y = tuple(map(device.widen, outputs))
    dy = tuple(
        xp.zeros_like(like) if given is None else device.widen(given)
        for like, given in zip(y, output_gradients, strict=True)
    )
    heads = (dy, y) if operator.has_several_outputs else (dy[0], y[0])
    with np.errstate(all="ignore"):
        found = dict(enumerate(backward(*heads, *arguments, **attributes)))
        gradients: list[Array | None] = [None] * len(inputs)
        for slot in range(len(inputs)) if wanted is None else wanted:
            x = arguments[slot]
            if x is not None and x.dtype.kind == "f" and operator.reads_values(slot):
                dx = xp.zeros_like(x) if found.get(slot) is None else device.upload(found[slot])
                dx = device.upload(unbroadcast(dx, x.shape))
                gradients[slot] = dx.astype(x.dtype, copy=False)
    return gradients


def _argument(
    operator: Operator, slot: int, x: Array, device: Device, widens: bool = True
) -> Array:
    if x is None or slot in operator.shapes:
        return x
    if slot in operator.sizes:
        return device_of(x).download(x)
    x = on_each(device.upload, x)
    as_stored = not widens or operator.moves or operator.product or slot in operator.operands
    return x if as_stored else device.widen(x)


def failure(where: str, inputs: Sequence[Array], error: Exception) -> ExplorerError:
    """Turn what an operator raised into an error that says where, and on what."""
    reason = str(error).strip().rstrip(".")
    if isinstance(error, UnsupportedError):
        return UnsupportedError(f"{where} cannot run: {reason}.")
    shapes = ", ".join(str(tuple(x.shape)) for x in inputs if x is not None)
    return InputError(
        f"{where} cannot take tensors of shape {shapes}: {reason}. Check that the inputs are "
        "what the model expects, and that the checkpoint is its own."
    )
