"""The table of translations, and the Builder that they emit through."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from explorer.errors import UnsupportedError
from explorer.formats.floats import format_of, parse_format
from explorer.graph.builder import Emitter
from explorer.ops.helpers import ONNX_CODES
from explorer.ops.registry import call_objection

Value = Any  # A tensor as the Emitter knows it: a name in a graph, or a Tensor.
Function = TypeVar("Function", bound=Callable[..., Any])
END = 2**62  # Past the end of any axis.

# They tune training, memory or kernels, and change no value in inference.
_WITHOUT_EFFECT = frozenset(
    "workspace cudnn_tune cudnn_off lr_mult wd_mult ctx_group ctx mirror_stage force_mirroring "
    "num_args sparse_grad grad_scale ignore_label use_ignore normalization out_grad smooth_alpha "
    "valid_thresh key ndev forward_stype".split()
)


class Builder:
    """An Emitter, with the small graphs that many translations need."""

    def __init__(self, emitter: Emitter) -> None:
        self.emit, self.emit_all = emitter.emit, emitter.emit_all
        self.constant, self.dtype = emitter.constant, emitter.dtype

    def integers(self, *values: int) -> Value:
        return self.constant(np.array(values, np.int64))

    def scalar(self, value: float, like: Value) -> Value:
        """Return a literal. A float is kept in float64, and rounded by whichever layer reads it."""
        dtype = self.dtype(like)
        return self.constant(
            np.array(float(value)).astype(np.float64 if format_of(dtype) else dtype)
        )

    def size_of(self, x: Value, axis: int) -> Value:
        """Return the length of an axis, as a vector of one."""
        return self.emit("Gather", self.emit("Shape", x), self.integers(axis))

    def integer(self, value: int) -> Value:
        return self.constant(np.array(value, np.int64))

    def shape_from(self, *parts: Value | int) -> Value:
        """Join lengths, which are numbers or vectors, into a shape."""
        if all(isinstance(part, int) for part in parts):
            return self.integers(*parts)
        vectors = [self.integers(part) if isinstance(part, int) else part for part in parts]
        return self.emit("Concat", *vectors, axis=0)

    def with_sizes(self, shape: Value, axes: Sequence[int], sizes: Value) -> Value:
        """Return a shape with the lengths of some axes replaced."""
        return self.emit("ScatterElements", shape, self.integers(*axes), sizes)

    def ones_for_axes(self, shape: Value) -> Value:
        """Return a shape of the same rank whose lengths are all 1."""
        return self.emit("ConstantOfShape", self.emit("Shape", shape), value=np.ones(1, np.int64))

    def with_an_axis(self, x: Value) -> Value:
        """Turn a scalar into a vector of one, since MXNet has no scalars."""
        return self.emit("Expand", x, self.integers(1))

    def converted(self, x: Value, dtype: object) -> Value:
        return self.emit("Cast", x, to=ONNX_CODES[parse_dtype(dtype)])

    def as_indices(self, x: Value) -> Value:
        """Truncate to int64. MXNet keeps indices in floats."""
        return self.converted(x, np.int64)

    def swapped(self, x: Value, first: int, second: int) -> Value:
        return x if first == second else self.emit("SwapAxes", x, axes=[first, second])


@dataclass(frozen=True)
class Translation:
    """One MXNet operator, as a function that emits ONNX's."""

    name: str  # As MXNet 1.9 writes it in a symbol.
    function: Callable[..., Any]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The function's, without the Builder."""
        parameters = list(inspect.signature(self.function).parameters.values())
        return inspect.Signature(parameters[1:])

    def relevant(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the attributes without those that change no value."""
        return {
            name: value
            for name, value in attributes.items()
            if name in self.signature.parameters
            or not (name in _WITHOUT_EFFECT or name.startswith("__"))
        }

    def objection(self, inputs: int, attributes: Mapping[str, Any]) -> str | None:
        """Say why it cannot take these inputs and attributes, if it cannot."""
        objection = call_objection(self.function, 1 + inputs, tuple(self.relevant(attributes)))
        return objection and f"{self.name} {objection}"

    def __call__(
        self, g: Builder, inputs: Sequence[Value], attributes: Mapping[str, Any]
    ) -> list[Value]:
        outputs = self.function(g, *inputs, **self.relevant(attributes))
        return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


TRANSLATIONS: dict[str, Translation] = {}  # By name, and by each alias.


def translates(name: str, *aliases: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        TRANSLATIONS.update(dict.fromkeys((name, *aliases), Translation(name, function)))
        return function

    return register


def translation_names() -> list[str]:
    return sorted({translation.name for translation in TRANSLATIONS.values()}, key=str.lower)


def refuse(operator: str, **settings: object) -> UnsupportedError:
    described = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return UnsupportedError(f"{operator} with {described}")


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def parse_dtype(dtype: object) -> np.dtype[Any]:
    """Return the dtype for a name or a type: any float format, an integer type, or bool."""
    try:
        parsed = np.dtype(dtype)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        return parse_format(dtype).dtype
    return parsed if parsed in ONNX_CODES else parse_format(dtype).dtype
