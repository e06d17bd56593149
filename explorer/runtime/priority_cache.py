"""Arrays that could be computed again, kept while they fit."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from explorer.devices import Array

Key = TypeVar("Key", bound=Hashable)


class PriorityCache(Generic[Key]):
    """A cache in which 0 is the highest priority, and an insert evicts only lower ones.

    A run scans its tensors in order, so evicting the least recently used one would always evict
    what is needed next.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self.has_overflowed = False
        self._arrays: dict[Key, Array] = {}
        self._buckets: dict[int, list[Key]] = {}
        self._lock = threading.RLock()

    def get(self, key: Key) -> Array | None:
        return self._arrays.get(key)

    def put(self, key: Key, array: Array, priority: int, capacity: float) -> None:
        """Keep an array if all then fit in ``capacity`` bytes."""
        with self._lock:
            if key in self._arrays:
                return
            self.has_overflowed |= self.bytes + array.nbytes > capacity
            self.trim(capacity)
            if array.nbytes <= capacity:
                self.trim(capacity - array.nbytes, above=priority)
            if self.bytes + array.nbytes <= capacity:
                self._arrays[key] = array
                self._buckets.setdefault(priority, []).append(key)
                self.bytes += array.nbytes

    def trim(self, capacity: float, above: int = -1) -> None:
        with self._lock:
            while (
                self.bytes > capacity and self._buckets and (priority := max(self._buckets)) > above
            ):
                self.bytes -= self._arrays.pop(self._buckets[priority].pop()).nbytes
                if not self._buckets[priority]:
                    del self._buckets[priority]

    def rearrange(self, priority_of: Callable[[Key], int | None]) -> None:
        """Give each array a new priority, and drop those that get none."""
        with self._lock:
            self._buckets = {}
            for key in list(self._arrays):
                if (priority := priority_of(key)) is None:
                    self.bytes -= self._arrays.pop(key).nbytes
                else:
                    self._buckets.setdefault(priority, []).append(key)

    def clear(self) -> None:
        self.rearrange(lambda _: None)
