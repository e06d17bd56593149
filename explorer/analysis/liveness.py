"""The peak of a deployed model's live tensors.

The graph is replayed, freeing each buffer after its last reader. A reshape shares its input's
buffer, and a conversion makes a copy for the node that needs it. What does not depend on the
inputs is folded before deployment, and shapes take no room.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from explorer.formats.floats import FloatFormat, widest
from explorer.graph.graph import Graph
from explorer.graph.roles import roles_of
from explorer.runtime.compiled_plan import CompiledPlan


class _Event(NamedTuple):
    """What one node does to the buffers, which are named after their first tensors."""

    position: int
    read: dict[int, str]  # By slot.
    created: list[str]
    lasting: list[str]  # Those of them that are read later.
    freed: list[str]


class Liveness:
    """Finds when each tensor is live. One in a branch that did not run takes no room."""

    def __init__(self, graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes, self._graph = shapes, graph
        buffers, last_reader = self._buffers()
        freed: dict[int, list[str]] = {}
        for name, index in last_reader.items():
            freed.setdefault(index, []).append(name)
        self._events = []
        for index, node in enumerate(graph.nodes):
            if node.outputs[0] not in shapes:
                continue
            read = {slot: buffers[n] for slot, n in enumerate(node.inputs) if n in buffers}
            created = [name for name in node.outputs if buffers.get(name) == name]
            if node.op == "Loop":
                # Its stacked outputs fill up while it runs.
                results = (graph.nodes[each] for each in graph.parts[node.outputs[0], "results"])
                created += [each.outputs[0] for each in results if each.op == "LoopStack"]
            elif node.op == "LoopStack":
                created = []
            if read or created or index in freed:
                lasting = [name for name in created if name in last_reader]
                self._events.append(_Event(index, read, created, lasting, freed.get(index, [])))
        self._sized = {port.tensor for port in graph.inputs}
        self._sized.update(name for event in self._events for name in event.created + event.freed)

    def peak(self, compiled: CompiledPlan) -> int:
        graph, shapes = self._graph, self.shapes
        fed = _input_formats(graph, compiled)
        formats = compiled.formats | fed
        sizes = {name: self._bytes(name, formats.get(name)) for name in self._sized}
        codes = _held_as_codes(compiled) & sizes.keys()
        size = (sizes | {name: math.prod(shapes[name]) for name in codes}).__getitem__
        live = peak = sum(size(port.tensor) for port in graph.inputs)
        for index, read, created, lasting, freed in self._events:
            node, step = graph.nodes[index], compiled.steps[index]
            converted, direct, copies = set(), set(), 0
            for slot, name in read.items():
                fmt = step.reads[slot]
                if not fmt or fmt is formats[name] or node.outputs[0] in fed:
                    direct.add(name)
                elif (name, fmt) not in converted:
                    converted.add((name, fmt))
                    copies += fmt.bytes(shapes[name])
            for slot, layout in step.narrows.items():
                # tf32 is rounded inside the product.
                if slot in read and layout.format.is_scaled and read[slot] not in codes:
                    copies += layout.bytes(shapes[node.inputs[slot]])
            freed_early = sum(size(name) for name in freed if name not in direct)
            peak = max(peak, live + copies + max(sum(map(size, created)) - freed_early, 0))
            live += sum(map(size, lasting)) - sum(map(size, freed))
        return peak

    def _buffers(self) -> tuple[dict[str, str], dict[str, int]]:
        """Return each tensor's buffer, and the position of each buffer's last reader."""
        graph = self._graph
        buffers = {port.tensor: port.tensor for port in graph.inputs}
        last_reader: dict[str, int] = {}
        born: dict[str, int] = {}
        loops: list[range] = []
        for index, node in enumerate(graph.nodes):
            loops = [loop for loop in loops if index in loop]
            if node.outputs[0] not in self.shapes:
                continue
            for name in filter(buffers.__contains__, node.inputs):
                # What a body reads from outside its loop must last through every iteration.
                start = born.get(buffers[name], -1)
                ends = [loop[-1] for loop in loops if start < loop.start and node.op != "LoopState"]
                last_reader[buffers[name]] = max(index, last_reader.get(buffers[name], 0), *ends)
            born.update(dict.fromkeys(node.outputs, index))
            if node.op == "Loop":
                loops.append(range(index, graph.parts[node.outputs[0], "results"][-1] + 1))
            if node.operator.opens or any(name in buffers for name in node.inputs):
                for name in node.outputs:
                    is_view = node.operator.views and node.inputs[0] in buffers
                    buffers[name] = buffers[node.inputs[0]] if is_view else name
        for port in graph.outputs:
            last_reader[buffers.get(port.tensor, "")] = len(graph.nodes)
        return buffers, last_reader

    def _bytes(self, name: str, fmt: FloatFormat | None) -> int:
        if fmt:
            return fmt.bytes(self.shapes[name])
        roles = roles_of(self._graph)
        if name in roles.static or (name, "results") in self._graph.parts:
            return 0
        return math.prod(self.shapes[name]) * roles.dtypes[name].itemsize


def _held_as_codes(compiled: CompiledPlan) -> set[str]:
    """Return the tensors that a target's kernels pass on in 8 bits."""
    chains = (kernel.chain for kernel in compiled.kernels.values() if kernel.chain)
    indices = (index for each in chains for index in (*each.nodes, each.pool) if index is not None)
    return {compiled.graph.nodes[index].outputs[0] for index in indices}


def _input_formats(graph: Graph, compiled: CompiledPlan) -> dict[str, FloatFormat]:
    """Return the formats in which a deployed model is fed: those its first layers read."""
    raw = {port.tensor for port in graph.inputs} & compiled.formats.keys()
    if not raw:
        return {}
    moving = set()
    for node in graph.nodes:
        data = {name for name in node.value_inputs() if name not in graph.stored}
        if node.layer is None and node.operator.moves and data and data <= raw:
            raw.update(node.outputs)
            moving.add(node)
    wanted: dict[str, set[FloatFormat]] = {name: set() for name in raw}
    for port in graph.outputs:
        if port.tensor in raw:
            wanted[port.tensor].add(compiled.formats[port.tensor])
    for node, step in zip(reversed(graph.nodes), reversed(compiled.steps), strict=True):
        for name, fmt in zip(node.inputs, step.reads, strict=True):
            if fmt and name in raw:
                onward = (each for output in node.outputs for each in wanted[output])
                wanted[name].update(list(onward) if node in moving else [fmt])
    return {name: widest(formats) for name, formats in wanted.items() if formats}
