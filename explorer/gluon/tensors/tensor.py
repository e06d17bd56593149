"""The array that Blocks take and return."""

import math
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from explorer.devices import CPU, Array, Device, device_of, is_on_gpu
from explorer.errors import InputError
from explorer.formats.floats import format_of
from explorer.gluon.mxnet.operators.registry import parse_dtype
from explorer.gluon.state import STATE
from explorer.gluon.tensors.context import Context, ContextLike, device_for
from explorer.importers.data.binding import to_numpy

if TYPE_CHECKING:
    from explorer.gluon.calls.conversions import Entry
    from explorer.gluon.mxnet.symbol import Edge
    from explorer.gluon.parameters.parameter import Parameter
    from explorer.gluon.symbols.recording import Recording
    from explorer.gluon.tensors.in_place import View
    from explorer.gluon.tensors.tape import Record


class Length(int):
    """A size read from ``shape`` during a trace. It remembers its axis, so a reshape can too."""

    axis: int


def call_operator(name: str, *inputs: Any, **attributes: Any) -> Any:
    # The operators are built on Tensor, so they can only be imported late.
    from explorer.gluon.calls.functional import F

    return getattr(F, name)(*inputs, **attributes)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **attributes: call_operator(
        name, self, *arguments, **attributes
    )


def _binary(tensors: str, scalars: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Tensor", other: Any) -> Any:
        if isinstance(other, numbers.Real):
            return call_operator(scalars, self, scalar=float(other))
        if other is None or isinstance(other, str):
            return NotImplemented
        operands = self, other if hasattr(other, "dtype") else _listed(other, self.dtype)
        return call_operator(f"broadcast_{tensors}", *(operands[::-1] if reflected else operands))

    return method


def _listed(values: Any, beside: np.dtype[Any]) -> "Tensor":
    """A list takes the dtype of a float tensor. Beside integers it must keep its fractions."""
    if format_of(beside):
        return array(values, dtype=beside)
    given = to_numpy(values, "The operand")
    return array(given, dtype=np.float32 if given.dtype.kind == "f" else None)


def _in_place(method: Callable[..., Any]) -> Callable[..., Any]:
    def augmented(self: "Tensor", other: Any) -> Any:
        from explorer.gluon.tensors.in_place import update

        return update(self, lambda: method(self, other))

    return augmented


class Tensor:
    """An array with a dtype, on a device, which autograd and tracing can follow.

    Its memory never changes: assignment gives it new memory, and passes on to the tensor that it
    is a slice of. A slice does not see later changes.
    """

    __array_ufunc__ = None  # So that `ndarray + tensor` is ours to compute.

    _origin: "tuple[Record, int] | None" = None  # What made it, while gradients were recorded.
    _grad: "Tensor | None" = None
    _grad_req = "null"
    _edge: "tuple[Recording, Edge] | None" = None
    _parameter: "Parameter | None" = None  # Whose data it is.
    _weights: "Parameter | None" = None  # Set if it is, or is made only from, parameters.
    _entries: "tuple[Entry, ...]" = ()  # The caller's inputs whose dtype it still has.
    _literal = False
    _untyped = False  # Made in a Block without a dtype, so it takes that of what it meets.
    _view: "View | None" = None  # What it is a slice or a reshape of, for writing through.

    def __init__(self, values: Array, dtype: np.dtype[Any]) -> None:
        self._values = values  # As the device holds them.
        self._dtype = dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        if not (STATE.recording and STATE.recording.depends_on_inputs(self)):
            return self._shape
        STATE.recording.reads_shapes = True
        lengths = tuple(map(Length, self._shape))
        for axis, length in enumerate(lengths):
            length.axis = axis
        return lengths

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def context(self) -> Context:
        return Context(self._device.name)

    ctx = context

    @property
    def grad(self) -> "Tensor | None":
        # Made on demand, so that a net that only predicts does not hold its weights twice.
        if self._grad is None and self._grad_req != "null":
            self._grad = zeros_like(self)
        return self._grad

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def asnumpy(self) -> np.ndarray:
        """Return a copy on the host, in the tensor's own dtype."""
        if STATE.recording:
            STATE.recording.read(self)
        with np.errstate(invalid="ignore"):
            return np.array(self._device.download(self._values), self.dtype, order="C")

    def asscalar(self) -> Any:
        if math.prod(self._shape) != 1:
            raise InputError(f"A tensor of shape {self._shape} is not one value.")
        return self.asnumpy().reshape(())[()]

    def astype(self, dtype: object, copy: bool = True) -> "Tensor":
        return call_operator("Cast", self, dtype=dtype)

    def as_in_context(self, context: ContextLike) -> "Tensor":
        moved = self.copy()
        moved._values = held(self._values, self.dtype, device_for(context))
        if STATE.recording and moved._device is not self._device:
            STATE.recording.replayable = False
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
        """As in MXNet, 0 copies a size and -1 infers one; -2, -3 and -4 work too."""
        if shape is None:
            shape = sizes[0] if len(sizes) == 1 and np.ndim(sizes[0]) else sizes
        return call_operator("Reshape", self, shape=shape, reverse=reverse)._as_view_of(self, ...)

    def transpose(self, *order: Any, axes: Any = ()) -> "Tensor":
        axes = axes or (order[0] if len(order) == 1 and np.ndim(order[0]) else order)
        return call_operator("transpose", self, axes=axes)

    def attach_grad(self, grad_req: str = "write") -> None:
        """Start from here: ``backward`` writes or adds to ``grad``, and goes no further back."""
        if grad_req not in ("write", "add", "null"):
            raise InputError(f"grad_req must be 'write', 'add' or 'null', not {grad_req!r}.")
        if grad_req != "null" and format_of(self.dtype) is None:
            raise InputError(f"A tensor of {self.dtype} has no gradient. Convert it with astype.")
        self._origin, self._grad, self._grad_req = None, None, grad_req

    def backward(
        self, out_grad: Any = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """Compute the gradients of ``sum(self * out_grad)``. The graph is always retained."""
        from explorer.gluon.tensors.tape import backward

        backward([self], [out_grad])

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
    __add__ = __radd__ = _binary("add", "_plus_scalar")
    __mul__ = __rmul__ = _binary("mul", "_mul_scalar")
    __sub__ = _binary("sub", "_minus_scalar")
    __rsub__ = _binary("sub", "_rminus_scalar", reflected=True)
    __truediv__ = _binary("div", "_div_scalar")
    __rtruediv__ = _binary("div", "_rdiv_scalar", reflected=True)
    __pow__ = _binary("power", "_power_scalar")
    __rpow__ = _binary("power", "_rpower_scalar", reflected=True)
    __mod__ = _binary("mod", "_mod_scalar")
    __rmod__ = _binary("mod", "_rmod_scalar", reflected=True)
    __iadd__, __isub__ = _in_place(__add__), _in_place(__sub__)
    __imul__, __itruediv__ = _in_place(__mul__), _in_place(__truediv__)
    __lt__ = _binary("lesser", "_lesser_scalar")
    __le__ = _binary("lesser_equal", "_lesser_equal_scalar")
    __gt__ = _binary("greater", "_greater_scalar")
    __ge__ = _binary("greater_equal", "_greater_equal_scalar")
    __eq__ = _binary("equal", "_equal_scalar")
    __ne__ = _binary("not_equal", "_not_equal_scalar")
    __hash__ = object.__hash__

    def __matmul__(self, other: Any) -> Any:
        return call_operator("batch_dot" if np.ndim(other) > 2 else "dot", self, other)

    def __getitem__(self, key: Any) -> "Tensor":
        from explorer.gluon.tensors.subscripts import subscripted

        parts = key if isinstance(key, tuple) else (key,)
        is_basic = all(p is ... or isinstance(p, numbers.Integral | slice | None) for p in parts)
        y = subscripted(self, key)
        return y._as_view_of(self, key) if is_basic else y

    def __setitem__(self, key: Any, value: Any) -> None:
        from explorer.gluon.tensors.in_place import assign

        assign(self, key, value)

    def __len__(self) -> int:
        if not self.ndim:
            raise InputError("A tensor without axes has no length. Read it with asscalar().")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.asnumpy(), dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is no view, and belongs to no trace."""
        return vars(self) | {"_view": None, "_edge": None}

    def __repr__(self) -> str:
        values = self._device.download(self._values)
        return f"{values}\n<Tensor {'x'.join(map(str, self._shape))} {self.dtype} @{self.context}>"

    @property
    def _shape(self) -> tuple[int, ...]:
        if self._values is None:
            assert self._parameter is not None
            raise self._parameter._not_ready()
        return tuple(self._values.shape)

    @property
    def _device(self) -> Device:
        return device_of(self._values)

    def _as_view_of(self, source: "Tensor", key: Any) -> "Tensor":
        root, steps = source._view or (weakref.ref(source), ())
        self._view = root, (*steps, (key, self._shape))
        return self


def held(values: Array, dtype: np.dtype[Any], device: Device) -> Array:
    """Return values that are already of ``dtype`` as ``device`` holds them."""
    if device_of(values) is not device:
        values = device_of(values).download(values)
    values = device.upload(values)
    return device.hold(values, fmt) if (fmt := format_of(dtype)) else values


def zeros_like(like: Tensor) -> Tensor:
    return Tensor(like._device.xp.zeros(like._shape, like._values.dtype), like.dtype)


def array(source_array: Any, ctx: ContextLike = None, dtype: object = None) -> Tensor:
    """Return a copy of an array as a Tensor.

    An array of NumPy or CuPy keeps its dtype and its device. Lists and numbers become float32.
    """
    if isinstance(source_array, Tensor):
        if STATE.recording and (source_array._edge or source_array._weights):
            STATE.recording.read(source_array)
        values, own = source_array._values, source_array.dtype
    else:
        values = source_array if is_on_gpu(source_array) else to_numpy(source_array, "The data")
        own = values.dtype
    if dtype is None:
        dtype = own if hasattr(source_array, "dtype") else np.float32
    target, source = parse_dtype(dtype), device_of(values)
    if fmt := format_of(target):
        values = source.round(values.copy() if format_of(own) else values.astype(np.float64), fmt)
    else:
        values = source.widen(values).astype(target)
    return Tensor(held(values, target, device_for(ctx, source)), target)


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else array(value)


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or is_on_gpu(value)


def literal(values: np.ndarray) -> Tensor:
    tensor = Tensor(CPU.upload(values), values.dtype)
    tensor._literal = True
    return tensor
