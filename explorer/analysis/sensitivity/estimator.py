"""The output error that each layer's rounding would cause, to first order.

For a random direction v of the outputs, one backward pass gives every tensor's gradient g. If a
layer's output moves by d, the outputs move along v by g·d, and the mean square of that over
directions is the squared error. Samples do not mix, so each is squared apart and counts as a
direction of its own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from explorer.devices import Array
from explorer.graph.graph import Port
from explorer.graph.roles import MASK_FLOOR, roles_of
from explorer.objectives.base import Directions
from explorer.plan.plan import Plan
from explorer.runtime.backward import Backward
from explorer.runtime.batch_pass import Batch, Cancelled
from explorer.runtime.compile import compile
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.host_view import HostView
from explorer.runtime.runner import Outputs
from explorer.runtime.samples import samples_in
from explorer.runtime.worker import BatchState, Cancel, LocalWorker

Key = tuple[str, int]  # A layer, and the position of a plan.
Progress = Callable[[float], None]


@dataclass
class Projections:
    """One batch's g·d, with a row for each direction and a column for each sample.

    A last column is for the tensors that all samples share.
    """

    groups: np.ndarray  # The group of each direction.
    samples: int
    values: dict[Key, Array] = field(default_factory=dict)
    unknown: set[Key] = field(default_factory=set)  # What a gradient cannot tell.


class SensitivityEstimator:
    """Projects each layer's error under each of some uniform plans on the directions."""

    def __init__(
        self,
        worker: LocalWorker,
        reference: Plan,
        plans: Sequence[Plan],
        ports: Sequence[Port],
        directions: Directions,
        probes: int,
    ) -> None:
        executor, self._source = worker.executor, worker.reference
        self._executor, self._graph = executor.sibling(), executor.graph
        self._device, self._roles = executor.device, roles_of(executor.graph)
        self._ports, self._directions, self._probes = ports, directions, probes
        self._reference = compile(self._graph, reference)
        # What a layer reads still comes in the reference's formats.
        self._compiled_plans = [
            replace(each, formats=self._reference.formats)
            for each in (compile(self._graph, plan) for plan in plans)
        ]
        self._makers = self._graph.producers
        # A corrected bias makes up for its product's error, even from a BatchNorm of its own.
        self._corrected = {x.key: x.layers[-1] for each in self._compiled_plans for x in each.fits}
        self._in_kernels = list(map(_layers_of_kernels, self._compiled_plans))

    def probe(self, state: BatchState, cancelled: Cancel, progress: Progress) -> Projections:
        values = self._forward(state.feeds, cancelled)
        judged = [port.tensor for port in self._ports]
        seeds, found = self._seeds(state, values)
        backward = Backward(self._executor, values, seeds, self._roles.layer_outputs, judged)
        for position in backward.sweep():
            if cancelled():
                raise Cancelled
            self._try_unit(position, backward, values, found)
            progress(1 - position / len(self._graph.units))
        if found.values:
            stacked = self._device.download(self._device.xp.stack(list(found.values.values())))
            found.values = dict(zip(found.values, stacked, strict=True))
        return found

    def _forward(self, batch: Batch, cancelled: Cancel) -> dict[str, Array]:
        values = self._graph.feeds(batch)
        everything = [*values, *(name for unit in self._graph.units for name in unit.outputs)]
        for _ in self._executor.walk(self._reference, values, everything, verify=False):
            if cancelled():
                raise Cancelled
        return values

    def _seeds(
        self, state: BatchState, values: Mapping[str, Array]
    ) -> tuple[dict[str, list[Array]], Projections]:
        """Return the objective's directions by tensor, and a place for the projections on them."""
        stored = self._graph.stored
        own = HostView({p.name: values.get(p.tensor, stored.get(p.tensor)) for p in self._ports})
        found = self._directions.seeds(Outputs(self._source, state, own, own), self._probes)
        seeds: dict[str, list[Array]] = {}
        for port in self._ports:
            if new := list(map(self._device.upload, found.directions.get(port.name, ()))):
                old = seeds.get(port.tensor)  # Two outputs can be one tensor.
                seeds[port.tensor] = [a + b for a, b in zip(old, new, strict=True)] if old else new
        return seeds, Projections(found.groups, samples_in(state.feeds))

    def _try_unit(
        self, position: int, backward: Backward, values: Mapping[str, Array], found: Projections
    ) -> None:
        unit, nodes = self._graph.units[position], self._graph.nodes
        if len(unit.nodes) > 1:
            for index in unit.nodes:
                if (layer := nodes[index].layer) is not None:
                    found.unknown.update((layer, plan) for plan in self._changing([index]))
            return
        node = nodes[unit.nodes[0]]
        layer_outputs = [
            name
            for name in node.outputs
            if name in self._roles.layer_outputs and name in backward.used
        ]
        if node.layer is None or not layer_outputs:
            return
        chain = self._chain(unit.nodes[0])
        for plan in self._changing(chain):
            compiled = self._compiled_plans[plan]
            owners = [self._corrected[x] for x in compiled.steps[unit.nodes[0]].corrections]
            if (layer := self._in_kernels[plan].get(unit.nodes[0], node.layer)) is None:
                continue
            key, changed = ((*owners, layer)[0], plan), self._run(chain, compiled, values)
            for name in layer_outputs:
                gradients = None if name in backward.blocked else backward.gradients.get(name)
                if gradients:
                    move = self._along(
                        gradients,
                        self._error(name, changed[name], values[name]),
                        found.samples,
                    )
                    found.values[key] = found.values.get(key, 0) + move
                elif self._differs(name, changed[name], values[name]):
                    found.unknown.add(key)

    def _chain(self, index: int) -> list[int]:
        """Return the nodes of a layer that lead to one of its outputs, with the moves between."""
        nodes, layer = self._graph.nodes, self._graph.nodes[index].layer
        inside: dict[int, bool] = {}
        pending, seen = [index], {index}
        while pending:
            for name in nodes[pending.pop()].value_inputs():
                maker = self._makers.get(name)
                if (
                    maker is None
                    or maker in seen
                    or name in self._roles.layer_outputs
                    or name in self._roles.static
                ):
                    continue
                if nodes[maker].layer in (None, layer) and nodes[maker].within is None:
                    seen.add(maker)
                    pending.append(maker)
        for each in sorted(seen):
            reads = (self._makers.get(name, -1) for name in nodes[each].value_inputs())
            inside[each] = nodes[each].layer == layer or any(map(inside.get, reads))
        return [each for each, belongs in inside.items() if belongs]

    def _changing(self, chain: list[int]) -> list[int]:
        """Return the plans under which some of these nodes differ from the reference's."""
        steps = self._reference.steps
        return [
            plan
            for plan, compiled in enumerate(self._compiled_plans)
            if any(compiled.steps[index] != steps[index] for index in chain)
        ]

    def _run(
        self, chain: list[int], compiled: CompiledPlan, values: Mapping[str, Array]
    ) -> dict[str, Array]:
        changed: dict[str, Array] = {}
        for index in chain:
            node = self._graph.nodes[index]
            given = {n: changed.get(n, values[n]) for n in node.inputs if n in values}
            outputs = self._executor.run_node(compiled, index, given, verify=False)
            changed.update(zip(node.outputs, outputs, strict=True))
        return changed

    def _error(self, name: str, y: Array, reference: Array) -> Array:
        with np.errstate(all="ignore"):
            error = (self._device.widen(y) - reference).astype(reference.dtype, copy=False)
        if name in self._roles.masks:
            return self._device.xp.where(reference > MASK_FLOOR, error, 0)
        return error

    def _differs(self, name: str, y: Array, reference: Array) -> bool:
        if y.shape != reference.shape or not hasattr(y, "dtype"):
            return True
        is_float = name in self._roles.floats
        return bool((self._error(name, y, reference) if is_float else y != reference).any())

    def _along(self, gradients: Sequence[Array], error: Array, samples: int) -> Array:
        xp = self._device.xp
        error = xp.broadcast_to(error, gradients[0].shape)
        projections = xp.zeros((len(gradients), samples + 1), np.float64)
        axis = next((axis for axis, size in enumerate(error.shape[:2]) if size == samples), None)
        if axis is None and error.ndim > 1 and error.shape[0] % samples == 0:
            axis = 0  # Heads or positions, folded into the batch.
        shape = (1, 1, -1) if axis is None else (math.prod(error.shape[:axis]), samples, -1)
        columns = slice(samples, None) if axis is None else slice(samples)
        with np.errstate(all="ignore"):
            for row, gradient in enumerate(gradients if error.size else ()):
                projections[row, columns] = xp.einsum(
                    "asb,asb->s", gradient.reshape(shape), error.reshape(shape)
                )
        return projections


def _layers_of_kernels(compiled: CompiledPlan) -> dict[int, str | None]:
    """Give what a kernel rounds at its BatchNorm or ReLU to the product whose formats cause that.

    A fused Add has none: it rounds as the products that read it do, and they count it.
    """
    return {
        index: compiled.graph.nodes[start].layer if kernel.use else None
        for start, kernel in compiled.kernels.items()
        for index in (kernel.chain.nodes if kernel.chain else ())
    }
