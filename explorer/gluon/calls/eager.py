"""Running ONNX operators on Tensors at once, by the same rules as the executor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.devices import CPU, device_of
from explorer.formats.floats import FLOAT32, format_of, widest
from explorer.gluon.state import STATE
from explorer.gluon.tensors.base import (
    BaseTensor,
)
from explorer.gluon.tensors.tape import record
from explorer.graph.builder import checked_operator, native_dtype, native_format
from explorer.ops import OPSET
from explorer.ops.calling import OPERATOR_ERRORS, compute, failure


@dataclass(frozen=True)
class Eager:
    """An Emitter that runs each operator as it is given."""

    tensor_type: type[BaseTensor]

    def emit(self, op: str, *inputs: BaseTensor | None, **attributes: Any) -> BaseTensor:
        return self.emit_all(op, 1, *inputs, **attributes)[0]

    def emit_all(
        self, op: str, count: int, *inputs: BaseTensor | None, **attributes: Any
    ) -> list[BaseTensor]:
        operator = checked_operator(op, OPSET, len(inputs), count, attributes)
        given = {slot: x for slot, x in enumerate(inputs) if x is not None}
        unread = (*operator.sizes, *operator.shapes)
        device = device_of(*(x._values for slot, x in given.items() if slot not in unread))
        dtypes = [None if x is None else x.dtype for x in inputs]
        literals = [x is not None and x._literal for x in inputs]
        fmt = native_format(operator, dtypes, [False] * len(inputs), literals)

        arrays = [None if x is None else x._values for x in inputs]
        for slot, x in given.items():
            if fmt and operator.reads_values(slot) and (source := format_of(x.dtype)):
                target = widest((fmt, FLOAT32)) if slot in operator.wide else fmt
                values = device.upload(x._values)
                arrays[slot] = device.convert(values, source, target, saturate=x._literal)
        try:
            results = compute(operator, arrays, attributes, count, device, verify=True, fuse=True)
        except OPERATOR_ERRORS as error:
            block = f" in {STATE.scope.block.name}" if STATE.scope else ""
            raise failure(f"The {op}{block}", arrays, error) from error

        outputs = []
        for index, y in enumerate(results):
            dtype = native_dtype(operator, index, dtypes, attributes, fmt)
            if (target_format := format_of(dtype)) and not operator.moves:
                y = device.round(y, target_format, overwrite=not operator.converts)
            outputs.append(self.tensor_type(y, dtype))
        if STATE.recording:
            record(operator, attributes, inputs, arrays, outputs)
        return outputs

    def constant(self, value: np.ndarray) -> BaseTensor:
        tensor = self.tensor_type(CPU.upload(value), value.dtype)
        tensor._literal = True
        return tensor

    def dtype(self, value: BaseTensor) -> np.dtype[Any]:
        return value.dtype
