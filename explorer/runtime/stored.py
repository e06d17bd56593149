"""Reading a stored tensor in the format that a node needs, and measuring that rounding once."""

from collections.abc import Mapping
from functools import partial

from explorer.devices import Array, Device
from explorer.devices.base import StatsRequest
from explorer.formats.floats import FloatFormat
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Graph
from explorer.quantize.packed import PackedWeight
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.measurements import Measurements
from explorer.runtime.weights import Copy, Weights

_PACKED = "packed"


class StoredReader:
    def __init__(
        self, graph: Graph, device: Device, weights: Weights, *, keeps_copies: bool
    ) -> None:
        self._graph, self._device, self._weights = graph, device, weights
        self._keeps_copies = keeps_copies

    def read(
        self,
        compiled: CompiledPlan,
        name: str,
        fmt: FloatFormat,
        layout: QuantLayout | None,
        device: Device,
        measurements: Measurements | None,
    ) -> Array:
        exported = self._graph.prequantized.get((name, fmt))
        source = compiled.formats[name] if exported is None else fmt
        probe: StatsRequest | None = None
        if measurements and not fmt.holds(source) and measurements.lacks((name, fmt)):
            probe = measurements.probe((name, fmt))
        if layout:
            if probe:
                device.measure(self._weights.master(name, device), fmt, probe)
            return self._narrow_weight(compiled, name, layout, fmt, measurements)
        if (bias := compiled.biases.get(name)) is not None:
            return device.round(self._weights.placed(bias, device), fmt, saturate=True, probe=probe)
        key = name, fmt, device
        if not probe and (y := self._weights.copies.get(key)) is not None:
            return y
        x = self._weights.master(name, device) if exported is None else exported
        y = device.convert(device.upload(x), source, fmt, saturate=True, probe=probe, later=True)
        if y is not x:
            self._keep(key, y)
        return y

    def late_format(
        self, compiled: CompiledPlan, index: int, values: Mapping[str, Array]
    ) -> FloatFormat | None:
        """Return the format of an embedding's table, if only the rows that it takes need rounding.

        A GPU holds the rounded table, as the deployed model does.
        """
        name, step = self._graph.nodes[index].inputs[0], compiled.steps[index]
        if name in values or not self._device.owns(self._graph.weights.get(name)):
            return None
        fmt = step.reads[0]
        if not fmt or step.narrows or (name, fmt) in self._graph.prequantized:
            return None
        return None if fmt.holds(compiled.formats[name]) else fmt

    def measured(self, name: str, fmt: FloatFormat, measurements: Measurements | None) -> Array:
        """Return a tensor as it was loaded, and note what rounding all of it would do."""
        x = self._weights.master(name, self._device)
        if measurements and measurements.lacks((name, fmt)):
            self._device.measure(x, fmt, measurements.probe((name, fmt)))
        return x

    def packed(self, compiled: CompiledPlan, name: str, layout: QuantLayout) -> PackedWeight | None:
        found: PackedWeight | None = self._weights.copies.get((name, layout, _PACKED))
        return found or PackedWeight.of(
            self._weights.quantized(compiled, name, layout), self._device
        )

    def _narrow_weight(
        self,
        compiled: CompiledPlan,
        name: str,
        layout: QuantLayout,
        fmt: FloatFormat,
        measurements: Measurements | None,
    ) -> Array:
        tag, copies = (name, layout), self._weights.copies
        probe = measurements.probe(tag) if measurements and measurements.lacks(tag) else None
        held = copies.get((*tag, _PACKED))
        if held is None:
            held = copies.get((*tag, fmt))
        if held is None or probe:
            resident = None if tag in compiled.fitted else self._weights.master(name, self._device)
            weight = self._weights.quantized(compiled, name, layout, resident)
            if held is None and self._packs() and (held := PackedWeight.of(weight, self._device)):
                self._keep((*tag, _PACKED), held)
            if held is None or (probe and not weight.is_encoded):  # Only this counts what it clips.
                y = weight.dequantized(self._device, fmt, probe, resident, later=True)
                if held is not None:
                    return y
                self._keep((*tag, fmt), held := y)
        return held.values(fmt) if isinstance(held, PackedWeight) else held

    def _packs(self) -> bool:
        """Packing pays only for a weight that is kept."""
        return self._keeps_copies and self._weights.capacity > 0

    def _keep(self, key: Copy, held: Array) -> None:
        if self._keeps_copies:
            self._device.when_done(held, partial(self._weights.keep, key, held))
