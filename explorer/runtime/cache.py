"""What is kept between runs, within a budget of bytes: activations, and copies of weights."""

import gc
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from explorer.devices import Array
from explorer.devices.base import OutOfMemoryError
from explorer.devices.cpu import buffers
from explorer.graph.graph import Graph
from explorer.runtime.cut_points import LEVELS
from explorer.runtime.executor import Executor
from explorer.runtime.priority_cache import PriorityCache
from explorer.runtime.shared_budget import shared_budget

Outcome = TypeVar("Outcome")
Priorities = Mapping[bytes, int]
_Place = tuple[int, int, bytes]  # A section, a batch, and the key of a tensor.

_LEAST_ALLOWANCE = 2**24


class Cache:
    """Shares a budget of bytes among activations, copies of weights and Results.

    Copies of weights have an allowance of their own, and may take half the budget beyond it. On the
    CPU, up to an eighth is for the buffers that wait to be used again.
    """

    def __init__(self, executors: Sequence[Executor], budget: int | None) -> None:
        """Without a ``budget``, it shares one with the other such caches of its device."""
        self._device = executors[0].device
        self._allowances = {each.weights: _allowance(each.graph) for each in executors}
        self._activations: PriorityCache[_Place] = PriorityCache()
        self._priorities: Priorities = {}
        self._sections: weakref.WeakSet[ActivationCache] = weakref.WeakSet()
        self._numbers = itertools.count()
        self._reserved: dict[int, int] = {}  # By section.
        self._shared = shared_budget(self._device) if budget is None else None
        if self._shared:
            self._shared.join(self)
        self._limit(self._shared.total if self._shared else budget or 0, 0)

    @property
    def bytes(self) -> int:
        """How much of the budget is in use."""
        return self._activations.bytes + self._besides_activations()

    def shed(self, size: int) -> None:
        left = self.bytes - size
        self._activations.trim(self._activations.bytes - size)
        for weights, allowance in self._allowances.items():
            weights.copies.trim(max(weights.copies.bytes - (self.bytes - left), allowance))

    def room(self, size: int) -> int:
        """Return its budget for now, once the caches that share it have left ``size`` bytes."""
        if self._shared is None:
            return self.budget
        return min(self.budget, self._shared.room_for(self, min(size, self.budget)))

    def section(self) -> "ActivationCache":
        """Return a place for the activations of some data, which last no longer than it does."""
        self._sections.add(section := ActivationCache(self, next(self._numbers)))
        return section

    def prioritize(self, priorities: Priorities) -> None:
        """Set the priority of each tensor's key, 0 for the highest, and drop all other tensors."""
        self._priorities, live = priorities, {section.number for section in self._sections}
        self._reserved = {n: size for n, size in self._reserved.items() if n in live}
        self._activations.rearrange(lambda key: priorities.get(key[2]) if key[0] in live else None)

    def reserve(self, section: "ActivationCache", size: int) -> None:
        """Set some of the budget aside for what else is kept of a section's data."""
        self._reserved = self._reserved | {section.number: size}
        self._activations.trim(self._capacity())

    def retrying(self, work: Callable[[], Outcome]) -> Outcome:
        """If memory runs out, retry with half the cache, with just the plan's weights, and bare."""
        if self._shared:
            self._shared.use(self)
        before = self.budget, self._shortage
        for shortage in (1, 2, 3, None):
            try:
                with buffers.idle_within(self._idle), self._device.reporting_shortage():
                    return work()
            except OutOfMemoryError as error:
                # Its traceback would keep the tensors of the failed attempt.
                detail = error.detail
            budget = min(self.budget, self.bytes) // 2 if shortage == 1 else 0
            self._activations.clear()
            for other in self._shared.others(self) if self._shared else ():
                other.shed(other.bytes)
            for weights in self._allowances:
                weights.copies.clear()
            self._limit(budget, max(shortage or 0, self._shortage))
            gc.collect()
            self._device.release_idle()  # The driver and cuBLAS cannot use what lies in the pool.
        self._limit(*before)
        raise self._device.out_of_memory(detail, ", even with nothing cached")

    def _limit(self, budget: int, shortage: int) -> None:
        self.budget, self._shortage = budget, shortage
        self._idle = min(budget // 8, self._device.most_idle_bytes)
        for weights, allowance in self._allowances.items():
            weights.capacity = (
                0 if shortage > 2 else allowance + budget // 2 // len(self._allowances)
            )
            weights.stream(shortage > 1)

    def _besides_activations(self) -> int:
        beyond = (max(w.copies.bytes - allowance, 0) for w, allowance in self._allowances.items())
        return sum(self._reserved.values()) + sum(beyond)

    def _capacity(self, more: int = 0) -> int:
        """Return what the activations may take, where they are about to grow by ``more``."""
        rest = self._idle + self._besides_activations()
        return self.room(rest + self._activations.bytes + more) - rest


class ActivationCache:
    def __init__(self, whole: Cache, number: int) -> None:
        self.whole, self.number = whole, number

    def get(self, batch: int, key: bytes) -> Array | None:
        return self.whole._activations.get((self.number, batch, key))

    def is_cut_point(self, key: bytes) -> bool:
        """Whether a rerun may have to start from this tensor, for want of those before it."""
        return (
            self.whole._activations.has_overflowed
            and self.whole._priorities.get(key, LEVELS) < LEVELS
        )

    def put(self, batch: int, key: bytes, array: Array) -> None:
        whole = self.whole
        if (priority := whole._priorities.get(key)) is not None:
            capacity = whole._capacity(array.nbytes)
            whole._activations.put((self.number, batch, key), array, priority, capacity)


def _allowance(graph: Graph) -> int:
    """The checkpoint's size, less what making one copy can take: a weight twice, in float32."""
    weights = graph.weights.values()
    largest = max((x.size for x in weights), default=0)
    return max(sum(x.nbytes for x in weights) - 8 * largest, _LEAST_ALLOWANCE)
