"""What ONNX Runtime makes of an export, as figures and as notes for its summary."""

import functools
import importlib.util
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from explorer.castable.file import castable_content
from explorer.errors import UnsupportedError, listing
from explorer.formats.floats import FLOAT16
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.runtime.batch_pass import Shapes
from explorer.runtime.compiled_plan import CompiledPlan
from explorer.runtime.fusion import ONNXRUNTIME
from explorer.targets.base import Arrays, Sample
from explorer.targets.measurement import Runtime
from explorer.targets.onnx.distance import distance
from explorer.targets.onnx.model import Draft, draft
from explorer.targets.onnx.runtime import Attempt, running
from explorer.targets.onnx.saving import write_unchecked

_NAME = "ONNX Runtime's CPU provider"
_NOISE = 1e-4  # Sums in another order differ by less.
_AGREEMENT = 0.1  # Between the run's drift and the runtime's.
_REMEDY = f'For a file that runs there as shown, and quickly, set ex.target = "{ONNXRUNTIME}".'


@dataclass(frozen=True)
class Check:
    notes: list[str]
    runs: bool | None = None  # None without ONNX Runtime.
    runtime: Runtime | None = None


def timed(graphs: Sequence[Graph], batch: Arrays, shapes: Shapes) -> list[Runtime]:
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, f"{number}.onnx") for number in range(len(graphs)))
        files = {
            path: _scratch(each, shapes, path) for path, each in zip(paths, graphs, strict=True)
        }
        with running(files, [batch]) as attempt:
            if not attempt.runtimes:
                reason = (
                    attempt.error or "it takes no NumPy arrays of its inputs' or outputs' types"
                )
                raise UnsupportedError(f"The model could not be timed in {_NAME}: {reason}.")
            return attempt.runtimes


def measured(
    path: Path, drafted: Draft, sample: Sample, expected: Arrays, float32: Graph | None
) -> Check:
    """Run a file on all inputs, beside the model in float32 if that is given."""
    compiled = drafted.compiled
    if importlib.util.find_spec("onnxruntime") is None:
        unknown = "ONNX Runtime is not installed, so whether it loads there is not known."
        return Check([unknown, *_without_the_target(compiled)])
    with tempfile.TemporaryDirectory() as folder:
        files = {path: drafted}
        if float32:
            wide = Path(folder, "float32.onnx")
            files[wide] = _scratch(float32, sample.shapes, wide)
        with running(files, sample.batches) as attempt:
            if attempt.error:
                failure = "loads in {}, but fails there" if attempt.loads else "does not load in {}"
                return Check([f"It {failure.format(_NAME)}: {attempt.error}."], False)
            if not attempt.runtimes:
                return Check([f"It loads in {_NAME}.", *_without_the_target(compiled)], True)
            return _compared(attempt, compiled, sample, expected)


def _scratch(graph: Graph, shapes: Shapes, path: Path) -> Draft:
    drafted = draft(graph, shapes, castable_content(graph, math.nan))
    write_unchecked(drafted, path)
    return replace(drafted, contents={})


def _compared(attempt: Attempt, compiled: CompiledPlan, sample: Sample, expected: Arrays) -> Check:
    names = _repeatable_outputs(compiled.graph)

    def outputs(file: int, batch: int) -> Arrays:
        return {name: y for name, y in attempt.outputs(file, batch).items() if name in names}

    def with_drift(file: int, runtime: Runtime) -> Runtime:
        own = functools.partial(outputs, file)
        return replace(
            runtime, drift=sample.drift_of(own) if len(names) == len(expected) else math.nan
        )

    runtime, *others = (with_drift(*each) for each in enumerate(attempt.runtimes))
    runtime = replace(runtime, float32=others[0] if others else None)
    notes = [f"It loads in {_NAME}.", repr(runtime)]
    if random := len(expected) - len(names):
        which = f"{random} of its outputs" if names else "its outputs"
        notes.append(f"It draws its own random numbers there, so {which} could not be compared.")
    ours, reference, theirs = (
        [each[name] for name in names] for each in (expected, sample.reference, outputs(0, 0))
    )
    is_known = not math.isnan(runtime.drift + sample.drift)
    if is_known and not np.isclose(runtime.drift, sample.drift, _AGREEMENT, _NOISE):
        notes.append(f"That is not the drift of {sample.drift:.2g} that the run showed.")
    elif names and (off := distance(ours, theirs)) > 2 * distance(reference, ours) + _NOISE:
        how = (
            f"{off:.2g} from the run's"
            if off < math.inf
            else "unlike the run's in shape, NaNs or infinities"
        )
        notes.append(f"Its outputs for the first batch are {how}.")
    graph, products = compiled.graph, operands_of(compiled.graph).activations
    if slow := [
        path
        for path in runtime.float_layers
        if all(compiled.steps[i].narrows for i in graph.layers[path] if i in products)
    ]:
        notes.append(f"It has no integer kernel for the formats of {listing(slow, 3)}.")
    return Check([*notes, *_without_the_target(compiled)], True, runtime)


def _without_the_target(compiled: CompiledPlan) -> list[str]:
    """Say what ONNX Runtime does to a file that was not made for it."""
    if compiled.plan.target == ONNXRUNTIME:
        return []
    notes, precisions = [], compiled.plan.values()
    steps = zip(compiled.graph.nodes, compiled.steps, strict=True)
    if any(node.layer and FLOAT16 in step.writes for node, step in steps):
        notes.append(
            f"{_NAME} computes most float16 operators in float32, which hides rounding and "
            "overflow that a GPU would show."
        )
    if not any(
        x.format.element.is_integer for step in compiled.steps for x in step.narrows.values()
    ):
        return notes
    inputs = {each.inputs.element.name for each in precisions if each.inputs}
    if "int8" in inputs and "uint8" not in inputs:
        notes.append("On x86 processors without VNNI, ONNX Runtime's int8 products can saturate.")
    return [*notes, _REMEDY]


def _repeatable_outputs(graph: Graph) -> list[str]:
    """Return the names of the outputs that depend on no random operator."""
    random: set[str] = set()
    for unit in graph.units:
        draws = any(graph.nodes[index].operator.draws for index in unit.nodes)
        if draws or not random.isdisjoint(unit.inputs):
            random.update(unit.outputs)
    return [port.name for port in graph.outputs if port.tensor not in random]
