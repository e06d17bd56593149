"""Which layers feed which, seen through the nodes that only move data."""

from collections.abc import Iterable, Mapping

from explorer.devices.statistics import Statistics
from explorer.graph.graph import Graph, Node
from explorer.graph.roles import roles_of
from explorer.runtime.measurements import Tag


class Lineage:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = graph.producers
        self.readers: dict[str, list[int]] = {}
        for index, node in enumerate(graph.nodes):
            for name in self.inputs(node):
                self.readers.setdefault(name, []).append(index)
        self._unmoved: dict[str, str] = {}  # Skips a chain of moves in one step.
        for node in graph.nodes:
            computed = [name for name in self.inputs(node) if name not in graph.stored]
            if node.layer is None and node.within is None and len(computed) == 1:
                start = self._unmoved.get(computed[0], computed[0])
                self._unmoved |= dict.fromkeys(node.outputs, start)
        self._sources = {path: self._sources_of(path) for path in graph.layers}

    def inputs(self, node: Node) -> list[str]:
        """Return the tensors whose values decide a node's, with what a loop feeds back."""
        shapes = node.operator.shapes
        names = [name for slot, name in enumerate(node.inputs) if name and slot not in shapes]
        fed_back = self.graph.feedback.get(node.outputs[0])
        return [*names, fed_back] if fed_back else names

    def drift(self, tensor: str, statistics: Mapping[Tag, Statistics]) -> float:
        """Return the drift of a layer's output, or for integers the share that changed."""
        if (found := statistics.get(tensor)) is None:
            return 0.0
        return found.drift if tensor in roles_of(self.graph).floats else found.changed_share

    def inherited(self, path: str, statistics: Mapping[Tag, Statistics]) -> float:
        """Return the worst drift among the outputs of other layers that a layer reads."""
        return max((self.drift(name, statistics) for name in self._sources[path]), default=0.0)

    def feeders(self, path: str) -> set[str]:
        """Return the layers whose outputs a layer reads."""
        return {str(self.graph.nodes[self.producers[name]].layer) for name in self._sources[path]}

    def downstream(self, nodes: Iterable[int]) -> set[int]:
        """Return some nodes with all that they reach."""
        reached = set(pending := list(nodes))
        while pending:
            for name in self.graph.nodes[pending.pop()].outputs:
                pending += (new := set(self.readers.get(name, ())) - reached)
                reached |= new
        return reached

    def upstream(self, index: int, steps: int) -> set[int]:
        """Return a node with all that reach it in at most so many steps."""
        reached, latest = {index}, {index}
        while latest and steps:
            names = {name for each in latest for name in self.inputs(self.graph.nodes[each])}
            latest = {self.producers[name] for name in names & self.producers.keys()} - reached
            reached |= latest
            steps -= 1
        return reached

    def layer_reads(self, tensor: str) -> list[tuple[int, int]]:
        """Return the node and the slot of each read by a layer, after any moves."""
        reads, pending, seen = [], [tensor], {tensor}
        while pending:
            name = pending.pop()
            for index in self.readers.get(name, ()):
                node = self.graph.nodes[index]
                if node.layer is not None:
                    reads.append((index, node.inputs.index(name)))
                else:
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)
        return sorted(set(reads))

    def _sources_of(self, path: str) -> list[str]:
        nodes, sources = self.graph.nodes, []
        pending = list({n for index in self.graph.layers[path] for n in self.inputs(nodes[index])})
        seen = set(pending)
        while pending:
            name = pending.pop()
            name = self._unmoved.get(name, name)
            if name not in self.producers:
                continue
            node = nodes[self.producers[name]]
            if node.layer is None:
                pending += (new := set(self.inputs(node)) - seen)
                seen |= new
            elif node.layer != path:
                sources.append(name)
        return sources
