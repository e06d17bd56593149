"""Calling an MXNet operator on tensors: its arguments, its Casts, its result and its trace."""

import functools
import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from explorer.errors import ExplorerError, InputError, listing
from explorer.gluon.calls.conversions import CASTS, formats_for, integer_casts
from explorer.gluon.calls.deferred import finish_parameters
from explorer.gluon.calls.eager import Eager
from explorer.gluon.calls.overrides import OVERRIDES
from explorer.gluon.calls.rewrites import REWRITES
from explorer.gluon.mxnet.operators import TRANSLATIONS
from explorer.gluon.mxnet.operators.arithmetic import BINARY
from explorer.gluon.mxnet.operators.registry import Builder, parse_dtype
from explorer.gluon.state import STATE
from explorer.gluon.tensors.base import (
    BaseTensor,
    Length,
    is_array,
)
from explorer.ops.calling import OPERATOR_ERRORS


class Dispatcher:
    """Runs MXNet's operators by name, and returns tensors of ``tensor_type``."""

    def __init__(self, tensor_type: type[BaseTensor]) -> None:
        self._type, self._builder = tensor_type, Builder(Eager(tensor_type))

    def call(self, op: str, /, *arguments: Any, name: str | None = None, **named: Any) -> Any:
        """Take arguments as ``mx.nd`` does, and return one tensor or a list of several."""
        translation = TRANSLATIONS[op]
        tensors, keywords = _argument_names(op)
        count = next((i for i, x in enumerate(arguments) if not _is_input(x)), len(arguments))
        given = [*arguments[:count], *(named.pop(key) for key in tensors if key in named)]
        inputs = [self.as_tensor(x) for x in given if x is not None]
        op = translation.name
        if len(arguments) - count > len(keywords):
            raise InputError(
                f"{op} takes tensors and then {listing(keywords) or 'nothing'}, so "
                f"{arguments[count + len(keywords)]!r} has no place."
            )
        named |= zip(keywords, arguments[count:], strict=False)
        ctx = named.pop("ctx", None)
        if "val" in named:
            named["value"] = named.pop("val")
        if not tensors and named.get("dtype") is None:
            named.pop("dtype", None)
        if op == "Reshape" and inputs and np.ndim(named.get("shape", 0)):
            named["shape"] = _copying_lengths(named["shape"], inputs[0], named.get("reverse"))
        attributes = {key: _plain(key, value) for key, value in named.items()}
        if objection := translation.objection(len(inputs), attributes):
            raise InputError(f"Cannot call {objection}.")
        rewrite = REWRITES.get(op)
        y = rewrite(self.call, *inputs, **translation.relevant(attributes)) if rewrite else None
        outputs = self.apply(op, inputs, attributes) if y is None else [self.as_tensor(y)]
        outputs = outputs if ctx is None else [y.as_in_context(ctx) for y in outputs]
        return outputs[0] if len(outputs) == 1 else outputs

    def binary(self, name: str, lhs: Any, rhs: Any) -> Any:
        """Call one of ``BINARY``, in the variant for its kinds of operand."""
        tensors, right, left = BINARY[name]
        if isinstance(rhs, numbers.Real):
            return self.call(right, lhs, scalar=rhs)
        if isinstance(lhs, numbers.Real):
            return self.call(left, rhs, scalar=lhs)
        return self.call(tensors, lhs, rhs)

    def apply(
        self, op: str, inputs: Sequence[BaseTensor], attributes: Mapping[str, Any]
    ) -> list[Any]:
        """Run one MXNet operator, with a Cast before it for each input of another format."""
        translation = TRANSLATIONS[op]
        attributes = translation.relevant(attributes)
        try:
            finish_parameters(translation.name, inputs, attributes)
            inputs = self._cast(inputs, integer_casts(translation, inputs, attributes))
            inputs = self._cast(inputs, formats_for(translation, inputs, attributes))
            override = OVERRIDES.get(translation.name)
            special = override(self._builder, *inputs, **attributes) if override else None
            outputs = (
                translation(self._builder, inputs, attributes) if special is None else [special]
            )
        except ExplorerError:
            raise
        except OPERATOR_ERRORS as error:
            raise InputError(f"{op} cannot take the arguments {attributes}: {error}.") from error

        checks = {check: None for x in inputs for check in x._checks if not check.accepted}
        for y in outputs:
            y._literal = False
            y._untyped = (
                bool(STATE.scope) and "dtype" not in attributes and all(x._untyped for x in inputs)
            )
            if translation.name not in CASTS:
                y._checks = (
                    tuple(checks) if any(x.dtype == y.dtype and x._checks for x in inputs) else ()
                )
                y._weights = (
                    inputs[0]._weights if inputs and all(x._weights for x in inputs) else None
                )
        if STATE.tracer:
            if translation.name == "Embedding":
                attributes["dtype"] = outputs[0].dtype.name
            STATE.tracer.add(op, attributes, inputs, outputs)
        return outputs

    def as_tensor(self, value: Any) -> Any:
        return value if isinstance(value, BaseTensor) else self._type._from_array(value)

    def _cast(self, inputs: Sequence[BaseTensor], dtypes: Mapping[int, object]) -> list[BaseTensor]:
        return [self.call("Cast", x, dtypes[i]) if i in dtypes else x for i, x in enumerate(inputs)]


@functools.cache
def _argument_names(op: str) -> tuple[list[str], list[str]]:
    """Return the names of an operator's inputs and of its attributes, in ``mx.nd``'s order."""
    parameters = TRANSLATIONS[op].signature.parameters
    keywords = [name for name, p in parameters.items() if p.kind is inspect.Parameter.KEYWORD_ONLY]
    tensors = [name for name in parameters if name not in keywords]
    if not tensors:
        keywords.insert(keywords.index("dtype"), "ctx")
    return tensors, keywords


def _is_input(argument: object) -> bool:
    return argument is None or is_array(argument)


def _copying_lengths(shape: Sequence[int], data: BaseTensor, reverse: object) -> list[int]:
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
