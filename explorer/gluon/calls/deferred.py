"""Finishing a parameter's initialisation from the first data that meets it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from explorer.errors import InputError
from explorer.gluon.mxnet.operators.registry import as_list
from explorer.gluon.tensors.base import (
    BaseTensor,
)


def finish_parameters(op: str, inputs: Sequence[BaseTensor], attributes: Mapping[str, Any]) -> None:
    for slot, x in enumerate(inputs):
        if x._values is None and (parameter := x._parameter):
            shapes = _parameter_shapes(op, inputs[0]._shape, attributes) if slot else []
            parameter._finish(shapes[slot - 1] if 0 < slot <= len(shapes) else None)


def _parameter_shapes(
    op: str, data: tuple[int, ...], given: Mapping[str, Any]
) -> list[tuple[int, ...]]:
    """Return the shapes of the inputs that follow the data. 0 leaves a size as it was declared."""
    kernel, groups = as_list(given.get("kernel")), given.get("num_group", 1)
    axis = given.get("axis", -1 if op == "LayerNorm" else 1)
    if kernel and (len(data) != len(kernel) + 2 or data[1] % groups):
        raise InputError(
            f"{op} takes a batch, channels in {groups} groups and {len(kernel)} more axes, but "
            f"the input has shape {data}."
        )
    if op in ("BatchNorm", "LayerNorm", "InstanceNorm") and not -len(data) <= axis < len(data):
        raise InputError(f"{op} has axis {axis}, but the input has shape {data}.")
    match op:
        case "FullyConnected":
            width = math.prod(data[1:]) if given.get("flatten", True) else data[-1]
            return [(given["num_hidden"], width), (given["num_hidden"],)]
        case "Convolution":
            return [(given["num_filter"], data[1] // groups, *kernel), (given["num_filter"],)]
        case "Deconvolution":
            return [(data[1], given["num_filter"] // groups, *kernel), (given["num_filter"],)]
        case "BatchNorm" | "LayerNorm" | "InstanceNorm" | "LeakyReLU" if axis < len(data):
            return [(data[axis],)] * 4
        case "GroupNorm":
            return [(given.get("num_groups", 1),)] * 2
        case "Embedding":
            return [(given["input_dim"], given["output_dim"])]
        case "dot" if not given.get("transpose_a"):
            return [(0, data[-1]) if given.get("transpose_b") else (data[-1], 0)]
    return []
