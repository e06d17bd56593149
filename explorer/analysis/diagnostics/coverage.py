"""The layers about which the data says nothing."""

import functools
import math
from collections.abc import Collection, Mapping

from explorer.analysis.diagnostics.ranges import Ranges
from explorer.devices.statistics import Statistics
from explorer.errors import listing
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.graph.roles import roles_of
from explorer.objectives.drift import Drift
from explorer.objectives.parts import WHOLE, Parts
from explorer.plan.plan import Plan, same_formats
from explorer.runtime.batch_pass import Shapes
from explorer.runtime.influence import ignored_layers
from explorer.runtime.measurements import COMPARED, Tag
from explorer.runtime.replay import Replay


class Coverage:
    """Finds the layers and the outputs that the reference's run leaves unmeasured."""

    def __init__(
        self,
        graph: Graph,
        replay: Replay,
        drift: Drift,
        outputs: Mapping[str, Parts],
        expected: Mapping[Tag, Statistics],
        ranges: Ranges,
        shapes: Shapes,
    ) -> None:
        self._graph, self._ranges, self._expected = graph, ranges, expected
        self._operands, self._roles = operands_of(graph), roles_of(graph)
        # No sample got there, or its weights were multiplied by zeros alone.
        self.unreached = {path for path in graph.layers if self._is_unreached(path, shapes)}
        drifts = drift.by_output(outputs)
        # The outputs in which nothing can be compared, and the layers that compute them.
        blank = [port for port in drift.ports if math.isnan(drifts.get(port.name, 0))]
        # Beside others, one that no input can change is of no concern.
        computed = [port for port in blank if port.tensor in self._roles.varying]
        self.blank = blank if len(blank) == len(drifts) else computed
        self._has_others = len(blank) < len(drifts)
        self._behind_blank = self._layers_before([port.tensor for port in self.blank])

        pieces: dict[str, Statistics] = {}
        for port in drift.ports:
            parts = {p.piece: x for p, x in outputs[port.name].items() if p.piece and not p.centred}
            pieces |= {p: x for p, x in parts.items() if p} or {
                port.tensor: outputs[port.name][WHOLE]
            }
        shown = [tensor for tensor, found in pieces.items() if found.squared_reference]
        self._shown = self._layers_before(shown, past_zeros=False) & self._operands.weighted
        # Such as an expert whose gate is always zero.
        self._silenced = (self._layers_before(pieces) & self._operands.weighted) - self._shown
        # Their own outputs leave nothing to compare either.
        self.blank_layers = set(filter(self._gives_nothing, self._behind_blank))
        self._replay, self._outputs = replay, [port.tensor for port in drift.ports]

    @functools.cached_property
    def unmeasured(self) -> set[str]:
        """The layers whose formats have no effect that these inputs could show."""
        given = self._replay.reference, self._replay.batches, self._outputs, self._shown
        ignored = self._replay.retrying(lambda: ignored_layers(*given))
        return self.unreached | self._behind_blank | self._silenced | ignored

    def narrowed(self, plan: Plan, trusted: Collection[Plan]) -> tuple[str, ...]:
        """Return the unmeasured layers that are in ``plan`` as in none of the trusted plans."""
        effective = self._operands.effective
        is_trusted = any(same_formats(plan, each) for each in trusted)
        return tuple(
            path
            for path in (() if is_trusted or not self.unmeasured else plan)
            if path in self.unmeasured
            and all(effective(path, plan[path]) != effective(path, x[path]) for x in trusted)
        )

    def drift(self, measured: float, narrowed: Collection[str]) -> float:
        """Return a run's drift, which is unmeasured if its plan affects a blank output."""
        is_known = measured == math.inf or self._behind_blank.isdisjoint(narrowed)
        return measured if is_known else math.nan

    def notes(self, narrowed: Collection[str]) -> list[str]:
        notes = [self.blank_note()] if self.blank else []
        if unseen := [path for path in narrowed if path not in self._behind_blank]:
            notes.append(
                f"No sample shows what the new formats do to {listing(unseen, 3)}, so the plan "
                "meets no budget. Add inputs that use those layers, or leave them as loaded."
            )
        return notes

    def blank_note(self) -> str:
        names = listing((repr(port.name) for port in self.blank), 3)
        advice = " If it does not matter, name the others in outputs=." * self._has_others
        return (
            f"In the reference, the output {names} is empty, zero or NaN for all inputs. "
            "With nothing to compare, its drift is unmeasured and meets no budget. Check the "
            f"weights, and give inputs for which the model has an answer.{advice}"
        )

    def _is_unreached(self, path: str, shapes: Shapes) -> bool:
        indices = self._graph.layers[path]
        nodes = [self._graph.nodes[index] for index in indices]
        ran = any((index, COMPARED) in self._expected for index in indices)
        if not ran and all(node.within for node in nodes):
            return True
        outputs = [name for node in nodes for name in node.outputs]
        if all(self._is_zero(name) and not math.prod(shapes.get(name, ())) for name in outputs):
            return True
        operands = [
            self._graph.nodes[index].inputs[slot]
            for index in indices
            for slot in self._operands.activations.get(index, ())
            if slot >= 0
        ]
        is_weighted = path in self._operands.weighted
        return is_weighted and bool(operands) and all(map(self._is_zero, operands))

    def _gives_nothing(self, path: str) -> bool:
        return all(map(self._is_zero, self._graph.nodes[self._graph.layers[path][-1]].outputs))

    def _is_zero(self, tensor: str) -> bool:
        """Whether it never had a finite value other than zero."""
        graph = self._graph
        if tensor not in self._roles.floats or tensor in self._roles.masks:
            return False
        while tensor in graph.producers and tensor not in self._expected:
            node = graph.nodes[graph.producers[tensor]]
            if node.operator.joins or not node.operator.moves or len(node.value_inputs()) != 1:
                return False  # It was not measured.
            tensor = node.value_inputs()[0]
        return not self._ranges.of(tensor)

    def _layers_before(self, tensors: Collection[str], *, past_zeros: bool = True) -> set[str]:
        graph, reached, pending = self._graph, set(tensors), list(tensors)
        layers = set()
        while pending:
            name = pending.pop()
            if (index := graph.producers.get(name)) is None:
                continue
            node = graph.nodes[index]
            if not past_zeros and name in self._expected and self._is_zero(name):
                continue
            layers.add(node.layer)
            shapes = node.operator.shapes
            read = {n for slot, n in enumerate(node.inputs) if slot not in shapes}
            read |= {graph.feedback.get(name, ""), node.within[0] if node.within else ""}
            pending += read - reached
            reached |= read
        return {layer for layer in layers if layer is not None}
