"""MXNet's operators on Tensors: the ``F`` of ``hybrid_forward``, and ``explorer.nd``."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from explorer.errors import ExplorerError, InputError, UnsupportedError, listing
from explorer.gluon.calls import nd_extras
from explorer.gluon.calls.conversions import CASTS, formats_for
from explorer.gluon.calls.deferred import finish_parameters
from explorer.gluon.calls.eager import EAGER
from explorer.gluon.calls.integers import integer_casts
from explorer.gluon.calls.rewrites import REWRITES
from explorer.gluon.calls.training import OVERRIDES
from explorer.gluon.mxnet.operators import Translation, find_translation
from explorer.gluon.mxnet.operators.registry import parse_dtype, translation_names
from explorer.gluon.state import STATE
from explorer.gluon.tensors.tensor import Length, Tensor, array, as_tensor, is_array
from explorer.ops.calling import OPERATOR_ERRORS

# Functions of two operands, either of which may be a number.
_ON_SCALARS_TOO = {
    "add": ("broadcast_add", "_plus_scalar", "_plus_scalar"),
    "subtract": ("broadcast_sub", "_minus_scalar", "_rminus_scalar"),
    "multiply": ("broadcast_mul", "_mul_scalar", "_mul_scalar"),
    "divide": ("broadcast_div", "_div_scalar", "_rdiv_scalar"),
    "power": ("broadcast_power", "_power_scalar", "_rpower_scalar"),
    "maximum": ("broadcast_maximum", "_maximum_scalar", "_maximum_scalar"),
    "minimum": ("broadcast_minimum", "_minimum_scalar", "_minimum_scalar"),
    "modulo": ("broadcast_mod", "_mod_scalar", "_rmod_scalar"),
    **{
        name: (f"broadcast_{name}", f"_{name}_scalar", f"_{mirror}_scalar")
        for name, mirror in {
            "equal": "equal",
            "not_equal": "not_equal",
            "greater": "lesser",
            "greater_equal": "lesser_equal",
            "lesser": "greater",
            "lesser_equal": "greater_equal",
            "logical_and": "logical_and",
            "logical_or": "logical_or",
            "logical_xor": "logical_xor",
        }.items()
    },
}


class UnknownOperatorError(UnsupportedError, AttributeError):
    pass


def apply(op: str, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    """Run one MXNet operator, with a Cast before it for each input of another format."""
    translation = find_translation(op)
    assert translation is not None
    attributes = translation.relevant(attributes)
    try:
        finish_parameters(translation.name, inputs, attributes)
        inputs = _cast(inputs, integer_casts(translation, inputs, attributes))
        inputs = _cast(inputs, formats_for(translation, inputs, attributes))
        override = OVERRIDES.get(translation.name)
        special = override(*inputs, **attributes) if override else None
        outputs = translation(EAGER, inputs, attributes) if special is None else [special]
    except ExplorerError:
        raise
    except OPERATOR_ERRORS as error:
        raise InputError(f"{op} cannot take the arguments {attributes}: {error}.") from error

    entries = {entry: None for x in inputs for entry in x._entries if not entry.accepted}
    for y in outputs:
        y._literal = False
        y._untyped = (
            bool(STATE.scope) and "dtype" not in attributes and all(x._untyped for x in inputs)
        )
        if translation.name not in CASTS:
            y._entries = (
                tuple(entries) if any(x.dtype == y.dtype and x._entries for x in inputs) else ()
            )
            y._weights = inputs[0]._weights if inputs and all(x._weights for x in inputs) else None
    if STATE.recording:
        if translation.name == "Embedding":
            attributes["dtype"] = outputs[0].dtype.name
        STATE.recording.add(op, attributes, inputs, outputs)
    return outputs


def _cast(inputs: Sequence[Tensor], dtypes: Mapping[int, object]) -> list[Tensor]:
    return [x.astype(dtypes[slot]) if slot in dtypes else x for slot, x in enumerate(inputs)]


class Namespace:
    """Each attribute is the MXNet operator of that name. One with several outputs gives a list."""

    array = staticmethod(array)
    save, load = staticmethod(nd_extras.save), staticmethod(nd_extras.load)
    waitall = staticmethod(nd_extras.waitall)
    random = nd_extras.random
    NDArray = Tensor

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        if name in ("contrib", "linalg") and not self._prefix:
            return Namespace(f"_{name}_")
        if name in _ON_SCALARS_TOO:
            return functools.partial(_on_scalars_too, *_ON_SCALARS_TOO[name])
        translation = find_translation(self._prefix + name)
        if translation is None:
            raise UnknownOperatorError(
                f"There is no operator {name!r}. docs/mxnet.md lists those that there are."
            )
        return _function(translation)

    def __dir__(self) -> list[str]:
        return [name for name in translation_names() if not name.startswith("_")]


F = Namespace()


def _on_scalars_too(tensors: str, right: str, left: str, lhs: Any, rhs: Any) -> Any:
    if isinstance(rhs, numbers.Real):
        return getattr(F, right)(lhs, scalar=rhs)
    if isinstance(lhs, numbers.Real):
        return getattr(F, left)(rhs, scalar=lhs)
    return getattr(F, tensors)(lhs, rhs)


@functools.cache
def _function(translation: Translation) -> Callable[..., Any]:
    parameters = translation.signature.parameters
    keywords = [name for name, p in parameters.items() if p.kind is inspect.Parameter.KEYWORD_ONLY]
    tensors = [name for name in parameters if name not in keywords]

    if not tensors:
        keywords.insert(keywords.index("dtype"), "ctx")

    def call(*arguments: Any, name: str | None = None, **named: Any) -> Any:
        count = next((i for i, x in enumerate(arguments) if not _is_input(x)), len(arguments))
        given = [*arguments[:count], *(named.pop(key) for key in tensors if key in named)]
        inputs = [as_tensor(x) for x in given if x is not None]
        if len(arguments) - count > len(keywords):
            raise InputError(
                f"{translation.name} takes tensors and then {listing(keywords) or 'nothing'}, so "
                f"{arguments[count + len(keywords)]!r} has no place."
            )
        named |= zip(keywords, arguments[count:], strict=False)
        ctx = named.pop("ctx", None)
        if "val" in named:
            named["value"] = named.pop("val")
        if not tensors and named.get("dtype") is None:
            named.pop("dtype", None)
        if translation.name == "Reshape" and inputs and np.ndim(named.get("shape", 0)):
            named["shape"] = _copying_lengths(named["shape"], inputs[0], named.get("reverse"))
        attributes = {key: _plain(key, value) for key, value in named.items()}
        if objection := translation.objection(len(inputs), attributes):
            raise InputError(f"Cannot call {objection}.")
        rewrite = REWRITES.get(translation.name)
        rewritten = rewrite(*inputs, **translation.relevant(attributes)) if rewrite else None
        outputs = apply(translation.name, inputs, attributes) if rewritten is None else [rewritten]
        outputs = outputs if ctx is None else [y.as_in_context(ctx) for y in outputs]
        return outputs[0] if len(outputs) == 1 else outputs

    call.__name__ = translation.name
    return call


def _is_input(argument: object) -> bool:
    return argument is None or is_array(argument)


def _copying_lengths(shape: Sequence[int], data: Tensor, reverse: object) -> list[int]:
    """Write ``x.reshape(x.shape[0], -1)`` as ``(0, -1)``, which holds for any batch."""
    plain = not reverse and min(shape, default=0) >= -1
    return [
        0
        if plain
        and isinstance(size, Length)
        and size.axis == axis
        and (size,) == data._shape[axis : axis + 1]
        else size
        for axis, size in enumerate(shape)
    ]


def _plain(key: str, value: Any) -> Any:
    """Return an attribute as a symbol file can hold it."""
    if key == "dtype" and value is not None:
        return parse_dtype(value).name
    if isinstance(value, list | tuple):
        return tuple(_plain("", item) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    return int(value) if isinstance(value, Length) else value
