"""The operators that do something else in training, or to gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.devices import namespace
from explorer.errors import InputError, UnsupportedError
from explorer.gluon.calls.eager import EAGER
from explorer.gluon.mxnet.operators import find_translation
from explorer.gluon.mxnet.operators.layers import swapped
from explorer.gluon.mxnet.operators.registry import as_list
from explorer.gluon.mxnet.symbol import LABELLED
from explorer.gluon.state import RANDOM, STATE
from explorer.gluon.tensors.tape import record
from explorer.gluon.tensors.tensor import Tensor, held, literal
from explorer.ops import Operator


def _batch_norm(
    data: Tensor,
    *parameters: Tensor,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    axis: int = 1,
    **_: Any,
) -> Tensor | None:
    if use_global_stats or not STATE.training:
        return None
    y, *updated = EAGER.emit_all(
        "BatchNormalization",
        3,
        swapped(EAGER, data, 1, axis),
        *parameters,
        epsilon=eps,
        momentum=momentum,
        training_mode=1,
        unit_scale=int(fix_gamma),
    )
    for running, new in zip(parameters[2:], updated, strict=True):
        running._values = held(new._values, running.dtype, running._device)
    return swapped(EAGER, y, 1, axis)


def _dropout(
    data: Tensor, *, p: float = 0.5, mode: str = "training", axes: Any = ()
) -> Tensor | None:
    if not 0 <= p < 1:
        raise InputError(f"Dropout's rate must be at least 0 and below 1, not {p}.")
    if mode != "always" and not STATE.training:
        return None
    shared = [axis % data.ndim for axis in as_list(axes)]
    shape = [1 if axis in shared else size for axis, size in enumerate(data._shape)]
    kept = np.asarray((RANDOM.random(shape, np.float32) >= p) / (1 - p))
    return EAGER.emit("Mul", data, literal(kept))


def _block_gradient(data: Tensor) -> Tensor:
    return Tensor(data._values, data.dtype)


def _loss(data: Tensor, *, grad_scale: float = 1, normalization: str = "null") -> Tensor:
    """Its gradient is a constant, whatever arrives from above."""
    if normalization not in ("null", "batch"):
        return _refusing(f"MakeLoss with normalization={normalization!r}", data)
    scale = grad_scale / (data._shape[0] if normalization == "batch" else 1)
    return _with_gradient("MakeLoss", data, lambda dy, y, x: (namespace(x).full_like(x, scale),))


def _loss_head(name: str) -> Callable[..., Tensor]:
    """MXNet gives these the gradient of a loss on the label, and not that of their output."""

    def head(*inputs: Tensor, **attributes: Any) -> Tensor:
        translation = find_translation(name)
        assert translation is not None
        return _refusing(name, translation(EAGER, inputs, attributes)[0])

    return head


def _refusing(name: str, y: Tensor) -> Tensor:
    def refuse(*_: Any) -> None:
        raise UnsupportedError(
            f"{name} has no gradient here: in MXNet it has that of a loss of its own. Compute "
            "the loss from its input, with operators such as log_softmax and pick."
        )

    return _with_gradient(name, y, refuse)


def _with_gradient(name: str, x: Tensor, backward: Callable[..., Any]) -> Tensor:
    y = Tensor(x._values, x.dtype)
    if STATE.differentiating:
        operator = Operator(name=name, forward=lambda values: values, backward=backward)
        record(operator, {}, [x], [x._values], [y])
    return y


# Each returns None to leave the call to the usual translation.
OVERRIDES: dict[str, Callable[..., Tensor | None]] = {
    "BatchNorm": _batch_norm,
    "Dropout": _dropout,
    "BlockGrad": _block_gradient,
    "stop_gradient": _block_gradient,
    "MakeLoss": _loss,
    "make_loss": _loss,
    **{name: _loss_head(name) for name in LABELLED},
}
