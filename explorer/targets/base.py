"""What the rest of the tool needs to know of a runtime or a file format."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from explorer.castable.tensors import Entries
from explorer.devices import Device
from explorer.errors import UnsupportedError, listing
from explorer.formats.floats import FloatFormat
from explorer.formats.quantized import QuantFormat
from explorer.graph.graph import Graph, Node
from explorer.graph.operands import operands_of
from explorer.importers.models import Model, Origin
from explorer.plan.plan import Plan
from explorer.plan.precision import Precision
from explorer.runtime.batch_pass import Shapes
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.fusion import computed_in
from explorer.storage.destinations import Destination
from explorer.targets.measurement import Runtime

Reasons = Mapping[str, Sequence[str]]  # The layers for which each objection holds.


Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    """The inputs, and what the run gave for their first batch. A writer checks its file by them."""

    batches: Sequence[Arrays]
    outputs: Arrays
    reference: Arrays
    shapes: Shapes  # Of every tensor that any batch reached.
    device: Device
    drift: float  # Of the run.
    # The drift of some or all outputs, by name, which a function gives for each batch's number.
    drift_of: Callable[[Callable[[int], Arrays]], float]


@dataclass(frozen=True)
class Deployment:
    graph: Graph  # It has the plan as its own, and the fitted weights.
    drift: float  # To record in the file. NaN if it is unknown.
    properties: Mapping[str, str]  # The source file's own metadata.
    sample: Sample
    float32: Callable[[], Graph]  # The same model in float32, to be timed beside it.
    origin: Origin | None = None


@dataclass(frozen=True)
class Written:
    destinations: Sequence[Destination]
    tensors: Mapping[str, np.ndarray]
    notes: Sequence[str]
    entries: Entries = field(default_factory=dict)  # Which tensors are packed, and their scales.
    opset: int | None = None
    loads_in_onnxruntime: bool | None = None
    runtime: Runtime | None = None


class Target(abc.ABC):
    """An objection is a few words for what it cannot hold, such as "mxfp8 inputs"."""

    name: str
    suffix: str  # Of the file that a user names. Empty for a folder.
    has_one_dtype = False  # For the whole model, so that a search keeps the dtypes in force.
    # What a search chooses among by default.
    formats: tuple[str, ...] = (
        "float16",
        "int8_g64",
        "int8",
        "int7_g128",
        "int6",
        "int5_g64",
        "int4",
        "int3",
    )
    # For each format of KV cache that its runtime has, the option that chooses it there.
    cache_options: Mapping[str, str] = {}

    @abc.abstractmethod
    def destinations(self, path: Path, graph: Graph | None) -> Sequence[Destination]:
        """Return the files that it may write: for this graph, or without one for any."""

    @abc.abstractmethod
    def write(self, deployment: Deployment, destinations: Sequence[Destination]) -> Written: ...

    def certain(self, destinations: Sequence[Destination]) -> Sequence[Destination]:
        """Return those of its destinations that it writes under every plan."""
        return destinations

    def measured_under(self, target: str | None) -> str | None:
        """Return the target of the run that its file behaves as, for a plan with this target."""
        return target if target == self.name else None

    def takes(self, graph: Graph) -> bool:
        """Whether it can hold this model under some plan."""
        return True

    def takes_cache(self, name: str | None) -> bool:
        """Whether its file can behave as a run with this format for the KV cache."""
        return name is None or name in self.cache_options

    def check_model(self, model: Model) -> None:  # noqa: B027  Most need only the graph.
        """Refuse a model that no plan could be written for, before any long work."""

    def overhead(self, model: Model) -> int:
        """Return the bytes of its file that a budget of size must allow for beside parameters."""
        return 0

    @property
    def can_time(self) -> bool:
        """Whether it is a runtime, and that is installed."""
        return False

    def timed(self, graphs: Sequence[Graph], batch: Arrays, shapes: Shapes) -> list[Runtime]:
        """Write some deployed graphs as scratch files, and time those in turns."""
        raise UnsupportedError(
            f"The target {self.name!r} is a file format, and has no time. Use 'onnxruntime'."
        )

    def is_quick(self, graph: Graph, layer: str, precision: Precision) -> bool:
        """False if its runtime would dequantise the layer's weights anew for every batch."""
        return True

    def dtype_objection(self, dtype: FloatFormat) -> str | None:
        return None

    def operand_objection(self, node: Node, fmt: QuantFormat, *, is_weight: bool) -> str | None:
        return None

    def objection(self, graph: Graph, layer: str, precision: Precision) -> str | None:
        """Say why it cannot hold one layer in a Precision, if it cannot."""
        if not self.takes(graph):
            return "this model's operators"
        found = (
            self.operand_objection(node, fmt, is_weight=is_weight)
            for node, fmt, is_weight in _quantized_operands(graph, layer, precision, self.name)
        )
        return self.dtype_objection(precision.dtype) or next(filter(None, found), None)

    def objections(self, graph: Graph, plan: Plan) -> Reasons:
        reasons = dict[str, list[str]]()
        for path, precision in plan.items():
            if reason := self.objection(graph, path, precision):
                reasons.setdefault(reason, []).append(path)
        return {**reasons, **self.conflicts(graph, plan)}

    def conflicts(self, graph: Graph, plan: Plan) -> Reasons:
        """Return the layers whose formats it could hold one by one, but not together."""
        return {}

    def narrowable(self, graph: Graph) -> Sequence[str]:
        """Return the layers in which its runtime has any narrow format at all."""
        return list(graph.layers)

    def fused_layers(self, graph: Graph) -> Sequence[Sequence[str]]:
        """Return the sets of layers that its runtime joins, which so need the same formats."""
        return ()

    def check(self, compiled: CompiledPlan) -> None:
        """Refuse a plan with formats that it lacks, naming all their layers."""
        graph, reasons = compiled.graph, dict[str, list[str]]()
        for path, precision in compiled.plan.items():
            if reason := self.dtype_objection(precision.dtype):
                reasons.setdefault(reason, []).append(path)
        for node, step in zip(graph.nodes, compiled.steps, strict=True):
            for slot, layout in step.narrows.items():
                is_weight = slot >= 0 and node.inputs[slot] in graph.weights
                if reason := self.operand_objection(node, layout.format, is_weight=is_weight):
                    reasons.setdefault(reason, []).append(node.layer or node.outputs[0])
        if reasons:
            raise self.refusal(reasons)

    def refusal(self, reasons: Reasons) -> UnsupportedError:
        return refusal(self.name, reasons)


def refusal(title: str, reasons: Reasons) -> UnsupportedError:
    parts = [f"{reason} ({listing(dict.fromkeys(layers))})" for reason, layers in reasons.items()]
    return UnsupportedError(
        f"{title} cannot hold {'; '.join(parts)}. Nothing was written. A .safetensors export holds "
        "every format and operator."
    )


def _quantized_operands(
    graph: Graph, layer: str, precision: Precision, target: str
) -> Iterator[tuple[Node, QuantFormat, bool]]:
    """Yield the formats that have an effect, each with its node and whether it is for weights."""
    weights, inputs, operands = precision.weights, precision.inputs, operands_of(graph)
    dtype = computed_in(precision.dtype, target)
    for index in graph.layers[layer]:
        if weights and weights.changes(dtype) and layer in operands.weighted:
            yield graph.nodes[index], weights, True
        if inputs and inputs.changes(dtype) and index in operands.activations:
            yield graph.nodes[index], inputs, False
