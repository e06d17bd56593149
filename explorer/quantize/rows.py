"""A weight as matrices of (groups, outputs, inputs), and its data as rows that meet them."""

import math

import numpy as np

from explorer.devices import Array, namespace
from explorer.formats.balance import Balance
from explorer.graph.graph import Node
from explorer.graph.weight_uses import Use
from explorer.ops.convolution import window_of

Shape = tuple[int, ...]


def matrix_shape(use: Use, shape: Shape) -> tuple[int, int, int]:
    own, others = shape[0] // use.groups, math.prod(shape[1:])
    return (use.groups, others, own) if use.summed_first else (use.groups, own, others)


def as_matrices(use: Use, weight: Array) -> Array:
    matrices = weight.reshape(use.groups, len(weight) // use.groups, -1)
    return matrices.swapaxes(1, 2) if use.summed_first else matrices


def as_weight(use: Use, matrices: Array, shape: Shape) -> Array:
    matrices = matrices.swapaxes(1, 2) if use.summed_first else matrices
    return namespace(matrices).ascontiguousarray(matrices).reshape(shape)


def weight_balance(use: Use, factors: np.ndarray) -> Balance:
    return Balance.of(factors, 0) if use.summed_first else Balance.of(factors, 1, use.groups)


def input_rows(use: Use, node: Node, weight: np.ndarray, x: Array) -> Array:
    """Return an activation as (groups, rows, inputs): a row for each token or window."""
    if node.op == "Conv":
        return _channels_last(window_of(node.op, x, weight, node.attributes).unfold(x), 1, use)
    return _channels_last(x, use.axis, use)


def gradient_rows(use: Use, node: Node, weight: np.ndarray, x: Array, dy: Array) -> Array:
    """Return an output's gradient as (groups, rows, outputs), row for row with the input's."""
    if node.op == "ConvTranspose":
        return _channels_last(window_of(node.op, x, weight, node.attributes).unfold(dy), 1, use)
    return _channels_last(dy, use.output_axis, use)


def _channels_last(x: Array, axis: int, use: Use) -> Array:
    x = namespace(x).moveaxis(x, max(axis, -x.ndim), -1)
    return x.reshape(-1, use.groups, x.shape[-1] // use.groups).swapaxes(0, 1)
