"""Gradients through a graph's activations, for several seeds in one sweep."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from explorer.devices import Array, device_of
from explorer.errors import UnsupportedError
from explorer.graph.graph import Node
from explorer.graph.roles import roles_of
from explorer.ops.calling import gradients_of
from explorer.ops.helpers import ints, unbroadcast
from explorer.runtime.executor import Executor

# One for each seed. A sequence's is a dict by position. That of a tensor which is added to every
# sample, as an embedding of positions is, may keep the axis of samples.
Gradients = list[Any]

# Their gradient is zero, yet a small error before them becomes a whole step in some values.
_STEPS = frozenset(("Ceil", "Floor", "Round", "Sign", "QuantizeLinear", "DynamicQuantizeLinear"))


class Backward:
    """A backward pass over the tensors of one run, which it removes from ``values`` as it goes."""

    def __init__(
        self,
        executor: Executor,
        values: dict[str, Array],
        seeds: Mapping[str, Sequence[Array]],
        sources: Container[str],
        outputs: Iterable[str],
    ) -> None:
        """Gradients go back as far as the tensors in ``sources``, and never into a weight."""
        self._executor, self._graph, self._values = executor, executor.graph, values
        self.gradients: dict[str, Gradients] = {name: list(each) for name, each in seeds.items()}
        # Tensors that reach an output through something without a gradient, which misses that path.
        self.blocked: set[str] = set()
        self.used = set(outputs)  # The tensors that reach one of them at all.
        self._wanted: set[str] = set()
        self._floats = roles_of(self._graph).floats
        for node in self._graph.nodes:
            follows = not self._wanted.isdisjoint(node.value_inputs())
            self._wanted.update(
                n for n in self._floats.intersection(node.outputs) if follows or n in sources
            )

    def sweep(self, start: int = 0, stop: int | None = None) -> Iterator[int]:
        """Yield each unit's position, last first, once the gradients of its outputs are whole."""
        for position, unit in reversed(list(enumerate(self._graph.units))[start:stop]):
            yield position
            if not self.used.isdisjoint(unit.outputs):
                self.used |= unit.inputs
                node, blocked = (
                    self._graph.nodes[unit.nodes[0]],
                    not self.blocked.isdisjoint(unit.outputs),
                )
                if len(unit.nodes) > 1:
                    self.blocked |= unit.inputs
                elif not self._propagate(node) or blocked:
                    self.blocked.update(node.value_inputs())
            for name in unit.outputs:
                self.gradients.pop(name, None)
                self._values.pop(name, None)

    def _propagate(self, node: Node) -> bool:
        """Return False if a gradient was needed and the operator has none."""
        operator = node.operator
        slots = [
            s for s, n in enumerate(node.inputs) if n in self._wanted and operator.reads_values(s)
        ]
        arriving = [self.gradients.get(name) for name in node.outputs]
        if slots and node.op in _STEPS:
            return False
        if not slots or self.used.isdisjoint(self._floats.intersection(node.outputs)):
            return not (slots and operator.converts)  # A Cast to integers is a step too.
        if operator.backward is None and node.op not in ("SequenceAt", "SplitToSequence"):
            return False
        outputs = [self._values[name] for name in node.outputs]
        inputs = [self._operand(node, slot, outputs[0]) for slot in range(len(node.inputs))]
        found = []
        for seed in range(max(map(len, filter(None, arriving)), default=0)):
            heads = [
                _fitted(g[seed], y) if g else None for g, y in zip(arriving, outputs, strict=True)
            ]
            try:
                found.append(self._gradients(node, inputs, outputs, heads, slots))
            except UnsupportedError:
                return False
        for slot in slots if found else ():
            name, new = node.inputs[slot], [each[slot] for each in found]
            old = self.gradients.get(name)
            like = [inputs[slot]] * len(new)
            self.gradients[name] = list(map(_sum, old, new, like)) if old else new
        return True

    def _gradients(
        self,
        node: Node,
        inputs: list[Array],
        outputs: list[Array],
        heads: list[Any],
        slots: list[int],
    ) -> Sequence[Any]:
        device = self._executor.device
        if node.op == "Add" and all(_differs_by_batch(inputs[s], outputs[0]) for s in slots):
            return [heads[0]] * 2
        if node.op == "SequenceAt":
            return [{ints(inputs[1])[0] % len(inputs[0].items): heads[0]}]
        if node.op == "SplitToSequence":
            xp, items = device.xp, outputs[0].items
            parts = [
                heads[0][i] if i in heads[0] else xp.zeros_like(x) for i, x in enumerate(items)
            ]
            join = xp.concatenate if items[0].ndim == inputs[0].ndim else xp.stack
            return [join(parts, node.attributes.get("axis", 0))]
        return gradients_of(node.operator, inputs, node.attributes, outputs, heads, device, slots)

    def _operand(self, node: Node, slot: int, y: Array) -> Array:
        """Return an input in the output's dtype, since cuBLAS takes no mixed types."""
        name, x = node.inputs[slot], self._value(node.inputs[slot])
        is_data = {name, node.outputs[0]} <= self._floats and node.operator.reads_values(slot)
        if not is_data or node.operator.moves or not (hasattr(x, "dtype") and hasattr(y, "dtype")):
            return x
        return device_of(x).widen(x).astype(y.dtype, copy=False)

    def _value(self, name: str) -> Array:
        if name in self._graph.stored:
            return self._executor.master(name)
        return self._values[name] if name else None


def _differs_by_batch(x: Array, y: Array) -> bool:
    return y.shape[1:] in (x.shape, x.shape[1:]) and x.ndim >= y.ndim - 1 >= 1


def _fitted(gradient: Any, like: Array) -> Any:
    return gradient if isinstance(gradient, dict) else unbroadcast(gradient, like.shape)


def _sum(a: Any, b: Any, like: Array) -> Any:
    if isinstance(a, dict):
        return a | b | {position: a[position] + b[position] for position in a.keys() & b.keys()}
    return a + b if a.shape == b.shape else _fitted(a, like) + _fitted(b, like)
