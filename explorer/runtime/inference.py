"""One plain pass of a plan on a GPU, for the memory and the time that it takes there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from explorer.devices import Array, Device
from explorer.formats.floats import FloatFormat
from explorer.formats.layout import QuantLayout
from explorer.graph.roles import roles_of
from explorer.ops.narrow import upcast
from explorer.quantize.packed import PackedWeight
from explorer.runtime.batch_pass import Batch
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.executor import Executor
from explorer.runtime.measurements import Measurements
from explorer.runtime.program import Program
from explorer.runtime.stored import StoredReader


@dataclass(frozen=True)
class Inference:
    """The cost of the largest batch, without statistics, the reference or the cache."""

    peak_bytes: int  # The plan's weights as the GPU holds them, the inputs, and the pool's peak.
    seconds: float  # Between two CUDA events.


def inference_of(program: Program, batches: Sequence[Batch], lock: Any) -> Inference | None:
    """Return None on the CPU, whose emulation predicts nothing, or if the pass does not fit."""
    device, graph = program.executor.device, program.graph
    batch = max(batches, key=lambda each: sum(x.size for x in each.values()))
    resident, outputs = _Resident(program.executor), [port.tensor for port in graph.outputs]
    executor = Executor(graph, device, program.executor.weights, resident)
    try:
        feeds = {port.tensor: device.upload(upcast(batch[port.name])) for port in graph.inputs}
        run = partial(executor.run, program.compiled, feeds, outputs, verify=False)
        cost = device.profile(run, lock)
    except MemoryError:
        return None
    if cost is None:
        return None
    return Inference(cost[0] + resident.bytes + sum(x.nbytes for x in feeds.values()), cost[1])


class _Resident(StoredReader):
    """Holds on to each weight in the form in which it is read, as a deployed model does."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.graph, executor.device, executor.weights, keeps_copies=False)
        self._held: dict[tuple[str, FloatFormat, QuantLayout | None, Device], Array] = {}

    @property
    def bytes(self) -> int:
        held = (
            x for x in self._held.values() if isinstance(x, PackedWeight) or self._device.owns(x)
        )
        floats = {id(x): x.nbytes for x in held}
        names = roles_of(self._graph).codes & self._graph.weights.keys()
        codes = (self._weights.master(name, self._device).nbytes for name in names)
        return sum(floats.values()) + sum(codes)

    def read(
        self,
        compiled: CompiledPlan,
        name: str,
        fmt: FloatFormat,
        layout: QuantLayout | None,
        device: Device,
        measurements: Measurements | None,
    ) -> Array:
        key = name, fmt, layout, device
        if key not in self._held:
            packed = layout and self.packed(compiled, name, layout)
            self._held[key] = packed or super().read(compiled, name, fmt, layout, device, None)
        held = self._held[key]
        return held.values(fmt) if isinstance(held, PackedWeight) else held
