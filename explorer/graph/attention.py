"""The attentions of a decoder, whose keys and values a runtime keeps from token to token."""

import weakref
from typing import NamedTuple

from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of

DECODER_IDS = "decoder_input_ids"


class Attention(NamedTuple):
    """The positions of its nodes. A fused operator is both of the products."""

    scoring: int  # It multiplies the queries by the keys.
    mixing: int  # It multiplies the probabilities by the values.
    between: frozenset[int]  # These work on the scores.

    @property
    def operands(self) -> tuple[tuple[int, int, int], ...]:
        """The node, the slot and the axis of channels: of the keys, and then of the values."""
        if self.scoring == self.mixing:
            return (self.scoring, 1, -1), (self.mixing, 2, -1)
        return (self.scoring, 1, -2), (self.mixing, 1, -1)


_ATTENTIONS: weakref.WeakKeyDictionary[Graph, list[Attention]] = weakref.WeakKeyDictionary()


def attentions_of(graph: Graph) -> list[Attention]:
    """Return all attentions, or if the model has an encoder and a decoder, the decoder's."""
    if graph not in _ATTENTIONS:
        inputs = {port.name: port.tensor for port in graph.inputs}
        starts = {inputs[DECODER_IDS]} if DECODER_IDS in inputs else set(inputs.values())
        _ATTENTIONS[graph] = _find(graph, following(graph, starts))
    return _ATTENTIONS[graph]


def following(graph: Graph, starts: set[str]) -> set[str]:
    """Return some tensors with all that depend on their values, and not just on their shapes."""
    found = set(starts)
    for node in graph.nodes:
        shapes = node.operator.shapes
        if any(name in found and slot not in shapes for slot, name in enumerate(node.inputs)):
            found.update(node.outputs)
    return found


def sources_of(graph: Graph, name: str) -> list[str]:
    """Return a tensor and those that it only rearranges or repeats."""
    found = [name]
    while (index := graph.producers.get(found[-1])) is not None:
        node = graph.nodes[index]
        if not (node.operator.moves or node.operator.converts) or len(node.value_inputs()) != 1:
            break
        found += node.value_inputs()
    return found


def _find(graph: Graph, varying: set[str]) -> list[Attention]:
    stored, found = roles_of(graph).saturating, []
    # For scores: the product that made them, the nodes since, and whether one was a Softmax.
    scores: dict[str, tuple[int, frozenset[int], bool]] = {}
    for index, node in enumerate(graph.nodes):
        arriving = [scores[name] for name in node.value_inputs() if name in scores]
        if node.op == "Attention" and node.inputs[0] in varying:
            found.append(Attention(index, index, frozenset()))
        elif node.op == "MatMul" and node.inputs[0] in varying and node.inputs[1] not in stored:
            scoring, between, is_normalised = scores.get(node.inputs[0], (0, frozenset(), False))
            if is_normalised:
                found.append(Attention(scoring, index, between))
            else:
                scores[node.outputs[0]] = index, frozenset(), False
        elif arriving and not node.operator.product:
            between = frozenset([index]).union(*(each[1] for each in arriving))
            is_normalised = node.op == "Softmax" or any(each[2] for each in arriving)
            scores |= dict.fromkeys(node.outputs, (arriving[0][0], between, is_normalised))
    return found
