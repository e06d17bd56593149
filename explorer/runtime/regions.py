"""Running the nodes of an If or a Loop: which of them, how often, and beside the reference."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from explorer.devices import Array
from explorer.errors import InputError
from explorer.graph.graph import Graph
from explorer.ops.sequences import TensorSequence

# A node's index, after the index and the iteration of each loop around it. Sorts as it runs.
Moment = tuple[int, ...]
Event = tuple[Moment, list[Array]]  # A node has run, and gave these.
RunNode = Callable[[Moment, Mapping[str, Any]], list[Array]]

# A counter in 16 bits stops growing, so a plan can make a loop endless.
OPEN_LOOP_LIMIT = 100_000
_NO_REAL_LIMIT = 2**31 - 1  # Exporters write the largest integer for a `while`.


class RegionRun:
    """One pass over a region. ``values`` holds what it reads, and receives what it computes."""

    def __init__(self, graph: Graph, values: dict[str, Any], run_node: RunNode) -> None:
        self._graph, self._values, self._run_node = graph, values, run_node

    def events(self, index: int, outer: Moment = ()) -> Iterator[Event]:
        """Run a node, with its region if it opens one."""
        node = self._graph.nodes[index]
        yield self._run(index, outer)
        if node.op == "If":
            yield from self._branch(node.outputs[0], outer)
        elif node.op == "Loop":
            yield from self._loop(index, node.outputs[0], outer)

    def _run(self, index: int, outer: Moment, instead: Mapping[str, Any] = {}) -> Event:
        node, moment = self._graph.nodes[index], (*outer, index)
        given = {name: self._values[name] for name in node.inputs if name in self._values}
        outputs = self._run_node(moment, {**given, **instead})
        self._values.update(zip(node.outputs, outputs, strict=True))
        return moment, outputs

    def _part(self, token: str, part: str, outer: Moment) -> Iterator[Event]:
        members = self._graph.parts.get((token, part), ())
        releases = self._graph.releases
        for index in members:
            yield from self.events(index, outer)
            for name in releases.get(index, ()):
                self._values.pop(name, None)

    def _branch(self, token: str, outer: Moment) -> Iterator[Event]:
        first = bool(self._values[token])
        yield from self._part(token, "then" if first else "else", outer)
        for index in self._graph.parts.get((token, "results"), ()):
            _, taken, other = self._graph.nodes[index].inputs
            taken, other = (taken, other) if first else (other, taken)
            yield self._run(index, outer, {} if other == taken else {other: None})

    def _loop(self, opener: int, token: str, outer: Moment) -> Iterator[Event]:
        graph, values = self._graph, self._values
        limit = int(values[token])
        results = graph.parts.get((token, "results"), ())
        carried = [index for index in results if graph.nodes[index].op == "LoopResult"]
        stacks: dict[int, list[Array]] = {index: [] for index in results if index not in carried}
        for index in graph.parts.get((token, "states"), ()):
            yield self._run(index, (*outer, opener, -1))
        if limit <= 0:
            for index in carried:
                _, state, following = graph.nodes[index].inputs
                yield self._run(index, outer, {} if following == state else {following: None})

        for iteration in range(limit):
            if iteration == OPEN_LOOP_LIMIT and limit >= _NO_REAL_LIMIT:
                raise InputError(
                    f"A Loop has not ended after {OPEN_LOOP_LIMIT:,} iterations. If it ends in "
                    "float32, widen the layers on which its condition depends."
                )
            values[token], within = np.array(iteration, np.int64), (*outer, opener, iteration)
            yield from self._part(token, "body", within)
            for index, items in stacks.items():
                name = graph.nodes[index].inputs[1]
                items.append(graph.stored[name] if name in graph.stored else values[name])
            for index in carried:
                yield self._run(index, within)
            # States can swap places, so none changes until all have their next value.
            nodes = [graph.nodes[index] for index in carried]
            values.update({node.inputs[1]: values[node.outputs[0]] for node in nodes})
            if not all(values[n.outputs[0]].item() for n in nodes if n.attributes.get("condition")):
                break
        for index, items in stacks.items():
            stacked = {graph.nodes[index].inputs[1]: TensorSequence(tuple(items))}
            yield self._run(index, outer, stacked)


class Follower:
    """Advances the reference's pass only as far as the plan's has come, so that none is stored."""

    def __init__(self, events: Iterator[Event]) -> None:
        self._events = events
        self._latest: Event | None = (), []

    def outputs_at(self, moment: Moment) -> list[Array] | None:
        """Return None if the reference took another branch, or left the loop earlier."""
        while self._latest is not None and self._latest[0] < moment:
            self._latest = next(self._events, None)
        return self._latest[1] if self._latest and self._latest[0] == moment else None
