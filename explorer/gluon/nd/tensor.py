"""The array that Blocks take and return."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.formats.floats import format_of
from explorer.gluon.calls.dispatch import Dispatcher
from explorer.gluon.calls.subscripts import subscripted
from explorer.gluon.state import STATE
from explorer.gluon.tensors import in_place, tape
from explorer.gluon.tensors.base import BaseTensor, on_device
from explorer.gluon.tensors.context import ContextLike, device_for
from explorer.importers.data.binding import to_numpy


def _method(op: str) -> Callable[..., Any]:
    return lambda self, *arguments, **named: DISPATCHER.call(op, self, *arguments, **named)


def _binary(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Tensor", other: Any) -> Any:
        if isinstance(other, numbers.Real):
            other = float(other)
        elif other is None or isinstance(other, str):
            return NotImplemented
        elif not hasattr(other, "dtype"):
            other = _from_list(other, self.dtype)
        return DISPATCHER.binary(name, *((other, self) if reflected else (self, other)))

    return method


def _from_list(values: Any, beside: np.dtype[Any]) -> "Tensor":
    """Convert a list to the other operand's float dtype. Beside integers, keep its fractions."""
    if format_of(beside):
        return array(values, dtype=beside)
    given = to_numpy(values, "The operand")
    return array(given, dtype=np.float32 if given.dtype.kind == "f" else None)


def _augmented(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: in_place.update(self, lambda: method(self, other), Tensor.astype)


class Tensor(BaseTensor):
    """An array with a dtype, on a device, which autograd and tracing can follow.

    Its memory never changes: assignment gives it new memory, and passes on to the tensor that it
    is a slice of. A slice does not see later changes.
    """

    __array_ufunc__ = None  # So that `ndarray + tensor` is ours to compute.

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def astype(self, dtype: object, copy: bool = True) -> "Tensor":
        return DISPATCHER.call("Cast", self, dtype=dtype)

    def as_in_context(self, context: ContextLike) -> "Tensor":
        moved = self.copy()
        moved._values = on_device(self._values, self.dtype, device_for(context))
        if STATE.tracer and moved._device is not self._device:
            STATE.tracer.replayable = False
        return moved

    as_in_ctx = as_in_context

    def copyto(self, other: "Tensor | ContextLike") -> "Tensor":
        """Return a copy on a device, or overwrite a tensor of the same shape and return it."""
        if not isinstance(other, Tensor):
            return self.as_in_context(other)
        if other._shape != self._shape:
            raise InputError(f"Cannot copy shape {self._shape} to shape {other._shape}.")
        other[...] = self
        return other

    def wait_to_read(self) -> None:
        self._device.synchronize()

    def reshape(self, *sizes: Any, shape: Any = None, reverse: bool = False) -> "Tensor":
        """Reshape as MXNet does: 0 copies a size and -1 infers one; -2, -3 and -4 work too."""
        if shape is None:
            shape = sizes[0] if len(sizes) == 1 and np.ndim(sizes[0]) else sizes
        return DISPATCHER.call("Reshape", self, shape=shape, reverse=reverse)._as_view_of(self, ...)

    def transpose(self, *order: Any, axes: Any = ()) -> "Tensor":
        axes = axes or (order[0] if len(order) == 1 and np.ndim(order[0]) else order)
        return DISPATCHER.call("transpose", self, axes=axes)

    def backward(
        self, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """Compute the gradients of ``sum(self * out_grad)``. The graph is always retained."""
        tape.backward([self], [out_grad])

    copy, detach = _method("identity"), _method("BlockGrad")
    sum, mean, prod = _method("sum"), _method("mean"), _method("prod")
    max, min, norm = _method("max"), _method("min"), _method("norm")
    argmax, argmin = _method("argmax"), _method("argmin")
    abs, sqrt, square = _method("abs"), _method("sqrt"), _method("square")
    exp, log, clip = _method("exp"), _method("log"), _method("clip")
    relu, sigmoid, tanh = _method("relu"), _method("sigmoid"), _method("tanh")
    softmax, log_softmax = _method("softmax"), _method("log_softmax")
    flatten, squeeze, expand_dims = _method("Flatten"), _method("squeeze"), _method("expand_dims")
    swapaxes, split, slice_axis = _method("SwapAxis"), _method("split"), _method("slice_axis")
    broadcast_to, tile, repeat = _method("broadcast_to"), _method("tile"), _method("repeat")
    zeros_like, ones_like = _method("zeros_like"), _method("ones_like")
    reshape_like, broadcast_like = _method("reshape_like"), _method("broadcast_like")
    pick, take, one_hot = _method("pick"), _method("take"), _method("one_hot")
    topk, sort, argsort = _method("topk"), _method("sort"), _method("argsort")
    sign, round, floor, ceil = _method("sign"), _method("round"), _method("floor"), _method("ceil")
    slice, flip, pad = _method("slice"), _method("flip"), _method("Pad")
    log1p, expm1 = _method("log1p"), _method("expm1")

    __neg__, __abs__ = _method("negative"), _method("abs")
    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("multiply")
    __sub__ = _binary("subtract")
    __rsub__ = _binary("subtract", reflected=True)
    __truediv__ = _binary("divide")
    __rtruediv__ = _binary("divide", reflected=True)
    __pow__ = _binary("power")
    __rpow__ = _binary("power", reflected=True)
    __mod__ = _binary("modulo")
    __rmod__ = _binary("modulo", reflected=True)
    __iadd__, __isub__ = _augmented(__add__), _augmented(__sub__)
    __imul__, __itruediv__ = _augmented(__mul__), _augmented(__truediv__)
    __lt__ = _binary("lesser")
    __le__ = _binary("lesser_equal")
    __gt__ = _binary("greater")
    __ge__ = _binary("greater_equal")
    __eq__ = _binary("equal")
    __ne__ = _binary("not_equal")
    __hash__ = object.__hash__
    __setitem__ = in_place.assign

    def __matmul__(self, other: Any) -> Any:
        return DISPATCHER.call("batch_dot" if np.ndim(other) > 2 else "dot", self, other)

    def __getitem__(self, key: Any) -> "Tensor":
        parts = key if isinstance(key, tuple) else (key,)
        is_basic = all(p is ... or isinstance(p, numbers.Integral | slice | None) for p in parts)
        y = subscripted(DISPATCHER.call, self, key)
        return y._as_view_of(self, key) if is_basic else y

    def __len__(self) -> int:
        if not self.ndim:
            raise InputError("A tensor without axes has no length. Read it with asscalar().")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))


DISPATCHER = Dispatcher(Tensor)


def array(source_array: Any, ctx: ContextLike = None, dtype: object = None) -> Tensor:
    """Return a copy of an array as a Tensor.

    An array of NumPy or CuPy keeps its dtype and its device. Lists and numbers become float32.
    """
    return Tensor._from_array(source_array, ctx, dtype)
