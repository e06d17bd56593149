"""A graph's stored tensors on a device, and their copies in other formats."""

import hashlib
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from explorer.devices import Array, Device
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Graph, Storage
from explorer.graph.recast import recast
from explorer.ops.narrow import upcast
from explorer.plan.plan import with_refinement
from explorer.quantize.methods.nearest import nearest
from explorer.quantize.tensor import QuantizedTensor
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.priority_cache import PriorityCache
from explorer.storage.mapping import release

# A tensor, how the copy is stored (None for as it was loaded), and whatever else tells it apart.
Copy = tuple[str, Storage | None, Hashable]

_SCALES = "scales"
_MASTER_PRIORITY = 1  # After the copies of the plan that runs, which take longer to make.


class Weights:
    """Caches copies of weights. One that exceeds ``capacity`` is made whenever it is read.

    On the CPU that includes a 16-bit weight as it was loaded, since it is held in float32.
    """

    def __init__(self, graph: Graph) -> None:
        self.capacity: float = math.inf
        self.copies: PriorityCache[Copy] = PriorityCache()
        self._graph = graph
        self._uploads: dict[str, Array] | None = {}
        self._compiled_plans: Sequence[CompiledPlan] = ()

    def master(self, name: str, device: Device) -> Array:
        """Return a stored tensor as it was loaded."""
        stored = self._graph.stored[name]
        uploads = None if device.owns(stored) else self._uploads
        x = self.copies.get((name, None, device)) if uploads is None else uploads.get(name)
        if x is None:
            x = device.upload(upcast(stored))
            if x is not stored:
                release(stored)
            if uploads is not None:
                uploads[name] = x
            elif device.owns(stored) and x is not stored:
                self.keep((name, None, device), x)
        return x

    def quantized(
        self,
        compiled: CompiledPlan,
        name: str,
        layout: QuantLayout,
        resident: Array | None = None,
    ) -> QuantizedTensor:
        """Return a weight fitted to a layout. ``resident`` is its master, if that is at hand."""
        key = name, layout, _SCALES
        if (found := compiled.fitted.get((name, layout)) or self.copies.get(key)) is None:
            # A GPU that is short of memory leaves it to the host, which finds the same scales.
            resident = None if self._uploads is None else resident
            found = nearest(name, self._graph.stored[name], layout, resident)
            release(self._graph.stored[name])
            self.keep(key, found)
        return found

    def deployed(self, compiled: CompiledPlan) -> Graph:
        """Return the graph that an export holds: with this plan, and these very fitted weights."""
        fitted: dict[tuple[str, Storage], Any] = {
            (name, storage): self.quantized(compiled, name, storage)
            for name, copies in compiled.copies.items()
            for storage in copies
            if isinstance(storage, QuantLayout)
        }
        fits = [fit.exported() for fit in compiled.fits]
        refinement = replace(compiled.plan.calibration.refinement, fits=fits)
        graph = recast(self._graph, with_refinement(compiled.plan, refinement))
        kept = {
            (name, storage): x
            for (name, storage), x in graph.prequantized.items()
            if name not in compiled.biases
        }
        weights = {**graph.weights, **compiled.biases}
        return replace(graph, weights=weights, prequantized=kept | fitted)

    def placed(self, x: np.ndarray, device: Device) -> Array:
        """Return a small array that was computed on the host, sent to the device just once."""
        key = "", None, (x.shape, x.dtype, hashlib.blake2b(x.tobytes()).digest())
        if (y := self.copies.get(key)) is None:
            self.keep(key, y := device.upload(x))
        return y

    def keep(self, key: Copy, array: Array) -> None:
        priority = self._priority(key)
        self.copies.put(
            key,
            array,
            len(self._compiled_plans) + 1 if priority is None else priority,
            self.capacity,
        )

    def keep_only(self, compiled_plans: Sequence[CompiledPlan]) -> None:
        """Free the copies that none of these needs. Those of the first are kept first."""
        self._compiled_plans = compiled_plans
        self.copies.rearrange(self._priority)

    def stream(self, wanted: bool) -> None:
        """Send each weight to the GPU whenever it is read, or else let it stay there."""
        self._uploads = None if wanted else self._uploads or {}

    def _priority(self, key: Copy) -> int | None:
        name, storage, kind = key
        if name in self._graph.constants:
            return 0
        if storage is None:
            return _MASTER_PRIORITY
        needs = (storage in compiled.copies[name] for compiled in self._compiled_plans)
        # Scales are small and slow to search for, so they outlive their plans while there is room.
        unused = len(self._compiled_plans) if kind == _SCALES else None
        return next((priority for priority, is_needed in enumerate(needs) if is_needed), unused)
