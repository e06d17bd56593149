"""Telling class scores from embeddings, so that each output gets the metrics that fit it."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from explorer.formats.floats import format_of
from explorer.graph.graph import Graph, Port
from explorer.graph.roles import roles_of

_SCORE_NAME = re.compile(r"logit|score", re.IGNORECASE)
_EMBEDDING_NAME = re.compile(r"hidden|embed|feature|pooler|present|past_key", re.IGNORECASE)
# What may stand between a classifier and the output, if its other operands are stored.
_AFTER_CLASSIFIER = frozenset(
    "Add Sub Mul Div Cast Resize Upsample BatchNormalization "
    "QuantizeLinear DequantizeLinear ReduceMean ReduceMax GlobalAveragePool GlobalMaxPool".split()
)
# No model gives its logits through these.
_SQUASHING = frozenset(
    "LayerNormalization RMSNormalization LpNormalization Tanh Sigmoid Div "
    "Abs Exp Pow Softplus Sqrt".split()
)
_SUM_TOLERANCE = 1e-3
_AN_INPUT = "", False

LastOperator = tuple[str, bool]


class Kind(enum.Enum):
    LOGITS = enum.auto()
    PROBABILITIES = enum.auto()
    EMBEDDING = enum.auto()  # Any other vectors of floats.
    OTHER = enum.auto()  # Integers, and single values.


@dataclass(frozen=True)
class Description:
    kind: Kind
    axis: int  # Along which its classes or features lie.
    rank: tuple[bool, ...]  # The output with the lowest is likeliest to be the model's answer.
    is_sigmoid: bool


def describe(
    graph: Graph,
    port: Port,
    reference: np.ndarray,
    is_masked: bool,
    operators: Mapping[str, LastOperator],
) -> Description:
    """Return an output's kind and class axis. ``operators`` is from ``last_operators``."""
    last = operators.get(port.tensor, _AN_INPUT)
    axis = _class_axis(graph, port, reference, is_masked)
    kind = _kind_of(graph, port, reference, axis, *last)
    is_shape = port.tensor in roles_of(graph).static
    rank = is_shape, kind is Kind.EMBEDDING, port.tensor in roles_of(graph).before_products
    return Description(kind, axis, rank, last[0] == "Sigmoid")


def _class_axis(graph: Graph, port: Port, y: np.ndarray, is_masked: bool) -> int:
    """Return a final Softmax's axis, or else 1 for an image and the last for a sequence."""
    last = graph.nodes[graph.producers[port.tensor]] if port.tensor in graph.producers else None
    if last and last.op in ("Softmax", "LogSoftmax") and last.opset >= 13 and y.ndim:
        return last.attributes.get("axis", -1) % y.ndim
    is_image = y.ndim > 3 or (y.ndim == 3 and y.shape[2] == 1 and not is_masked)
    return 1 if is_image or (last and last.op.startswith("Conv")) else y.ndim - 1


def _kind_of(
    graph: Graph, port: Port, reference: np.ndarray, axis: int, last: str, is_learned: bool
) -> Kind:
    """Decide by the reference's values, then by the output's name, then by its operators."""
    if not format_of(reference.dtype) or reference.ndim < 2 or reference.shape[axis] < 2:
        return Kind.OTHER
    with np.errstate(all="ignore"):
        sums = reference.sum(axis, dtype=np.float64)
        sums = sums[~np.isnan(sums)]
        if sums.size and not (reference < 0).any() and (abs(sums - 1) < _SUM_TOLERANCE).all():
            return Kind.PROBABILITIES
    if _SCORE_NAME.search(port.name) or port.tensor in roles_of(graph).bans:
        return Kind.LOGITS
    if _EMBEDDING_NAME.search(port.name):
        return Kind.EMBEDDING
    if is_learned or last == "LogSoftmax" or (reference.ndim == 2 and last not in _SQUASHING):
        return Kind.LOGITS
    return Kind.EMBEDDING


def last_operators(graph: Graph) -> dict[str, LastOperator]:
    """Return what last shaped each tensor, and whether that is a product with a weight."""
    varying, found = roles_of(graph).varying, dict[str, LastOperator]()
    for node in graph.nodes:
        operands = node.value_inputs()
        computed = [name for name in operands if name in varying]
        if node.operator.product:
            last = node.op, not varying.issuperset(operands[:2])
        elif node.op == "Mul" and len(set(operands)) == 1:
            last = "Pow", False
        elif len(computed) == 1 and (node.operator.moves or node.op in _AFTER_CLASSIFIER):
            last = found.get(computed[0], _AN_INPUT)
        else:
            last = node.op, False
        found |= dict.fromkeys(node.outputs, last)
    return found
