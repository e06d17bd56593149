"""Finding the attention masks among a model's inputs, to leave padding out of the figures."""

import re
from collections.abc import Sequence

import numpy as np

from explorer.analysis.reruns.batch_pass import Batch
from explorer.analysis.reruns.program import Program
from explorer.errors import ExplorerError
from explorer.graph.graph import Graph, Port
from explorer.graph.roles import MASK_FLOOR, roles_of

# For a mask that feeds no Softmax. By these names, 1 marks a real position everywhere.
_CONVENTIONAL = re.compile(r"(^|[_.])(attention|attn|input)_mask|^mask$", re.IGNORECASE)


class Padding:
    def __init__(self, reference: Program, batches: Sequence[Batch]) -> None:
        self._reference = reference
        self._unmoved: dict[Port, set[str]] = {}  # The outputs that ignore a mask's length.
        self.real: dict[Port, int] = {}  # Each mask, and its value at a real position.
        for port in reference.graph.inputs:
            if batches and all(_holds_flags(batch[port.name]) for batch in batches):
                real = _value_that_attends(reference, port, batches[0])
                if real is None and _CONVENTIONAL.search(port.name):
                    real = 1
                if real is not None:
                    self.real[port] = real

    @classmethod
    def known(cls, reference: Program, real: dict[Port, int]) -> "Padding":
        """Return the padding of data whose masks have been found on another machine."""
        padding = cls(reference, ())
        padding.real = real
        return padding

    def masks(self, batch: Batch) -> list[np.ndarray]:
        return [batch[port.name] == real for port, real in self.real.items()]

    def real_positions(self, batch: Batch, output: Port, y: np.ndarray) -> np.ndarray | None:
        """Return flags for the leading axes of an output, if they are those of a mask."""
        fitting = {
            port: mask
            for port, mask in zip(self.real, self.masks(batch), strict=True)
            if y.shape[:2] == mask.shape
        }
        length = _second_axis(output)
        declared = [
            m for p, m in fitting.items() if isinstance(length, str) and _second_axis(p) == length
        ]
        likely = declared or [m for p, m in fitting.items() if self._follows(output, y, p, batch)]
        # A decoder's mask follows the encoder's, and its positions are the output's.
        return likely[-1] if likely else None

    def _follows(self, output: Port, y: np.ndarray, mask: Port, batch: Batch) -> bool:
        """An axis of classes, or an embedding's, can have the sequence's length by chance."""
        if y.ndim == 2:  # Only a declared axis says that its values are positions, not features.
            return False
        if _is_fixed(mask) or _is_fixed(output):
            return _is_fixed(mask)
        if mask not in self._unmoved:
            self._unmoved[mask] = _outputs_that_ignore_length(self._reference, mask, batch)
        return output.name not in self._unmoved[mask]


def _outputs_that_ignore_length(reference: Program, mask: Port, batch: Batch) -> set[str]:
    """Try one sample at another length, and return the outputs whose axis 1 keeps the old one."""
    size, length = shape = batch[mask.name].shape
    positions = np.arange(length - 1) if length > 1 else np.zeros(2, int)
    feeds = {}
    for port in reference.graph.inputs:
        x = batch[port.name]
        x = x[:, positions] if x.shape[:2] == shape and not _is_fixed(port) else x
        feeds[port.tensor] = x[:1] if x.shape[:1] == (size,) else x
    ports = reference.graph.outputs
    try:
        outputs = reference.executor.run(reference.assignment, feeds, [p.tensor for p in ports])
    except ExplorerError:  # The model takes just this shape, so it cannot be told.
        return set()
    return {port.name for port, y in zip(ports, outputs, strict=True) if y.shape[1:2] == (length,)}


def _is_fixed(port: Port) -> bool:
    return isinstance(_second_axis(port), int)


def _second_axis(port: Port) -> int | str | None:
    return port.shape[1] if port.shape is not None and len(port.shape) > 1 else None


def _holds_flags(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.size > 0 and bool(((x == 0) | (x == 1)).all())


def _value_that_attends(reference: Program, port: Port, batch: Batch) -> int | None:
    """Try the model with all zeros and all ones, since conventions differ on which one hides."""
    masked = _first_mask_from(reference.graph, port.tensor)
    if masked is None:
        return None
    hidden = []
    for value in (0, 1):
        feeds = {**batch, port.name: np.full_like(batch[port.name], value)}
        (scores,) = reference.executor.run(reference.assignment, feeds, [masked])
        hidden.append(int((reference.executor.device.download(scores) <= MASK_FLOOR).sum()))
    return None if hidden[0] == hidden[1] else int(hidden[1] < hidden[0])


def _first_mask_from(graph: Graph, tensor: str) -> str | None:
    roles, reached = roles_of(graph), {tensor}
    for node in graph.nodes:
        if reached.intersection(node.value_inputs()):
            if node.outputs[0] in roles.masks and node.within is None:
                return node.outputs[0]
            reached |= set(node.outputs) - roles.learned
    return None
