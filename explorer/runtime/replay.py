"""The reference's tensors once more: from the cache where it has them, and else computed."""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from explorer.devices import Array
from explorer.graph.graph import Unit
from explorer.ops.narrow import upcast
from explorer.runtime.batch_pass import Batch
from explorer.runtime.cache import ActivationCache, Outcome
from explorer.runtime.padding import Padding
from explorer.runtime.program import Program


class Replay:
    def __init__(
        self,
        reference: Program,
        batches: Sequence[Batch],
        padding: Padding,
        cache: ActivationCache,
    ) -> None:
        self.reference, self.batches, self.padding = reference, batches, padding
        # A Result leads here, and one that is kept must not keep the activations.
        self.cache = weakref.ref(cache)

    def retrying(self, work: Callable[[], Outcome]) -> Outcome:
        """Do some work, again with less cached if memory runs out."""
        cache = self.cache()
        return cache.whole.retrying(work) if cache else work()

    def walk(
        self, batch: int, needs: Mapping[int, Collection[str]]
    ) -> Iterator[tuple[int, Mapping[str, Array]]]:
        """Stop after each unit in ``needs``, with the computed tensors that are named for it."""
        reference, cache = self.reference, self.cache()
        graph, executor = reference.graph, reference.executor
        values: dict[str, Array] = {}
        last_use: dict[str, int] = {}

        def want(names: Collection[str], position: int) -> None:
            for name in names:
                if name not in graph.stored and name not in last_use:
                    last_use[name] = position
                    found = cache.get(batch, reference.keys[name]) if cache else None
                    if found is not None:
                        values[name] = found

        computed: dict[int, Unit] = {}
        for position in range(max(needs, default=-1), -1, -1):
            unit = graph.units[position]
            want(needs.get(position, ()), position)
            if any(name in last_use and name not in values for name in unit.outputs):
                computed[position] = unit
                want(unit.inputs, position)
        for port in graph.inputs:
            if port.tensor in last_use and port.tensor not in values:
                values[port.tensor] = executor.device.upload(upcast(self.batches[batch][port.name]))

        for position in sorted({*computed, *needs}):
            used = set(needs.get(position, ()))
            if position in computed:
                unit = computed[position]
                own = {name: values[name] for name in unit.inputs if name in values}
                deque(executor.events(reference.compiled, unit, own, verify=False), 0)
                values |= {name: own[name] for name in unit.outputs if name in last_use}
                used |= unit.inputs
            if position in needs:
                yield position, values
            for name in used:
                if last_use.get(name) == position:
                    del values[name]
