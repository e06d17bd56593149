"""What an MXNet operator does with each input, found by translating it on its own."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.formats.floats import FLOAT32, FloatFormat, widest
from explorer.gluon.mxnet.operators import Builder, Translation
from explorer.graph.builder import GraphBuilder
from explorer.graph.roles import roles_of


@dataclass(frozen=True)
class Usage:
    layer: str | None  # The type by which its layer is named, or None if it makes none.
    data: tuple[int, ...]  # The inputs that MXNet needs in one float dtype. Indices are not.
    wide: tuple[int, ...]  # Those of them that are at least float32.
    outputs: tuple[np.dtype[Any], ...]

    def formats(self, fmt: FloatFormat) -> dict[int, FloatFormat]:
        """Return the format of each data input, when the operator computes in ``fmt``."""
        return {slot: widest((fmt, FLOAT32)) if slot in self.wide else fmt for slot in self.data}


def usage_of(
    translation: Translation,
    attributes: Mapping[str, Any],
    dtypes: Sequence[np.dtype[Any]],
    are_parameters: Sequence[bool],
) -> Usage:
    frozen = tuple((key, tuple(v) if isinstance(v, list) else v) for key, v in attributes.items())
    return _usage(translation, frozen, tuple(dtypes), tuple(are_parameters))


@functools.lru_cache(maxsize=4096)
def _usage(
    translation: Translation,
    attributes: tuple[tuple[str, Any], ...],
    dtypes: tuple[np.dtype[Any], ...],
    are_parameters: tuple[bool, ...],
) -> Usage:
    builder = GraphBuilder()
    inputs = [
        builder.weight(str(slot), np.empty((0, 0), dtype))
        if are_parameters[slot]
        else builder.input(str(slot), dtype)
        for slot, dtype in enumerate(dtypes)
    ]
    outputs = translation(Builder(builder), inputs, dict(attributes))
    graph = builder.build({name: name for name in outputs})
    floats = roles_of(graph).floats
    data, wide = floats.intersection(port.tensor for port in graph.outputs), set()
    for node in reversed(graph.nodes):
        if node.layer is not None or data.intersection(node.outputs):
            data |= floats.intersection(node.value_inputs())
            wide |= {node.inputs[slot] for slot in node.operator.wide}
    return Usage(
        layer=next((node.op for node in graph.nodes if node.layer is not None), None),
        data=tuple(slot for slot, name in enumerate(inputs) if name in data),
        wide=tuple(slot for slot, name in enumerate(inputs) if name in wide),
        outputs=tuple(map(builder.dtype, outputs)),
    )
