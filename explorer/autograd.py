"""Recording operators for ``backward``, and training mode."""

import contextlib
from typing import Any

from explorer.errors import InputError, UnsupportedError
from explorer.gluon.state import STATE
from explorer.gluon.tensors import tape

__all__ = [
    "backward",
    "grad",
    "is_recording",
    "is_training",
    "pause",
    "predict_mode",
    "record",
    "train_mode",
]

_Mode = contextlib.AbstractContextManager[None]


def record(train_mode: bool = True) -> _Mode:
    """Record operators. In training, BatchNorm uses the batch's statistics and Dropout drops."""
    return STATE.using(recording=True, training=train_mode)


def pause(train_mode: bool = False) -> _Mode:
    return STATE.using(recording=False, training=train_mode)


def train_mode() -> _Mode:
    return STATE.using(training=True)


def predict_mode() -> _Mode:
    return STATE.using(training=False)


def is_recording() -> bool:
    return STATE.recording


def is_training() -> bool:
    return STATE.training


def backward(
    heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """``Tensor.backward`` for one head or a list of them."""
    tape.backward(*_paired(heads, head_grads))


def grad(
    heads: Any,
    variables: Any,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> Any:
    """Return the gradient for one attached tensor or a list of them, without writing ``grad``."""
    if create_graph:
        raise UnsupportedError("There are no gradients of gradients. Leave out create_graph.")
    if isinstance(variables, list | tuple):
        return tape.gradients(*_paired(heads, head_grads), variables)
    return tape.gradients(*_paired(heads, head_grads), [variables])[0]


def _paired(heads: Any, head_grads: Any) -> tuple[Any, Any]:
    if not isinstance(heads, list | tuple):
        heads = [heads]
    if not isinstance(head_grads, list | tuple):
        head_grads = [None] * len(heads) if head_grads is None else [head_grads]
    if len(head_grads) != len(heads):
        raise InputError(f"There are {len(head_grads)} head gradients for {len(heads)} heads.")
    return heads, head_grads
