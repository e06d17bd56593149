"""A compiled plan on a device, with a key for each tensor that says how it was computed."""

import functools
import hashlib
from collections.abc import Hashable

from explorer.graph.graph import Unit
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.executor import Executor


class Program:
    """Two tensors with the same key have the same bits, whichever plans they belong to.

    A key covers the formats of everything upstream, so a change alters the keys of exactly the
    tensors that it can reach. An If or a Loop counts as one step.
    """

    def __init__(
        self, executor: Executor, compiled: CompiledPlan, like: "Program | None" = None
    ) -> None:
        """Of the keys of a program that it is ``like``, only those that differ are hashed again."""
        self.executor = executor
        self.graph = graph = executor.graph
        self.plan, self.compiled = compiled.plan, compiled
        if like is None or like.graph is not graph:
            self.keys = {name: _digest(f"{id(graph)} {name}") for name in graph.stored}
            self.keys |= {port.tensor: _digest(f"input {port.name}") for port in graph.inputs}
            for unit in graph.units:
                self._hash(unit)
            return
        self.keys, changed = dict(like.keys), set[str]()
        ours, theirs = compiled.steps, like.compiled.steps
        for unit in graph.units:
            own = slice(unit.nodes.start, unit.nodes.stop)
            if not changed.isdisjoint(unit.inputs) or ours[own] != theirs[own]:
                self._hash(unit)
                changed.update(unit.outputs)

    def node_key(self, index: int) -> bytes:
        return self.keys[self.graph.nodes[index].outputs[0]]

    def _hash(self, unit: Unit) -> None:
        history = [self.keys[name] for name in sorted(unit.inputs)]
        for index in unit.nodes:
            step = self.compiled.steps[index]
            formats = step.reads, step.writes, *step.narrows.items()
            history.append(_describe(*formats, step.corrections, step.kernel, step.cached))
        upstream = b"".join(history)
        if len(unit.nodes) > 1:
            upstream = _digest("", upstream)
        for index in unit.nodes:
            for name in self.graph.nodes[index].outputs:
                self.keys[name] = _digest(name, upstream)


@functools.lru_cache(maxsize=4096)
def _describe(*formats: Hashable) -> bytes:
    return _digest(repr(formats))  # A QuantLayout's repr has every field of its format.


def _digest(text: str, upstream: bytes = b"") -> bytes:
    return hashlib.blake2b(text.encode(errors="replace") + upstream, digest_size=16).digest()
