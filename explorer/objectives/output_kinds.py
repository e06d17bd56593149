"""Telling class scores from embeddings, so that each output gets the metrics that fit it."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from explorer.devices import Array
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph, Node, Port
from explorer.graph.roles import roles_of

_SCORE_NAME = re.compile(r"logit|score", re.IGNORECASE)
_OTHER_NAME = re.compile(
    "hidden|embed|feature|vector|latent|pooler|present|past_key|"
    "box|coord|forecast|image|pixel|depth|audio|wave",
    re.IGNORECASE,
)
# What may stand between a classifier and the output, if its other operands are stored.
_AFTER_CLASSIFIER = frozenset(
    "Add Sub Mul Div Cast Resize Upsample BatchNormalization "
    "QuantizeLinear DequantizeLinear ReduceMean ReduceMax GlobalAveragePool GlobalMaxPool".split()
)
# No model gives its logits through these.
_SQUASHING = frozenset(
    "LayerNormalization RMSNormalization LpNormalization Tanh Sigmoid Div "
    "Abs Exp Pow Relu Softplus Sqrt".split()
)
_SUM_TOLERANCE = 1e-3


class LastOperator(NamedTuple):
    """What last shaped a tensor, leaving out what a classifier may be followed by."""

    op: str = ""  # Empty for an input.
    is_learned: bool = False  # It is a product with a weight.
    axis: int | None = None  # Where that product's output channels are now, if that is known.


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
    reference: Array,
    is_masked: bool,
    samples: int,
    operators: Mapping[str, LastOperator],
) -> Description:
    """Return an output's kind and class axis. ``operators`` is from ``last_operators``."""
    last, roles = operators.get(port.tensor, LastOperator()), roles_of(graph)
    axis = _class_axis(reference, last, is_masked)
    has_vectors = reference.ndim > 1 or (reference.ndim == 1 and samples == 1 and last.is_learned)
    kind = Kind.OTHER
    if format_of(reference.dtype) and has_vectors and reference.shape[axis] > 1:
        kind = _kind_of(port.name, reference, axis, last, port.tensor in roles.bans)
    rank = port.tensor in roles.static, kind is Kind.EMBEDDING, port.tensor in roles.before_products
    return Description(kind, axis, rank, last.op == "Sigmoid")


def _class_axis(y: Array, last: LastOperator, is_masked: bool) -> int:
    """Return the axis that the graph shows, or else 1 for an image and the last for a sequence."""
    if last.axis is not None and -y.ndim <= last.axis < y.ndim and y.shape[last.axis] > 1:
        return last.axis % y.ndim
    is_image = y.ndim > 3 or (y.ndim == 3 and y.shape[2] == 1 and not is_masked)
    return 1 if is_image or (last.op.startswith("Conv") and last.axis == 1) else y.ndim - 1


def _kind_of(name: str, reference: Array, axis: int, last: LastOperator, has_bans: bool) -> Kind:
    """Decide by the reference's values, then by the output's name, then by its operators."""
    if last.op == "TopK":  # Sorted scores no longer say which class is which.
        return Kind.EMBEDDING
    if not (reference < 0).any():
        with np.errstate(all="ignore"):
            sums = reference.sum(axis, dtype=np.float64)
        sums = sums[~np.isnan(sums)]
        if sums.size and (abs(sums - 1) < _SUM_TOLERANCE).all():
            return Kind.PROBABILITIES
    if _SCORE_NAME.search(name) or has_bans or last.op == "LogSoftmax":
        return Kind.LOGITS
    could_be = last.is_learned or (reference.ndim == 2 and last.op not in _SQUASHING)
    return Kind.LOGITS if could_be and not _OTHER_NAME.search(name) else Kind.EMBEDDING


def last_operators(graph: Graph) -> dict[str, LastOperator]:
    """Return what last shaped each computed tensor."""
    varying, found = roles_of(graph).varying, dict[str, LastOperator]()
    for node in graph.nodes:
        operands = node.value_inputs()
        computed = [name for name in operands if name in varying]
        before = found.get(computed[0], LastOperator()) if len(computed) == 1 else None
        last = LastOperator(node.op)
        if node.operator.product:
            is_learned = not varying.issuperset(operands[:2])
            last = LastOperator(node.op, is_learned, 1 if node.op.startswith("Conv") else -1)
        elif node.op in ("Softmax", "LogSoftmax") and node.opset >= 13:
            last = LastOperator(node.op, axis=node.attributes.get("axis", -1))
        elif node.op == "Mul" and len(set(operands)) == 1:
            last = LastOperator("Pow")
        elif node.op == "Relu" and before and before.op.startswith("Conv"):
            last = LastOperator("ConvRelu")  # SqueezeNet's classifier. Other ReLUs give features.
        elif before and (node.operator.moves or node.op in _AFTER_CLASSIFIER):
            last = before._replace(axis=_moved_axis(node, before.axis))
        elif node.op in ("Add", "Sub", "Sum", "Mul"):
            axes = {found[name].axis for name in computed if name in found} - {None}
            last = LastOperator(node.op, axis=axes.pop() if len(axes) == 1 else None)
        found |= dict.fromkeys(node.outputs, last)
    return found


def _moved_axis(node: Node, axis: int | None) -> int | None:
    order = list(node.attributes.get("perm") or ())
    if node.op == "Transpose" and order and axis is not None:
        return order.index(axis % len(order))
    is_lost = node.op.startswith("Reduce") or (node.operator.moves and node.op != "Slice")
    return None if is_lost else axis
