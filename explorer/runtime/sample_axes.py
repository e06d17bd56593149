"""Finding out by experiment along which axis of its inputs a model keeps samples apart.

A sequence-first model has time along the first axis. To cut there would change its data.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from explorer.errors import ExplorerError
from explorer.runtime.batch_pass import Batch
from explorer.runtime.program import Program
from explorer.runtime.samples import samples_in

_LEAK = 0.05  # Of a change, so much may reach other samples, as through a shared dynamic scale.


class SampleAxes(NamedTuple):
    of: Mapping[str, int]  # By input, less those that all samples share. Empty if there is none.
    can_cut: bool  # Whether the model takes batches of other sizes.

    @property
    def is_first(self) -> bool:
        return not any(self.of.values())

    def count(self, batch: Batch) -> int:
        return next((batch[n].shape[axis] for n, axis in self.of.items()), samples_in(batch))

    def taken(self, batch: Batch, rows: np.ndarray) -> Batch:
        return {n: x.take(rows, self.of[n]) if n in self.of else x for n, x in batch.items()}

    def samples_first(self, batch: Batch) -> Batch:
        """Return a batch with the samples along the first axis, and its shared inputs last."""
        own = {name: batch[name].swapaxes(0, axis) for name, axis in self.of.items()}
        return own | {name: x for name, x in batch.items() if name not in own}


def find_sample_axes(reference: Program, batches: Sequence[Batch]) -> SampleAxes:
    batch = max(batches, key=samples_in)
    shapes = {port.name: port.shape for port in reference.graph.inputs}
    for axis in (0, 1):
        count = next((x.shape[axis] for x in batch.values() if x.ndim > axis), None)
        of = {
            name: own
            for name, x in batch.items()
            for own in range(min(axis + 1, x.ndim))
            if x.shape[own] == count
        }
        is_fixed = any((shape := shapes[n]) and shape[own] == count for n, own in of.items())
        for can_cut in (True, False)[is_fixed and count != 1 :] if of else ():
            try:
                if _are_apart(reference, batch, axes := SampleAxes(of, can_cut)):
                    return axes
                break
            except ExplorerError:  # The model may take just one size of batch.
                continue
    return SampleAxes({}, False)


def _are_apart(reference: Program, batch: Batch, axes: SampleAxes) -> bool:
    """Whether a change to every second sample leaves the others' share of some output alone."""
    rows = np.arange(axes.count(batch))
    inputs = [batch[name].swapaxes(0, axis) for name, axis in axes.of.items()]
    other = next((row for row in rows if any((x[row] != x[0]).any() for x in inputs)), None)
    if other is None:
        return True
    rows = np.array([0, 0]) if axes.can_cut else rows
    changed = rows.copy()
    changed[::2] = np.where(rows[::2] == 0, other, 0)
    graph, executor = reference.graph, reference.executor
    tensors = [port.tensor for port in graph.outputs]
    runs = (
        executor.run(reference.compiled, graph.feeds(axes.taken(batch, each)), tensors)
        for each in (rows, changed)
    )
    verdicts = []
    for pair in zip(*runs, strict=True):
        a, b = (executor.device.widen(executor.device.upload(y)) for y in pair)
        if a.shape != b.shape:  # As a detector's are, which tells nothing.
            continue
        with np.errstate(all="ignore"):
            moved = np.nan_to_num(abs(np.subtract(a, b, dtype=np.result_type(a, np.float32))))
        if moved.any():
            verdicts.append(_is_confined(moved, len(rows)))
    return any(verdicts) or not verdicts


def _is_confined(moved: np.ndarray, count: int) -> bool:
    """Whether an output has an axis of samples, maybe merged with another, whose odd ones stay."""
    for axis, size in enumerate(moved.shape):
        if size % count == 0:
            along = np.moveaxis(moved, axis, 0).reshape(size, -1).max(1)
            for each in (along.reshape(count, -1), along.reshape(-1, count).T):
                if each[1::2].max() < _LEAK * each[::2].max():
                    return True
    return False
