"""One budget for all caches of a device that were given none of their own."""

import functools
import threading
import weakref
from typing import Protocol

from explorer.devices import Device

CACHE_SHARE = 0.25  # Of the free memory.


class Member(Protocol):
    @property
    def bytes(self) -> int: ...

    def shed(self, size: int) -> None:
        """Free at least so many bytes, or all that it can."""


class SharedBudget:
    """The cache in use may take all of it, from those that have been idle longest."""

    def __init__(self, device: Device) -> None:
        self.total, self._device, self._lock = 0, device, threading.Lock()
        self._members: list[weakref.ref[Member]] = []  # The least recently used first.

    def join(self, member: Member) -> None:
        """Add a cache, and measure again what is free, since its model has taken some."""
        held = sum(each.bytes for each in self.others(member))
        self.total = int(CACHE_SHARE * (self._device.free_bytes() + held))
        self.use(member)

    def use(self, member: Member) -> None:
        with self._lock:
            self._members = list(map(weakref.ref, (*self.others(member), member)))

    def others(self, member: Member) -> list[Member]:
        return [each for ref in self._members if (each := ref()) not in (None, member) and each]

    def room_for(self, member: Member, size: int) -> int:
        """Have the others leave ``size`` bytes to a cache, and return how much they do leave."""
        others = self.others(member)
        for each in others:
            if (excess := size + sum(other.bytes for other in others) - self.total) > 0:
                each.shed(excess)
        return self.total - sum(each.bytes for each in others)


@functools.cache
def shared_budget(device: Device) -> SharedBudget:
    return SharedBudget(device)
