"""A tensor's values, and what autograd, tracing and dtype checks note about them."""

import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from explorer.devices import Array, Device, device_of, is_on_gpu
from explorer.errors import InputError
from explorer.formats.floats import FloatFormat, format_of
from explorer.gluon.mxnet.operators.registry import parse_dtype
from explorer.gluon.mxnet.symbol import Edge
from explorer.gluon.state import STATE, TraceHooks
from explorer.gluon.tensors.context import Context, ContextLike, device_for
from explorer.importers.data.binding import to_numpy
from explorer.ops import Operator


class Length(int):
    """A size read from ``shape`` during a trace. It remembers its axis, so a reshape can too."""

    axis: int


@dataclass(eq=False)
class InputCheck:
    """One of the caller's inputs, whose dtype the first layer with a dtype of its own checks."""

    position: int
    accepted: bool = False


class Owner(Protocol):
    """The Parameter that a tensor belongs to, as operators see it."""

    name: str
    _follows_plan: bool

    def _finish(self, shape: tuple[int, ...] | None = None) -> None: ...
    def _not_ready(self) -> Exception: ...


@dataclass(frozen=True, eq=False)
class Record:
    """One operator's call on the autograd tape."""

    time: int
    operator: Operator
    attributes: Mapping[str, Any]
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    formats: Sequence[FloatFormat | None]  # Of the outputs.
    sources: Mapping[int, "Source"]  # Where each input's gradient goes.


class BaseTensor:
    """A Tensor without its operators, which are built on this class.

    Code at this level makes each new tensor of the class of one that it was given.
    """

    _origin: tuple[Record, int] | None = None  # What made it, while gradients were recorded.
    _grad: Self | None = None
    _grad_req = "null"
    _edge: tuple[TraceHooks, Edge] | None = None  # Its place in a traced symbol.
    _parameter: Owner | None = None  # Whose data it is.
    _weights: Owner | None = None  # Set if it is, or is made only from, parameters.
    _checks: tuple[InputCheck, ...] = ()  # The caller's inputs whose dtype it still has.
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
        if not (STATE.tracer and STATE.tracer.depends_on_inputs(self)):
            return self._shape
        STATE.tracer.reads_shapes = True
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
    def grad(self) -> Self | None:
        # Made on demand, so that a net that only predicts does not hold its weights twice.
        if self._grad is None and self._grad_req != "null":
            self._grad = self._zeros()
        return self._grad

    def asnumpy(self) -> np.ndarray:
        """Return a copy on the host, in the tensor's own dtype."""
        if STATE.tracer:
            STATE.tracer.read(self)
        with np.errstate(invalid="ignore"):
            return np.array(self._device.download(self._values), self.dtype, order="C")

    def asscalar(self) -> Any:
        if math.prod(self._shape) != 1:
            raise InputError(f"A tensor of shape {self._shape} is not one value.")
        return self.asnumpy().reshape(())[()]

    def attach_grad(self, grad_req: str = "write") -> None:
        """Make it a leaf: ``backward`` writes or adds to its ``grad``, and goes no further back."""
        if grad_req not in ("write", "add", "null"):
            raise InputError(f"grad_req must be 'write', 'add' or 'null', not {grad_req!r}.")
        if grad_req != "null" and format_of(self.dtype) is None:
            raise InputError(f"A tensor of {self.dtype} has no gradient. Convert it with astype.")
        self._origin, self._grad, self._grad_req = None, None, grad_req

    def __bool__(self) -> bool:
        return bool(self.asscalar())

    def __float__(self) -> float:
        return float(self.asscalar())

    def __int__(self) -> int:
        return int(self.asscalar())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.asnumpy(), dtype)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the view and the trace out of a copy or a pickle."""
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

    def _as_view_of(self, source: "BaseTensor", key: Any) -> Self:
        root, steps = source._view or (weakref.ref(source), ())
        self._view = root, (*steps, (key, self._shape))
        return self

    def _detached(self) -> Self:
        """Return a tensor of the same values that no tape or trace has seen."""
        return type(self)(self._values, self.dtype)

    def _zeros(self) -> Self:
        return type(self)(self._device.xp.zeros(self._shape, self._values.dtype), self.dtype)

    @classmethod
    def _from_array(cls, source_array: Any, ctx: ContextLike = None, dtype: object = None) -> Self:
        if isinstance(source_array, BaseTensor):
            if STATE.tracer and (source_array._edge or source_array._weights):
                STATE.tracer.read(source_array)
            values, own = source_array._values, source_array.dtype
        else:
            values = source_array if is_on_gpu(source_array) else to_numpy(source_array, "The data")
            own = values.dtype
        if dtype is None:
            dtype = own if hasattr(source_array, "dtype") else np.float32
        target, source = parse_dtype(dtype), device_of(values)
        if fmt := format_of(target):
            values = source.round(
                values.copy() if format_of(own) else values.astype(np.float64), fmt
            )
        else:
            values = source.widen(values).astype(target)
        return cls(on_device(values, target, device_for(ctx, source)), target)


Source = tuple[Record, int] | BaseTensor  # An output of a record, or a tensor with `attach_grad`.
# The tensor, and each subscript with the shape that it gave. Weak, so that a slice of an
# activation does not keep all of it alive.
View = tuple[weakref.ref[BaseTensor], tuple[tuple[Any, tuple[int, ...]], ...]]


def on_device(values: Array, dtype: np.dtype[Any], device: Device) -> Array:
    """Return values that are already of ``dtype`` as ``device`` holds them."""
    if device_of(values) is not device:
        values = device_of(values).download(values)
    values = device.upload(values)
    return device.hold(values, fmt) if (fmt := format_of(dtype)) else values


def is_array(value: object) -> bool:
    return isinstance(value, BaseTensor | np.ndarray) or is_on_gpu(value)
