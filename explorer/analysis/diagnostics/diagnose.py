"""Turning a run's statistics into its findings and the figures of its layers."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping

from explorer.analysis.diagnostics.ablations import Ablations
from explorer.analysis.diagnostics.clipping import clips_of
from explorer.analysis.diagnostics.coverage import Coverage
from explorer.analysis.diagnostics.findings import Finding, findings_of
from explorer.analysis.diagnostics.layer_result import LayerResult
from explorer.analysis.diagnostics.lineage import Lineage
from explorer.analysis.diagnostics.local_errors import LocalErrors
from explorer.analysis.diagnostics.ranges import Ranges
from explorer.analysis.diagnostics.root_causes import RootCauseAnalysis
from explorer.analysis.diagnostics.violations import Fault, RangeViolations
from explorer.analysis.memory import bytes_by_layer
from explorer.devices.statistics import Statistics
from explorer.formats.floats import FLOAT32, widest
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.graph.roles import roles_of
from explorer.objectives.drift import Drift
from explorer.objectives.parts import Parts
from explorer.plan.calibration import BIAS, METHODS
from explorer.runtime.batch_pass import Shapes
from explorer.runtime.measurements import COMPARED, Tag
from explorer.runtime.program import Program
from explorer.runtime.replay import Replay
from explorer.runtime.worker import Cancel

_NOTHING = Statistics()


class Diagnostics:
    """Diagnoses runs against the reference, whose statistics are ``expected`` and ``outputs``.

    ``lock`` is that of the runs.
    """

    def __init__(
        self,
        graph: Graph,
        replay: Replay,
        drift: Drift,
        expected: Mapping[Tag, Statistics],
        outputs: Mapping[str, Parts],
        shapes: Shapes,
        lock: threading.RLock,
        *,
        from_pytorch: bool,
    ) -> None:
        self.ranges = Ranges(graph, replay.batches, expected)
        self.lineage = Lineage(graph)
        self.coverage = Coverage(graph, replay, drift, outputs, expected, self.ranges, shapes)
        self.ablations = Ablations(replay, drift, lock)
        self.reference = replay.reference
        dtypes = {precision.dtype for precision in self.reference.plan.values()}
        self._reference_dtype = widest((FLOAT32, *dtypes))
        self.local_errors = LocalErrors(replay, self.lineage, lock)
        self._expected, self.shown_shapes, self._from_pytorch = expected, shapes, from_pytorch

    def diagnose(
        self,
        program: Program,
        found: Mapping[Tag, Statistics],
        drifts: Mapping[str, float],
        cancelled: Cancel,
    ) -> tuple[list[Finding], Callable[[], dict[str, LayerResult]]]:
        """Return a run's findings, and what builds its layers. ``drifts`` are by output."""
        graph = program.graph
        violations = RangeViolations(program, found, self._expected, self.ranges)
        by_tensor = {p.tensor: drifts[p.name] for p in graph.outputs if drifts.get(p.name, -1) >= 0}
        analysis = RootCauseAnalysis(
            program,
            self.reference,
            found,
            by_tensor,
            violations,
            ranges=self.ranges,
            lineage=self.lineage,
            ablations=self.ablations,
            cancelled=cancelled,
        )
        clips = clips_of(program, found)
        findings = findings_of(
            graph,
            analysis.verdicts(),
            clips,
            reference_dtype=self._reference_dtype,
            from_pytorch=self._from_pytorch,
            half_cached={i for i, step in enumerate(program.compiled.steps) if step.cached}
            if program.plan.kv_cache == "float16"
            else (),
        )
        overflows: Counter[str | None] = Counter()
        for each in violations.all:
            if each.fault in (Fault.TOO_LARGE, Fault.INFINITE):
                overflows[graph.nodes[each.location.node].layer] += each.count
        clipped: Counter[str | None] = Counter()
        for clip in clips:
            clipped[graph.nodes[clip.node].layer] += int(clip.found.overflows)
        given = program, found, by_tensor, overflows, clipped
        return findings, lambda: self._layer_results(*given)

    def _headroom(self, program: Program, path: str, absmax: float) -> float:
        """Return a layer's headroom, by the reference's values or the run's if larger."""
        dtype = program.plan[path].dtype
        if path in program.plan.upcasts:
            return self.ranges.headroom_as_assigned(path, program.compiled)
        own = dtype.max / absmax if 0 < absmax < math.inf else math.inf
        return min(self.ranges.headroom(path, dtype), own)

    def _layer_results(
        self,
        program: Program,
        statistics: Mapping[Tag, Statistics],
        outputs: Mapping[str, float],
        overflows: Counter[str | None],
        clipped: Counter[str | None],
    ) -> dict[str, LayerResult]:
        graph, roles, shapes = program.graph, roles_of(program.graph), self.shown_shapes
        sizes = bytes_by_layer(program.compiled)
        local_errors = functools.cache(functools.partial(self.local_errors.of, program))
        # A layer that gives an output shows that output's drift, with its parts.
        final = {_unmoved(graph, tensor): drift for tensor, drift in outputs.items()}
        refined: dict[str, set[str]] = {}
        for fit in program.compiled.fits:
            for path in fit.layers:
                refined.setdefault(path, set()).update(fit.methods)
        for node, step in zip(graph.nodes, program.compiled.steps, strict=True):
            if step.corrections:  # A BatchNorm may hold the correction of the product before it.
                refined.setdefault(str(node.layer), set()).add(BIAS)
        results = {}
        for path, indices in graph.layers.items():
            nodes = [graph.nodes[index] for index in indices]
            found = {n: statistics.get(n, _NOTHING) for node in nodes for n in node.outputs}
            layer_outputs = [name for name in found if name in roles.layer_outputs] or [
                nodes[-1].outputs[0]
            ]
            fmt = program.compiled.formats.get(layer_outputs[-1])
            bits = fmt.bits if fmt else 8 * roles.dtypes[layer_outputs[-1]].itemsize
            measured = path not in self.coverage.unreached and any(
                graph.nodes[index].within is None or (index, COMPARED) in statistics
                for index in indices
            )
            ran = any(name in statistics for name in found) or measured
            absmax = _absmax(list(found.values())) if ran else math.nan
            drift = max(
                max(self.lineage.drift(n, statistics), final.get(n, 0)) for n in layer_outputs
            )
            measured &= bool(drift) or path not in self.coverage.blank_layers
            results[path] = LayerResult(
                kind=kind_of([node.op for node in nodes]),
                dtype=program.plan[path].dtype,
                precision=program.plan[path],
                effective=operands_of(graph).effective(path, program.plan[path]),
                refined=tuple(each for each in METHODS if each in refined.get(path, ())),
                shape=shapes.get(layer_outputs[-1], ()),
                bytes=sizes[path],
                output_bytes=math.prod(shapes.get(layer_outputs[-1], (0,))) * bits // 8,
                drift=drift if measured else math.nan,
                inherited=self.lineage.inherited(path, statistics) if measured else math.nan,
                headroom=self._headroom(program, path, absmax) if ran else math.nan,
                measured=measured,
                absmax=absmax,
                overflows=overflows[path],
                clipped=clipped[path],
                nans=int(sum(found[name].nans for name in layer_outputs)),
                _own=_entry(local_errors, path) if measured else lambda: math.nan,
            )
        return results


def _unmoved(graph: Graph, tensor: str) -> str:
    """Return the tensor that another is just a view of."""
    while (index := graph.producers.get(tensor)) is not None:
        node = graph.nodes[index]
        if node.layer is not None or not (node.operator.views or node.op == "Transpose"):
            break
        tensor = node.inputs[0]
    return tensor


def _entry(table: Callable[[], Mapping[str, float]], path: str) -> Callable[[], float]:
    # A plain function, which `dataclasses.asdict` passes on without copying the model behind it.
    return lambda: table()[path]


def kind_of(ops: list[str]) -> str:
    distinct = list(dict.fromkeys(ops))
    return " + ".join(distinct) if len(distinct) < 3 else f"{len(ops)} operators"


def _absmax(found: list[Statistics]) -> float:
    """Return the largest magnitude, preferring a value that overflowed to its infinity."""
    largest = max(each.absmax for each in found)
    if any(each.overflows for each in found):
        return largest
    if any(each.infinities for each in found):
        return math.inf
    return math.nan if not largest and any(each.nans for each in found) else largest
