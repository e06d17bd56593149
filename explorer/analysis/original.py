"""A reference with another graph than the model's, such as the source of another tool's file.

No tensor inside it has a counterpart, so it is run once on each batch, and its outputs are kept.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from explorer.analysis.liveness import Liveness
from explorer.analysis.memory import Memory, parameter_bytes
from explorer.devices import Device
from explorer.errors import ModelError, listing
from explorer.graph.graph import Graph, Port
from explorer.graph.roles import roles_of
from explorer.importers.data.binding import bind_batches
from explorer.importers.data.size_conditions import traced_inputs
from explorer.objectives.drift import Drift
from explorer.objectives.outputs import OutputReducer, OutputTotals
from explorer.runtime.batch_pass import Batch, Shapes
from explorer.runtime.compile import compile, reference_plan
from explorer.runtime.executor import Executor
from explorer.runtime.host_view import HostView
from explorer.runtime.padding import find_padding
from explorer.runtime.program import Program
from explorer.runtime.runner import Outputs
from explorer.runtime.worker import Answers

NOTE = (
    "The reference has another graph, so only the outputs are compared with it. The figures of "
    "the layers before them are against this model's own run in float32."
)
# After one of these, rounding can change a length.
_COUNTING = frozenset(("Compress", "If", "Loop", "NonZero"))


class Original:
    """Gives what the ``judged`` outputs of ``model`` should be."""

    def __init__(self, graph: Graph, model: Graph, judged: Sequence[Port], device: Device) -> None:
        _check_ports(graph, model)
        self._graph, self._model, self._device = graph, model, device
        ports = {port.name: port for port in graph.outputs}
        self._outputs = {port.name: ports[port.name].tensor for port in model.outputs}
        self._drift = Drift(graph, [ports[port.name] for port in judged])
        self.memory = Memory(0, 0)  # For the largest of the first batches that it is given.

    def program(self) -> Program:
        """Each has a new executor, so that its weights leave the device afterwards."""
        graph = self._graph
        return Program(Executor(graph, self._device), compile(graph, reference_plan(graph)))

    def answers(self, batches: Sequence[Batch]) -> list[Answers]:
        """Run the original. Its padding and its parts count, since the model's may not show."""
        graph, program = self._graph, self.program()
        program.executor.weights.capacity = 0
        bound = bind_batches([dict(batch) for batch in batches], traced_inputs(graph))
        drift = self._drift = self._drift.for_other_batches()
        padding, found, largest = find_padding(program, bound), [], Shapes()
        for number, batch in enumerate(bound):
            outputs, shapes = self._run(program, batch)
            layouts = drift.layouts_of(program, number, batch, padding, None, outputs)
            found.append(Answers(outputs, layouts))
            largest = max(largest, shapes, key=lambda each: sum(map(math.prod, each.values())))
        if not self.memory.activations:
            peak = Liveness(graph, largest).peak(program.compiled)
            self.memory = Memory(parameter_bytes(program.compiled), peak)
        return found

    def _run(self, program: Program, batch: Batch) -> tuple[dict[str, np.ndarray], Shapes]:
        executor, values = program.executor, self._graph.feeds(batch)
        shapes = {name: x.shape for name, x in values.items()}
        with self._device.reporting_shortage():
            for moment, made in executor.walk(
                program.compiled, values, self._outputs.values(), verify=True
            ):
                names = self._graph.nodes[moment[-1]].outputs
                shapes |= {name: y.shape for name, y in zip(names, made, strict=True)}
        outputs = {}
        for name, tensor in self._outputs.items():
            y = values[tensor] if tensor in values else executor.master(tensor)
            outputs[name] = np.array(self._device.download(y))
            outputs[name].flags.writeable = False
        return outputs, shapes


def reduce_original(reducer: OutputReducer, outputs: Outputs) -> OutputTotals:
    """Return the original's own figures, from a run of the model that shows its shapes."""
    _check_shapes(outputs.source.graph, outputs.run, outputs.reference)
    totals = reducer(replace(outputs, run=outputs.reference))
    if outputs.state.number == 0:  # Even scores of tokens: no run of the model gives them again.
        totals.outputs = dict(outputs.reference)
    return totals


def _check_ports(original: Graph, model: Graph) -> None:
    theirs, ours = ([port.name for port in each.inputs] for each in (original, model))
    if set(theirs) != set(ours):
        raise _another_model(f"it takes {_names(theirs)}, and the model {_names(ours)}")
    outputs = {port.name: port.tensor for port in original.outputs}
    for port in model.outputs:
        if port.name not in outputs:
            raise _another_model(f"it has no output {port.name!r}, but {_names(list(outputs))}")
        is_float = port.tensor in roles_of(model).floats
        if is_float != (outputs[port.name] in roles_of(original).floats):
            raise _another_model(f"its output {port.name!r} holds {'no ' * is_float}floats")


def _check_shapes(model: Graph, ours: HostView, theirs: HostView) -> None:
    counts = any(node.op in _COUNTING for node in model.nodes)
    for port in model.outputs:
        own, expected = ours.shape(port.name), theirs.shape(port.name)
        may_differ = counts or port.tensor in roles_of(model).ranked
        if len(own) != len(expected) or (own != expected and not may_differ):
            raise _another_model(
                f"its output {port.name!r} has shape {expected}, and the model's {own}"
            )


def _names(names: Sequence[str]) -> str:
    return listing(map(repr, names), 8) or "no inputs"


def _another_model(difference: str) -> ModelError:
    return ModelError(
        f"The reference has another graph, and is another model: {difference}. Pass the model "
        "that this one was made from."
    )
