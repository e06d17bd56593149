"""What ONNX's schemas allow of an operator at each opset."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from explorer.importers.onnx.tensors import CODES
from explorer.ops import OPSET, find_operator

Dtype = np.dtype[Any]
NEWEST = min(OPSET, onnx.defs.onnx_opset_version())
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


class Inexpressible(Exception):
    """No opset can express a node. The message names the operator and what it lacks."""


class NeedsOpset(Exception):
    def __init__(self, opset: int) -> None:
        self.opset = opset


@functools.cache
def schema_of(op: str, opset: int = NEWEST) -> Any:
    """Return an operator's schema, or None if the opset lacks it or has deprecated it."""
    schema = onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None
    return None if schema is None or schema.deprecated else schema


@functools.cache
def type_parameter(op: str, slot: int) -> str:
    """Return an input's type parameter. Inputs that share one must have the same type."""
    inputs = schema_of(op).inputs
    return str(inputs[min(slot, len(inputs) - 1)].type_str)


@functools.cache
def makes_sequence(op: str) -> bool:
    return all(name.startswith("seq") for name in schema_of(op).outputs[0].types)


@functools.cache
def allows(op: str, slot: int, dtype: Dtype, opset: int = NEWEST, *, output: bool = False) -> bool:
    """Whether an input or an output may be a tensor of ``dtype``, or a sequence of them."""
    schema = schema_of(op, opset)
    formals = schema.outputs if output else schema.inputs
    name = onnx.TensorProto.DataType.Name(CODES[dtype]).lower()
    types = formals[min(slot, len(formals) - 1)].types
    return f"tensor({name})" in types or f"seq(tensor({name}))" in types


def misfit(
    op: str,
    opset: int,
    inputs: Sequence[Dtype | None],
    outputs: Sequence[Dtype],
    attributes: Mapping[str, Any],
) -> str | None:
    """Say why a node cannot be written at an opset, if it cannot."""
    schema = schema_of(op, opset)
    if schema is None:
        return op
    if len(inputs) > schema.max_input or len(outputs) > schema.max_output:
        return f"{op} with {len(inputs)} inputs and {len(outputs)} outputs"
    for formal, dtype in zip(schema.inputs, (*inputs, *[None] * schema.min_input), strict=False):
        if dtype is None and formal.option != _OPTIONAL and op != "Loop":
            return f"{op} without {formal.name}"
    for is_output, dtypes in ((False, inputs), (True, outputs)):
        for slot, dtype in enumerate(dtypes):
            if dtype is not None and not allows(op, slot, dtype, opset, output=is_output):
                return f"{op} in {dtype}"
    for name, value in attributes.items():
        if name not in schema.attributes and not _is_default(op, name, value):
            return f"{op} with {name}"
    return None


def has_modern_meaning(op: str, opset: int) -> bool:
    """Whether an operator means at this opset what it means at the newest."""
    return find_operator(op, opset) is find_operator(op)


def attribute_protos(op: str, opset: int, given: Mapping[str, Any]) -> list[onnx.AttributeProto]:
    """Encode the attributes that the opset has. ``misfit`` found the others to be defaults."""
    formals, kinds = schema_of(op, opset).attributes, onnx.AttributeProto
    protos = []
    for name, value in given.items():
        if name in formals:
            kind = formals[name].type.value
            if kind == kinds.TENSOR:
                value = onnx.numpy_helper.from_array(value)
            elif kind in (kinds.FLOAT, kinds.INT):
                value = float(value) if kind == kinds.FLOAT else int(value)
            elif kind in (kinds.FLOATS, kinds.INTS):
                value = list(map(float if kind == kinds.FLOATS else int, value))
            protos.append(onnx.helper.make_attribute(name, value, attr_type=kind))
    return protos


def _is_default(op: str, name: str, value: Any) -> bool:
    formal = schema_of(op).attributes.get(name)
    if formal is None or not formal.default_value.type:
        return name == "dilations" and set(value) <= {1}
    default = onnx.helper.get_attribute_value(formal.default_value)
    return bool(value == (default.decode() if isinstance(default, bytes) else default))
