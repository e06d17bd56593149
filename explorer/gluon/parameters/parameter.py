"""A Block's learned array, with its dtype, its gradient and its deferred shape."""

import warnings
from typing import Any

import numpy as np

from explorer.devices import CPU, Device
from explorer.devices.base import StatsRequest
from explorer.devices.statistics import Statistics
from explorer.errors import DtypeError, ModelError, OptionError, UnsupportedError, listing
from explorer.formats.floats import FloatFormat, format_of, parse_format
from explorer.gluon.mxnet.operators.registry import as_list, parse_dtype
from explorer.gluon.nd.tensor import Tensor, array
from explorer.gluon.parameters.initializers import Initializer, default_for, parse_initializer
from explorer.gluon.tensors.base import on_device
from explorer.gluon.tensors.context import Context, ContextLike, device_for


class Parameter:
    """A Block's array. A size of 0 in ``shape`` is taken from the first input or checkpoint."""

    _at_least_float32 = False  # BatchNorm's, when their Block is cast.
    _path = ""  # Its structural name, as last seen.
    _follows_plan = False  # Whether a Plan was the last to set its dtype.

    def __init__(
        self,
        name: str = "weight",
        grad_req: str = "write",
        shape: Any = None,
        dtype: object = np.float32,
        lr_mult: float = 1.0,
        wd_mult: float = 1.0,
        init: object = None,
        allow_deferred_init: bool = False,
        differentiable: bool = True,
        stype: str = "default",
        grad_stype: str = "default",
        **unknown: Any,
    ) -> None:
        if unknown:
            raise OptionError(f"Parameter has no option {listing(unknown)}.")
        if (stype, grad_stype) != ("default", "default"):
            raise UnsupportedError(f"{name} cannot be sparse. Leave out stype and grad_stype.")
        self.name, self.lr_mult, self.wd_mult = name, lr_mult, wd_mult
        self.init = parse_initializer(init)
        self._shape = None if shape is None else tuple(max(int(n), 0) for n in as_list(shape))
        self._allow_deferred_init = allow_deferred_init
        self._initializer: Initializer | None = None  # Set once `initialize` has been called.
        self._device: Device = CPU
        # One Tensor for life, so that a cached graph sees every later value.
        self._tensor = Tensor(None, parse_dtype(dtype))
        self._tensor._parameter = self._tensor._weights = self
        self._differentiable = differentiable and format_of(self.dtype) is not None
        self.grad_req = grad_req

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tensor.dtype

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self._shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        new = tuple(max(int(size), 0) for size in as_list(shape))
        if not self._accepts(new):
            raise ModelError(
                f"{self._label} has shape {self._shape}, so it cannot take shape {new}: a known "
                "size cannot change."
            )
        self._shape = tuple(map(max, self._shape or new, new))

    @property
    def grad_req(self) -> str:
        return self._grad_req

    @grad_req.setter
    def grad_req(self, request: str) -> None:
        if request not in ("write", "add", "null"):
            raise ModelError(f"grad_req must be 'write', 'add' or 'null', not {request!r}.")
        self._grad_req = self._tensor._grad_req = request if self._differentiable else "null"
        if self._grad_req == "null":
            self._tensor._grad = None

    def initialize(
        self,
        init: object = None,
        ctx: ContextLike = None,
        default_init: object = None,
        force_reinit: bool = False,
    ) -> None:
        """Draw its values now, or when its shape is known. Values that it has are kept."""
        chosen = parse_initializer(init) or self.init
        chosen = chosen or default_for(self.name, parse_initializer(default_init))
        if not self._shape_is_known and not self._allow_deferred_init:
            raise ModelError(
                f"Cannot initialize {self._label}, whose shape is {self._shape}. Give its sizes, "
                "or allow_deferred_init=True."
            )
        self.reset_ctx(ctx)
        self._initializer = chosen
        if self._shape_is_known and (force_reinit or not self._has_data):
            self._draw()

    def data(self, ctx: ContextLike = None) -> Tensor:
        self._finish()
        elsewhere = device_for(ctx, self._device) is not self._device
        return self._tensor.as_in_context(ctx) if elsewhere else self._tensor

    def grad(self, ctx: ContextLike = None) -> Tensor:
        gradient = self.data().grad
        if gradient is None:
            raise ModelError(f"{self._label} has no gradient, since its grad_req is 'null'.")
        elsewhere = device_for(ctx, self._device) is not self._device
        return gradient.as_in_context(ctx) if elsewhere else gradient

    def set_data(self, data: Any) -> None:
        """Replace its values. An array must have its dtype; a list is converted."""
        if hasattr(data, "dtype"):
            values = array(data)
        elif fmt := format_of(self.dtype):
            values = saturating_cast(array(data, dtype=np.float64), fmt, self._label)
        else:
            values = array(data, dtype=self.dtype)
        if values.dtype != self.dtype:
            raise DtypeError(
                f"{self._label} is {self.dtype}, but the data is {values.dtype}. Call "
                f"cast('{values.dtype}') on it first, or pass data.astype('{self.dtype}')."
            )
        self.shape = values._shape
        self._tensor._values = on_device(values._values, self.dtype, self._device)

    def cast(self, dtype: object) -> None:
        """Convert its data and its gradient. A value beyond the range saturates, with a warning."""
        fmt = parse_format(dtype)
        if format_of(self.dtype) is None:
            return
        # Converted before anything changes, in case the warning is an error.
        labels = self._label, f"the gradient of {self._label}"
        converted = [
            saturating_cast(t, fmt, label) for t, label in zip(self._tensors, labels, strict=False)
        ]
        for tensor, new in zip(self._tensors, converted, strict=True):
            tensor._values, tensor._dtype = new._values, fmt.dtype
        self._tensor._dtype, self._follows_plan = fmt.dtype, False

    def zero_grad(self) -> None:
        if self._tensor._grad is not None:
            self._tensor._grad._values = self._tensor._zeros()._values

    def reset_ctx(self, ctx: ContextLike) -> None:
        self._device = device_for(ctx, self._device)
        for tensor in self._tensors:
            tensor._values = on_device(tensor._values, self.dtype, self._device)

    def list_ctx(self) -> list[Context]:
        return [Context(self._device.name)]

    def list_data(self) -> list[Tensor]:
        return [self.data()]

    def list_grad(self) -> list[Tensor]:
        return [self.grad()]

    def __repr__(self) -> str:
        return f"Parameter {self.name} (shape={self._shape}, dtype={self.dtype})"

    @property
    def _label(self) -> str:
        """Both of its names, for messages."""
        return self.name if self._path in ("", self.name) else f"{self._path} ({self.name})"

    @property
    def _has_data(self) -> bool:
        return self._tensor._values is not None

    @property
    def _is_deferred(self) -> bool:
        return self._initializer is not None and not self._has_data

    @property
    def _shape_is_known(self) -> bool:
        return self._has_data or (self._shape is not None and all(self._shape))

    @property
    def _tensors(self) -> list[Tensor]:
        both = (self._tensor, self._tensor._grad)
        return [tensor for tensor in both if tensor is not None and tensor._values is not None]

    def _accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether it can take a shape, where 0 on either side stands for any size."""
        own = shape if self._shape is None else self._shape
        sizes = zip(own, shape, strict=False)
        return len(own) == len(shape) and all(a == b or 0 in (a, b) for a, b in sizes)

    def _finish(self, shape: tuple[int, ...] | None = None) -> None:
        """Draw values that were deferred, now that data has shown ``shape``. Raise without any."""
        if self._is_deferred and shape is not None:
            self.shape = shape
        if self._is_deferred and self._shape_is_known:
            self._draw()
        if not self._has_data:
            raise self._not_ready()

    def _not_ready(self) -> ModelError:
        if self._is_deferred:
            return ModelError(
                f"{self._label} has shape {self._shape}, which is not known yet. Run one batch "
                "through the Block first, or give the layer its input size."
            )
        return ModelError(f"{self._label} has no values. Call initialize() or load_parameters().")

    def _draw(self) -> None:
        assert self._initializer is not None
        assert self._shape is not None
        self.set_data(array(self._initializer.draw(self._shape), dtype=self.dtype))

    def _replace(self, values: Tensor, ctx: ContextLike) -> None:
        """Take checked values, and their dtype."""
        if values.dtype != self.dtype:
            self._tensor._dtype, self._tensor._grad, self._follows_plan = values.dtype, None, False
        self._shape, self._tensor._values = values._shape, values._values
        self.reset_ctx(ctx)


def saturating_cast(tensor: Tensor, fmt: FloatFormat, label: str) -> Tensor:
    """Convert a tensor, and warn under the name ``label`` if any value saturates."""
    source, device = parse_format(tensor.dtype), tensor._device
    row = device.statistics_table(1)[0]
    values = device.convert(tensor._values, source, fmt, saturate=True, probe=StatsRequest(row))
    found = Statistics.from_row(device.download(row).tolist())
    if found.overflows:
        warnings.warn(
            f"Casting {label} to {fmt} overflows: {found.overflows:,.0f} of its values, up to "
            f"{found.absmax:.6g}, saturate at {fmt.max:.6g}.",
            RuntimeWarning,
            stacklevel=2,
        )
    return Tensor(values, fmt.dtype)
