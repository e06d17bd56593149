"""Backward passes over many batches, a stage of the graph at a time, from the last to the first.

What a caller gathers for one stage can be dropped before the next. The tensors and gradients at the
stages' borders wait on disk, or are computed again if it is full.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from explorer.devices import Array
from explorer.runtime.backward import Backward, Gradients
from explorer.runtime.batch_pass import Batch, Cancelled
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.executor import Executor
from explorer.runtime.spill import Spill
from explorer.runtime.worker import Cancel

# From a batch's number and its outputs by tensor, the directions to start from.
Seeder = Callable[[int, Mapping[str, Array]], Mapping[str, Sequence[Array]]]


class _Border(NamedTuple):
    """How far a batch's backward pass has come."""

    position: int
    gradients: dict[str, Gradients]
    blocked: set[str]
    used: set[str]


class StagedBackward:
    def __init__(
        self,
        executor: Executor,
        compiled: CompiledPlan,
        starts: Sequence[int],
        outputs: Collection[str],
        sources: Collection[str],
        seeder: Seeder,
        spill: Spill,
    ) -> None:
        """``starts`` has each stage's first unit. Gradients go back as far as ``sources``."""
        self._executor, self._compiled, self._graph = executor, compiled, executor.graph
        self._outputs, self._sources, self._seeder, self._spill = outputs, sources, seeder, spill
        self._crossing = {start: self._made_before(start) for start in starts}

    def sweep(
        self, number: int, batch: Batch, start: int, cancelled: Cancel
    ) -> Iterator[tuple[int, Mapping[str, Array], Backward]]:
        """Yield each unit down to ``start``, with the tensors, once its gradients are whole.

        It begins where this batch's last sweep ended, or else at the outputs.
        """
        border, units = self._spill.pop(number), self._graph.units
        stop = border.position if border else len(units)
        values = self._forward(number, batch, start, stop, border is None, cancelled)
        seeds = border.gradients if border else self._seeder(number, values)
        backward = Backward(self._executor, values, seeds, self._sources, self._outputs)
        if border:
            backward.blocked, backward.used = border.blocked, border.used
        for position in backward.sweep(start, stop):
            if cancelled():
                raise Cancelled
            yield position, values, backward
        if start > min(self._crossing):
            self._spill.put(
                number, _Border(start, backward.gradients, backward.blocked, backward.used)
            )

    def _forward(
        self, number: int, batch: Batch, start: int, stop: int, to_end: bool, cancelled: Cancel
    ) -> dict[str, Array]:
        kept = self._spill.pop((number, start))
        values = self._graph.feeds(batch) | (kept or {})
        units = self._graph.units[start:stop]
        wanted = {name for unit in units for name in (*unit.inputs, *unit.outputs)}
        wanted.update(self._outputs if to_end else ())
        # A pass from the inputs comes by the earlier borders anyway.
        earlier = [
            each
            for each in reversed(self._crossing)
            if kept is None and each < start and (number, each) not in self._spill
        ]
        passed = set().union(*(self._crossing[each] for each in earlier))
        for _ in self._executor.walk(self._compiled, values, wanted | passed, verify=False):
            if cancelled():
                raise Cancelled
        for each in earlier:
            self._spill.put((number, each), {name: values[name] for name in self._crossing[each]})
        return {name: x for name, x in values.items() if name in wanted}

    def _made_before(self, start: int) -> set[str]:
        units = self._graph.units
        read = set().union(*(unit.inputs for unit in units[start:]), self._outputs)
        return {name for unit in units[:start] for name in unit.outputs if name in read}
