"""Operators that differ from their translation in training, or in their gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from explorer.devices import namespace
from explorer.errors import InputError, UnsupportedError
from explorer.gluon.mxnet.operators import TRANSLATIONS
from explorer.gluon.mxnet.operators.registry import Builder, as_list
from explorer.gluon.mxnet.symbol import LABELLED
from explorer.gluon.state import RANDOM, STATE
from explorer.gluon.tensors.base import (
    BaseTensor,
    on_device,
)
from explorer.gluon.tensors.tape import record
from explorer.ops import Operator


def _batch_norm(
    g: Builder,
    data: BaseTensor,
    *parameters: BaseTensor,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    axis: int = 1,
    **_: Any,
) -> BaseTensor | None:
    if use_global_stats or not STATE.training:
        return None
    y, *updated = g.emit_all(
        "BatchNormalization",
        3,
        g.swapped(data, 1, axis),
        *parameters,
        epsilon=eps,
        momentum=momentum,
        training_mode=1,
        unit_scale=int(fix_gamma),
    )
    for running, new in zip(parameters[2:], updated, strict=True):
        running._values = on_device(new._values, running.dtype, running._device)
    return g.swapped(y, 1, axis)


def _dropout(
    g: Builder, data: BaseTensor, *, p: float = 0.5, mode: str = "training", axes: Any = ()
) -> BaseTensor | None:
    if not 0 <= p < 1:
        raise InputError(f"Dropout's rate must be at least 0 and below 1, not {p}.")
    if mode != "always" and not STATE.training:
        return None
    shared = [axis % data.ndim for axis in as_list(axes)]
    shape = [1 if axis in shared else size for axis, size in enumerate(data._shape)]
    kept = np.asarray((RANDOM.random(shape, np.float32) >= p) / (1 - p))
    return g.emit("Mul", data, g.constant(kept))


def _block_gradient(g: Builder, data: BaseTensor) -> BaseTensor:
    return data._detached()


def _loss(
    g: Builder, data: BaseTensor, *, grad_scale: float = 1, normalization: str = "null"
) -> BaseTensor:
    """Return ``data`` with a constant gradient, whatever arrives from above."""
    if normalization not in ("null", "batch"):
        return _without_gradient(f"MakeLoss with normalization={normalization!r}", data)
    scale = grad_scale / (data._shape[0] if normalization == "batch" else 1)
    return _with_gradient("MakeLoss", data, lambda dy, y, x: (namespace(x).full_like(x, scale),))


def _loss_head(name: str) -> Callable[..., BaseTensor]:
    """Return an operator that refuses ``backward``: MXNet's has the gradient of a hidden loss."""

    def head(g: Builder, *inputs: BaseTensor, **attributes: Any) -> BaseTensor:
        return _without_gradient(name, TRANSLATIONS[name](g, inputs, attributes)[0])

    return head


def _without_gradient(name: str, y: BaseTensor) -> BaseTensor:
    def refuse(*_: Any) -> None:
        raise UnsupportedError(
            f"{name} has no gradient here: in MXNet it has that of a loss of its own. Compute "
            "the loss from its input, with operators such as log_softmax and pick."
        )

    return _with_gradient(name, y, refuse)


def _with_gradient(name: str, x: BaseTensor, backward: Callable[..., Any]) -> BaseTensor:
    y = x._detached()
    if STATE.recording:
        operator = Operator(name=name, forward=lambda values: values, backward=backward)
        record(operator, {}, [x], [x._values], [y])
    return y


# Each returns None to leave the call to the usual translation.
OVERRIDES: dict[str, Callable[..., BaseTensor | None]] = {
    "BatchNorm": _batch_norm,
    "Dropout": _dropout,
    "BlockGrad": _block_gradient,
    "stop_gradient": _block_gradient,
    "MakeLoss": _loss,
    "make_loss": _loss,
    **{name: _loss_head(name) for name in LABELLED},
}
