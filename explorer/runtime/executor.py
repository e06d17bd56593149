"""Running a graph's nodes under the rules of precision."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from explorer.devices import CPU, Array, Device
from explorer.devices.base import StatsRequest
from explorer.formats.floats import FLOAT32, FloatFormat
from explorer.formats.layout import QuantLayout
from explorer.graph.graph import Graph, Node, Unit
from explorer.graph.operands import PROBABILITIES
from explorer.graph.roles import MASK_FLOOR, roles_of
from explorer.ops.calling import OPERATOR_ERRORS, compute, failure
from explorer.ops.draws import stream_of
from explorer.ops.narrow import upcast
from explorer.ops.sequences import TensorSequence, on_each
from explorer.quantize.scales import fake_quantize
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.kv_cache import through_cache
from explorer.runtime.measurements import COMPARED, NARROWED, Measurements
from explorer.runtime.regions import Event, Follower, Moment, RegionRun
from explorer.runtime.stored import StoredReader
from explorer.runtime.weights import Weights


class Executor:
    """Runs one graph on one device."""

    def __init__(
        self,
        graph: Graph,
        device: Device,
        weights: Weights | None = None,
        stored: StoredReader | None = None,
    ) -> None:
        self.graph = graph
        self.device = device
        self.weights = weights or Weights(graph)
        self._roles = roles_of(graph)
        self._stored = stored or StoredReader(graph, device, self.weights, keeps_copies=True)

    def run(
        self,
        compiled: CompiledPlan,
        feeds: Mapping[str, Array],
        wanted: Sequence[str],
        *,
        verify: bool = True,
    ) -> list[Array]:
        """Return some tensors, computing only what they need, with no statistics and no cache.

        ``feeds`` holds the inputs, and any tensors that an earlier call has returned.
        """
        values = dict(feeds)
        with self.device.reporting_shortage():
            deque(self.walk(compiled, values, wanted, verify=verify), 0)
            return [values[name] if name in values else self.master(name) for name in wanted]

    def walk(
        self, compiled: CompiledPlan, values: dict[str, Array], wanted: Iterable[str], verify: bool
    ) -> Iterator[Event]:
        """Do ``run`` a node at a step. ``values`` holds the feeds, and then what is wanted."""
        last_reader: dict[str, Unit | None] = dict.fromkeys(wanted)
        schedule = []
        for unit in reversed(self.graph.units):
            if any(name in last_reader and name not in values for name in unit.outputs):
                schedule.append(unit)
                for name in unit.inputs:
                    last_reader.setdefault(name, unit)
        for name in values.keys() & {port.tensor for port in self.graph.inputs}:
            values[name] = self.device.upload(upcast(values[name]))
        for unit in reversed(schedule):
            own = {name: values[name] for name in unit.inputs if name in values}
            yield from self.events(compiled, unit, own, verify=verify)
            values.update({name: own[name] for name in unit.outputs})
            for name in unit.inputs:
                if last_reader[name] is unit:
                    values.pop(name, None)

    def events(
        self,
        compiled: CompiledPlan,
        unit: Unit,
        values: dict[str, Array],
        *,
        verify: bool,
        measurements: Measurements | None = None,
        reference: Follower | None = None,
    ) -> Iterator[Event]:
        """Run a unit, a node at each step. ``values`` holds its inputs, and gets its outputs.

        Without a ``reference``, this run counts as its own.
        """

        def run_node(moment: Moment, given: Mapping[str, Array]) -> list[Array]:
            index, references = moment[-1], {}
            node = self.graph.nodes[index]
            if measurements and node.layer is not None:
                theirs = reference.outputs_at(moment) if reference else []
                if theirs is not None:
                    measurements.mark((index, COMPARED))
                    pairs = zip(node.outputs, theirs, strict=False)
                    references = {name: y for name, y in pairs if name in self._roles.layer_outputs}
            return self.run_node(
                compiled,
                index,
                given,
                # Another plan can take a path on which the reference checked nothing.
                verify=verify or node.within is not None,
                measurements=measurements,
                references=references,
                moment=moment,
            )

        return RegionRun(self.graph, values, run_node).events(unit.nodes[0])

    def run_node(
        self,
        compiled: CompiledPlan,
        index: int,
        values: Mapping[str, Array],
        *,
        verify: bool,
        measurements: Measurements | None = None,
        references: Mapping[str, Array] = {},
        spare: Sequence[Array] = (),
        moment: Moment = (),
    ) -> list[Array]:
        """Return a node's outputs. ``values`` holds its inputs, other than the stored ones.

        Those that are ``spare`` may be overwritten. Within a loop, the ``moment`` decides what a
        random node draws.
        """
        node, step = self.graph.nodes[index], compiled.steps[index]
        operator = node.operator
        on_host = node.outputs[0] in self._roles.static or operator.opens
        device = CPU if on_host else self.device
        if node.layer is None:
            measurements = None
        late = self._stored.late_format(compiled, index, values) if node.op == "Gather" else None
        inputs = [
            self._read(compiled, index, slot, values, device, measurements)
            if name and not (late and slot == 0)
            else None
            for slot, name in enumerate(node.inputs)
        ]
        if late:
            inputs[0] = self._stored.measured(node.inputs[0], late, measurements)
        attributes = node.attributes
        if operator.draws:
            stream = stream_of(attributes.get("seed"), self._random[index], moment[1:-1:2])
            attributes = {**attributes, "stream": stream}
        for cached in step.cached:
            if held_in := step.reads[cached.slot]:
                device.wait(inputs[cached.slot])
                inputs[cached.slot] = through_cache(device, inputs[cached.slot], cached, held_in)
        for slot, layout in step.narrows.items():
            held_in = step.reads[max(slot, 0)]
            assert held_in
            narrow = partial(self._narrow, (index, slot), layout, held_in, measurements)
            if slot == PROBABILITIES:
                attributes = {**attributes, "narrow": narrow}
            elif node.inputs[slot] not in self.graph.stored:
                inputs[slot] = narrow(inputs[slot], later=True)
        if step.kernel.input:
            inputs[0] = fake_quantize(device, inputs[0], step.kernel.input)
        try:
            outputs = compute(
                operator,
                inputs,
                attributes,
                len(node.outputs),
                device,
                verify=verify,
                fuse=True,
                spare=spare,
            )
        except OPERATOR_ERRORS as error:
            raise failure(_describe(node), inputs, error) from error

        if step.kernel.output:
            y = device.round(outputs[0], FLOAT32)  # It may be a formula that is yet to be computed.
            outputs[0] = fake_quantize(device, y, step.kernel.output)
        if late:
            outputs[0] = device.round(outputs[0], late, saturate=True, overwrite=True)
        for position, (name, fmt) in enumerate(zip(node.outputs, step.writes, strict=True)):
            y, reference, probe = outputs[position], references.get(name), None
            if measurements and fmt:
                floor = self._floor(name)
                probe = measurements.probe(name, like=y, reference=reference, floor=floor)
            elif measurements and reference is not None:
                measurements.count_changes(name, y, reference)
            # An empty stack was made from nothing, so it is not yet in its format.
            if fmt and (node.layer is not None or not operator.moves or node.op == "LoopStack"):
                saturate = name in self._roles.saturating
                outputs[position] = device.round(
                    y,
                    fmt,
                    saturate=saturate,
                    probe=probe,
                    overwrite=not operator.converts,
                    later=True,
                )
        return outputs

    def master(self, name: str, device: Device | None = None) -> Array:
        """Return a stored tensor as it was loaded."""
        return self.weights.master(name, device or self.device)

    def sibling(self) -> "Executor":
        """Return an executor for passing plans: it shares the weights, and adds no copies."""
        stored = StoredReader(self.graph, self.device, self.weights, keeps_copies=False)
        return Executor(self.graph, self.device, self.weights, stored)

    def _read(
        self,
        compiled: CompiledPlan,
        index: int,
        slot: int,
        values: Mapping[str, Array],
        device: Device,
        measurements: Measurements | None,
    ) -> Array:
        node = self.graph.nodes[index]
        name, fmt = node.inputs[slot], compiled.steps[index].reads[slot]
        operator = node.operator
        # A branch or a loop can put something in a stored tensor's place.
        stored = name in self.graph.stored and name not in values
        if not stored and values[name] is None:
            return None
        if slot in operator.shapes or slot in operator.sizes:
            return self.graph.stored[name] if stored else values[name]
        x = None if stored else values[name]
        if not device.owns(x) and isinstance(x, np.ndarray) and node.within is None:
            # A copy from the host would wait for the device, in every run.
            x = self.weights.placed(x, device) if name in self._roles.static else x
        if fmt is None:
            return self.master(name, device) if stored else on_each(device.upload, x)
        if stored:
            layout = compiled.steps[index].narrows.get(slot)
            return self._stored.read(compiled, name, fmt, layout, device, measurements)

        source, saturate = compiled.formats[name], name in self._roles.saturating
        probe: StatsRequest | None = None
        if source is fmt and not isinstance(x, TensorSequence):
            return device.hold(device.upload(x), fmt)
        if measurements and not fmt.holds(source):
            # A mask that saturates is reported, like any stored value.
            probe = measurements.probe((index, slot), floor=None if saturate else self._floor(name))
        later = not isinstance(x, TensorSequence)
        convert = partial(device.convert, saturate=saturate, probe=probe, later=later)
        return on_each(lambda x: convert(device.upload(x), source, fmt), x)

    def _narrow(
        self,
        place: tuple[int, int],
        layout: QuantLayout,
        fmt: FloatFormat,
        measurements: Measurements | None,
        x: Array,
        later: bool = False,
    ) -> Array:
        """Take an activation through a narrow format, and back to ``fmt``."""
        probe = measurements.probe((*place, NARROWED)) if measurements else None
        return fake_quantize(self.device, x, layout, probe, fmt, later=later)

    @cached_property
    def _random(self) -> dict[int, int]:
        """The ordinal of each random node, by its position."""
        random = (index for index, node in enumerate(self.graph.nodes) if node.operator.draws)
        return {index: ordinal for ordinal, index in enumerate(random)}

    def _floor(self, name: str) -> float | None:
        return MASK_FLOOR if name in self._roles.masks else None


def _describe(node: Node) -> str:
    if node.layer is None:
        return f"The {node.op} that makes {node.outputs[0]!r}"
    return f"The {node.op} in layer {node.layer!r}"
