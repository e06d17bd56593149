"""Arrays that could be computed again, kept while there is room."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from explorer.devices import Array

Key = TypeVar("Key", bound=Hashable)


class Shelves(Generic[Key]):
    """Each array has a rank, and displaces only those of a higher one.

    A run scans its tensors in order, so evicting the least recently used one would always evict
    what is needed next.
    """

    def __init__(self) -> None:
        self.bytes = 0
        self.has_overflowed = False
        self._arrays: dict[Key, Array] = {}
        self._shelves: dict[int, list[Key]] = {}
        self._lock = threading.RLock()

    def get(self, key: Key) -> Array | None:
        return self._arrays.get(key)

    def put(self, key: Key, array: Array, rank: int, room: float) -> None:
        """Keep an array if all then fit in ``room`` bytes."""
        with self._lock:
            if key in self._arrays:
                return
            self.has_overflowed |= self.bytes + array.nbytes > room
            self.trim(room)
            if array.nbytes <= room:
                self.trim(room - array.nbytes, above=rank)
            if self.bytes + array.nbytes <= room:
                self._arrays[key] = array
                self._shelves.setdefault(rank, []).append(key)
                self.bytes += array.nbytes

    def trim(self, room: float, above: int = -1) -> None:
        with self._lock:
            while self.bytes > room and self._shelves and (rank := max(self._shelves)) > above:
                self.bytes -= self._arrays.pop(self._shelves[rank].pop()).nbytes
                if not self._shelves[rank]:
                    del self._shelves[rank]

    def rearrange(self, rank_of: Callable[[Key], int | None]) -> None:
        """Give each array a new rank, and drop those that get none."""
        with self._lock:
            self._shelves = {}
            for key in list(self._arrays):
                if (rank := rank_of(key)) is None:
                    self.bytes -= self._arrays.pop(key).nbytes
                else:
                    self._shelves.setdefault(rank, []).append(key)

    def clear(self) -> None:
        self.rearrange(lambda _: None)
