"""A model as data: operators in order of execution, and the tensors stored with them."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from explorer.formats.floats import FloatFormat
from explorer.formats.layout import QuantLayout
from explorer.ops import OPSET, Operator, find_operator
from explorer.plan.plan import Plan

Storage = FloatFormat | QuantLayout  # How one copy of a weight is stored.
Shape = tuple[int | str | None, ...]  # A name or None stands for an axis of any length.
DEEPEST_REGION = 24  # How far If and Loop may nest.


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output of the model, as the model declares it."""

    name: str
    tensor: str
    dtype: np.dtype[Any]
    shape: Shape | None = None


@dataclass(frozen=True, eq=False, slots=True)
class MxnetCall:
    """The MXNet operator that some nodes were translated from, kept to write it back."""

    op: str
    attributes: Mapping[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False, slots=True)
class Node:
    op: str
    inputs: tuple[str, ...]  # "" stands for an optional input that is absent.
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    opset: int = OPSET
    layer: str | None = None  # None if it only moves data, or computes on shapes and indices.
    dtype: FloatFormat | None = None  # The format in which the source file computes it.
    # Inside an If or a Loop: the output of that node, and the part of its region. An If has
    # "then", "else" and "results"; a Loop has "states", "body" and "results".
    within: tuple[str, str] | None = None

    @property
    def operator(self) -> Operator:
        operator = find_operator(self.op, self.opset)
        assert operator is not None, "importers refuse unknown operators"
        return operator

    def value_inputs(self) -> list[str]:
        """Return the inputs that are data, leaving out indices, sizes and shapes."""
        reads_values = self.operator.reads_values
        return [name for slot, name in enumerate(self.inputs) if name and reads_values(slot)]


@dataclass(frozen=True, slots=True)
class Unit:
    """What runs, and is run again, as a whole: a node, or an outermost If or Loop."""

    nodes: range
    inputs: frozenset[str]  # What it reads from outside, stored tensors included.
    outputs: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Graph:
    """A model's operators and tensors. Nothing changes it or its arrays once it is built."""

    nodes: tuple[Node, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    weights: Mapping[str, np.ndarray]  # The checkpoint: counted, cast and exported by name.
    constants: Mapping[str, np.ndarray]  # Small literals that are part of the graph itself.
    plan: Plan  # The dtypes of the file.
    calls: tuple[MxnetCall, ...] = ()  # Only for a model from MXNet or from a Block.
    # A weight as an export stored it, which rounding it again would miss: an array for a float
    # format, and a Quantized for a narrow one.
    prequantized: Mapping[tuple[str, Storage], Any] = field(default_factory=dict)

    def feeds(self, batch: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Return a batch by the names of the input tensors."""
        return {port.tensor: batch[port.name] for port in self.inputs}

    @functools.cached_property
    def stored(self) -> dict[str, np.ndarray]:
        return {**self.weights, **self.constants}

    @functools.cached_property
    def producers(self) -> dict[str, int]:
        """The position of the node that makes each computed tensor."""
        return {name: index for index, node in enumerate(self.nodes) for name in node.outputs}

    @functools.cached_property
    def layers(self) -> dict[str, list[int]]:
        """The positions of each layer's nodes, with layers in order of execution."""
        layers: dict[str, list[int]] = {}
        for index, node in enumerate(self.nodes):
            if node.layer is not None:
                layers.setdefault(node.layer, []).append(index)
        return layers

    @functools.cached_property
    def parts(self) -> dict[tuple[str, str], list[int]]:
        """The positions of the nodes directly within each part of a region."""
        parts: dict[tuple[str, str], list[int]] = {}
        for index, node in enumerate(self.nodes):
            if node.within:
                parts.setdefault(node.within, []).append(index)
        return parts

    @functools.cached_property
    def units(self) -> tuple[Unit, ...]:
        starts = [index for index, node in enumerate(self.nodes) if node.within is None]
        units = []
        for start, stop in itertools.pairwise([*starts, len(self.nodes)]):
            nodes = self.nodes[start:stop]
            made = {name for node in nodes for name in node.outputs}
            read = frozenset(name for node in nodes for name in node.inputs if name) - made
            results = self.parts.get((nodes[0].outputs[0], "results"), [start])
            outputs = tuple(name for index in results for name in self.nodes[index].outputs)
            units.append(Unit(range(start, stop), read, outputs))
        return tuple(units)

    @functools.cached_property
    def feedback(self) -> dict[str, str]:
        """For each state of a loop, the tensor that takes its place after an iteration."""
        return {node.inputs[1]: node.outputs[0] for node in self.nodes if node.op == "LoopResult"}

    @functools.cached_property
    def releases(self) -> dict[int, list[str]]:
        """The tensors of a branch or a body that are of no more use after one of its nodes."""
        home = {name: node.within for node in self.nodes for name in node.outputs}
        last = {name: index for index, node in enumerate(self.nodes) for name in node.inputs}
        releases: dict[int, list[str]] = {}
        for name, index in last.items():
            within = self.nodes[index].within
            if within and within == home.get(name):
                releases.setdefault(index, []).append(name)
        return releases
