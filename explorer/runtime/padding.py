"""Finding out by experiment which positions of which tensors are padding.

The model is run twice, with different data at one position. If a mask keeps that difference from
the other positions' attention, and a tensor differs at that position alone, then the tensor's
second axis is the mask's. Names and equal lengths are no evidence.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from explorer.devices import Array, Device
from explorer.errors import ExplorerError
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of
from explorer.runtime.batch_pass import Batch
from explorer.runtime.program import Program
from explorer.runtime.regions import Event

_STEP = 0.05  # The size of the test data. It is small, so that no Softmax saturates.
_LEAK = 0.1  # Of a change, so much may reach other positions, as through a shared dynamic scale.
_SPREAD = 0.7  # And so much, where attention does carry it to them.


@dataclass(frozen=True)
class Mask:
    name: str  # Of an input with zeros and ones, of shape (batch, positions).
    real: int  # Its value at a position that is not padding.


@dataclass(frozen=True)
class Padding:
    masks: Mapping[str, Mask] = field(default_factory=dict)  # By the tensor that each applies to.

    def on_device(self, batch: Batch, device: Device) -> dict[str, Array]:
        """Return the flags of each tensor that has padding, which are false there."""
        flags = {m: device.upload(batch[m.name] == m.real) for m in set(self.masks.values())}
        return {tensor: flags[mask] for tensor, mask in self.masks.items()}

    def real_positions(
        self, batch: Batch, tensor: str, shape: tuple[int, ...]
    ) -> np.ndarray | None:
        """Return flags for a tensor's first two axes, or None if it has no padding."""
        mask = self.masks.get(tensor)
        if mask is None or batch[mask.name].shape != shape[:2]:
            return None
        return batch[mask.name] == mask.real


def find_padding(reference: Program, batches: Sequence[Batch]) -> Padding:
    masks: dict[str, Mask] = {}
    for port in reference.graph.inputs:
        if not all(_holds_flags(batch[port.name]) for batch in batches):
            continue
        padded = [batch for batch in batches if batch[port.name].min() < batch[port.name].max()]
        attention = _first_attention(reference.graph, port.tensor) if padded else set()
        if attention:
            # A causal mask shows only from three positions on.
            batch = min(padded, key=lambda b: (b[port.name].shape[1] < 3, b[port.name].shape[1]))
            masks |= _padded_tensors(reference, batch, port.name, attention)
    return Padding(masks)


def _padded_tensors(
    reference: Program, batch: Batch, name: str, attention: set[int]
) -> dict[str, Mask]:
    size = len(batch[name])
    longest = int(batch[name].sum(1).argmax())
    sample = {n: x[longest, None] if x.shape[:1] == (size,) else x for n, x in batch.items()}
    for feeds in (sample, batch):
        try:
            return _Experiment(reference, feeds, name, attention).padded_tensors()
        except ExplorerError:  # The model may take just one size of batch.
            continue
    return {}


class _Experiment:
    def __init__(self, reference: Program, batch: Batch, name: str, attention: set[int]) -> None:
        self._reference, self._name, self._attention = reference, name, attention
        self._shape = batch[name].shape
        self._sequences = [n for n, x in batch.items() if n != name and x.shape[:2] == self._shape]
        self._batch, rng = dict(batch), np.random.default_rng(0)
        for each in self._sequences:
            if format_of((x := batch[each]).dtype):
                self._batch[each] = rng.uniform(_STEP, 2 * _STEP, x.shape).astype(x.dtype)

    def padded_tensors(self) -> dict[str, Mask]:
        # Conventions differ on which value hides. Under a causal mask, no other position attends
        # to the last.
        last = self._shape[1] - 1
        for real, at in itertools.product((1, 0), (last, last - 1)[:last]):
            shown = self._batch | {self._name: np.full_like(self._batch[self._name], real)}
            hidden = shown | {self._name: shown[self._name].copy()}
            hidden[self._name][:, at:] = 1 - real
            changes: dict[str, np.ndarray] = {}
            for name, x in self._changes(at):
                reached = partial(self._rows_reached, changes={name: x})
                if name not in changes and reached(hidden) < reached(shown):
                    changes[name] = x
            if changes:
                found, unchanged = self._local(hidden, changes, at, _LEAK)
                # A model that zeroes its padding shows no change there. It shows one without the
                # mask, which is evidence if the queries can come from no other sequence.
                is_alone = all(name in changes for name, _ in self._changes(at))
                if is_alone and unchanged.intersection(
                    p.tensor for p in self._reference.graph.outputs
                ):
                    found |= unchanged & self._local(shown, changes, at, _SPREAD)[0]
                return dict.fromkeys(found, Mask(self._name, real))
        return {}

    def _changes(self, at: int) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each input that could be the sequence, with other data at a position."""
        for name in self._sequences:
            x = self._batch[name]
            if format_of(x.dtype):
                # Up and down in turn, since norms and Softmax ignore a shift.
                other = x + np.resize([_STEP / 2, -_STEP / 2], x.shape).astype(x.dtype)
            else:  # Only the numbers that occur are sure to be valid.
                other = np.where(x == x.min(), x.max(), x.min())
            changed = x.copy()
            changed[:, at] = other[:, at]
            if not np.array_equal(changed, x):
                yield name, changed
            if x.shape[1:2] == x.shape[2:3]:  # It may have a value for each pair of positions.
                changed = changed.copy()
                changed[:, :, at] = other[:, :, at]
                yield name, changed

    def _rows_reached(self, batch: Batch, changes: Batch) -> int:
        """Return for how many queries the changes alter the first attention."""
        for index, node, pairs in self._compared(batch, changes):
            if index in self._attention:
                axis = node.attributes.get("axis", -1) if node.opset >= 13 else -1
                return int((self._distance(*pairs[0]) > 0).any(axis).sum())
        return 0

    def _local(
        self, batch: Batch, changes: Batch, at: int, leak: float
    ) -> tuple[set[str], set[str]]:
        """Return the tensors that change mainly at one position, and those that do not change."""
        found, unchanged = set[str](), set[str]()
        for _, node, pairs in self._compared(batch, changes):
            for name, (a, b) in zip(node.outputs, pairs, strict=True):
                if not hasattr(a, "dtype") or a.shape[:2] != self._shape or a.shape != b.shape:
                    continue
                moved = self._distance(a, b).reshape(*self._shape, -1).max((0, 2), initial=0)
                elsewhere = np.delete(moved, at).max()
                # A choice, such as a top class, need not change with its input.
                chooses = node.operator.decides or node.operator.converts or node.op == "Identity"
                if elsewhere < leak * moved[at] or (
                    chooses and not elsewhere and found.intersection(node.inputs)
                ):
                    found.add(name)
                elif not moved.any():
                    unchanged.add(name)
        return found, unchanged

    def _compared(
        self, batch: Batch, changes: Batch
    ) -> Iterator[tuple[int, Node, list[tuple[Array, Array]]]]:
        """Run with and without the changes, for as long as both take the same path."""
        for (moment, ours), (other, theirs) in zip(
            self._events(batch), self._events({**batch, **changes}), strict=False
        ):
            if moment != other:
                return
            node = self._reference.graph.nodes[moment[-1]]
            yield moment[-1], node, list(zip(ours, theirs, strict=True))

    def _events(self, batch: Batch) -> Iterator[Event]:
        graph, executor = self._reference.graph, self._reference.executor
        feeds, outputs = graph.feeds(batch), (port.tensor for port in graph.outputs)
        return executor.walk(self._reference.compiled, feeds, outputs, verify=True)

    def _distance(self, a: Array, b: Array) -> np.ndarray:
        a, b = (np.asarray(self._reference.executor.device.download(x), float) for x in (a, b))
        with np.errstate(all="ignore"):
            return np.nan_to_num(abs(a - b), nan=0) if a.shape == b.shape else np.ones(a.shape)


def _holds_flags(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.size > 0 and bool(((x == 0) | (x == 1)).all())


def _first_attention(graph: Graph, tensor: str) -> set[int]:
    """Return the nodes in which a mask can hide scores: those that it reaches past no weight."""
    learned, reached, found = roles_of(graph).learned, {tensor}, set()
    for index, node in enumerate(graph.nodes):
        shapes = node.operator.shapes
        slots = [s for s, name in enumerate(node.inputs) if name in reached and s not in shapes]
        if slots and (node.op == "Softmax" or (node.op == "Attention" and max(slots) > 2)):
            found.add(index)
        elif slots and not (node.operator.product and learned.intersection(node.inputs)):
            reached.update(node.outputs)
    return found
