"""A graph's stored tensors on a device, and their copies in other formats."""

import hashlib
import math
from collections.abc import Hashable, Sequence

import numpy as np

from explorer.devices import CPU, Array, Device
from explorer.graph.assignment import Assignment
from explorer.graph.graph import Graph, Storage
from explorer.graph.shelves import Shelves
from explorer.mapping import release
from explorer.ops.narrow import held

# A tensor, how the copy is stored (None for as it was loaded), and whatever else tells it apart.
Copy = tuple[str, Storage | None, Hashable]

_MASTER_RANK = 1  # After the copies of the plan that runs, which take longer to make.


class Weights:
    """A copy that does not fit in ``room`` is made again whenever it is read.

    On the CPU that includes a 16-bit weight as it was loaded, since it is held in float32.
    """

    def __init__(self, graph: Graph) -> None:
        self.room: float = math.inf
        self.copies: Shelves[Copy] = Shelves()
        self._graph = graph
        self._uploads: dict[str, Array] | None = {}
        self._assignments: Sequence[Assignment] = ()

    def master(self, name: str, device: Device) -> Array:
        """Return a stored tensor as it was loaded."""
        stored = self._graph.stored[name]
        uploads = None if device is CPU else self._uploads
        x = self.copies.get((name, None, device)) if uploads is None else uploads.get(name)
        if x is None:
            x = device.upload(held(stored))
            if x is not stored:
                release(stored)
            if uploads is not None:
                uploads[name] = x
            elif device is CPU and x is not stored:
                self.keep((name, None, device), x)
        return x

    def placed(self, x: np.ndarray, device: Device) -> Array:
        """Return what was computed on the host from shapes alone, sent to the device just once."""
        key = "", None, (x.shape, x.dtype, hashlib.blake2b(x.tobytes()).digest())
        if (y := self.copies.get(key)) is None:
            self.keep(key, y := device.upload(x))
        return y

    def keep(self, key: Copy, array: Array) -> None:
        rank = self._rank(key)
        self.copies.put(key, array, len(self._assignments) + 1 if rank is None else rank, self.room)

    def keep_only(self, assignments: Sequence[Assignment]) -> None:
        """Free the copies that none of these needs. Those of the first are kept first."""
        self._assignments = assignments
        self.copies.rearrange(self._rank)

    def stream(self, wanted: bool) -> None:
        """Send each weight to the GPU whenever it is read, or else let it stay there."""
        self._uploads = None if wanted else self._uploads or {}

    def _rank(self, key: Copy) -> int | None:
        name, storage, _ = key
        if name in self._graph.constants:
            return 0
        if storage is None:
            return _MASTER_RANK
        needs = (storage in assignment.copies[name] for assignment in self._assignments)
        return next((rank for rank, is_needed in enumerate(needs) if is_needed), None)
