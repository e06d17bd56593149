"""Writing an ONNX export, and trying it on a batch before it replaces anything."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from explorer.castable.file import Content
from explorer.devices import CPU
from explorer.errors import ExplorerError, FileAccessError, UnsupportedError, listing
from explorer.formats.floats import format_of
from explorer.graph.graph import Graph
from explorer.importers.onnx import record
from explorer.importers.onnx.reader import graph_from_model
from explorer.runtime.compile import compile
from explorer.runtime.executor import Executor
from explorer.storage.destinations import Destination
from explorer.targets.base import Deployment, Sample, Written
from explorer.targets.onnx.distance import distance_of_one
from explorer.targets.onnx.measuring import measured
from explorer.targets.onnx.model import draft
from explorer.targets.onnx.runtime import Outputs
from explorer.targets.onnx.saving import needed, saving
from explorer.targets.onnx.tensorrt import tensorrt_notes
from explorer.targets.onnx.unpacking import is_foreign

_LEAST_TOLERANCE = 1e-3


def write_onnx(
    destinations: Sequence[Destination], deployment: Deployment, content: Content, *, compares: bool
) -> Written:
    """Write a graph under its own plan. ``destinations`` are the model's and its data's.

    With ``compares``, the model in float32 is timed beside it.
    """
    drafted = draft(deployment.graph, deployment.sample.shapes, content)
    graph, sample = drafted.compiled.graph, deployment.sample
    destinations, opset = needed(drafted, destinations), drafted.model.opset_import[0].version
    expected = _as_declared(graph, sample.outputs)
    with saving(drafted, destinations) as copy:
        unchecked = _read_back(copy, Path(destinations[0].path), graph, sample, expected)
        check = measured(
            copy, drafted, sample, expected, deployment.float32() if compares else None
        )
    formats = drafted.compiled.formats
    has_own = len(drafted.model.opset_import) > 1
    notes = [
        f"It is valid ONNX, of opset {opset}"
        + (", with ONNX Runtime's own operators." if has_own else "."),
        *unchecked,
        *check.notes,
        *tensorrt_notes(drafted.compiled),
    ]
    if rounded := [
        f"{port.name} ({port.dtype})"
        for port in graph.outputs
        if (own := format_of(port.dtype)) and own.bits < 32 and not own.holds(formats[port.tensor])
    ]:
        notes.append(f"Outputs keep the model's types, which rounds {listing(rounded)} once more.")
    layouts = (layout for _, layout in drafted.compiled.fitted)
    if foreign := sorted({x.format.element.name for x in layouts if is_foreign(x.format.element)}):
        notes.append(
            f"ONNX has no {listing(foreign)}, so a runtime widens those to 8 bits on loading."
        )
    tensors, entries = content.tensors, content.entries
    return Written(destinations, tensors, notes, entries, opset, check.runs, check.runtime)


def _as_declared(graph: Graph, outputs: Outputs) -> Outputs:
    """Return the run's outputs in the graph's order, rounded to the types that it declares."""
    formats = {port.name: format_of(port.dtype) for port in graph.outputs}
    return {
        name: CPU.round(outputs[name], fmt) if fmt else outputs[name]
        for name, fmt in formats.items()
    }


def _read_back(
    copy: Path, target: Path, graph: Graph, sample: Sample, expected: Outputs
) -> list[str]:
    """Reload the file from its metadata, then run its plain ONNX nodes. Return any caveat."""
    model = onnx.load_model_from_string(copy.read_bytes())
    again = record.read(model, copy)
    if again is None or again.graph.plan != graph.plan:
        raise FileAccessError(f"{target} did not read back as written. Nothing was changed.")
    del again
    try:
        nodes = graph_from_model(model, copy)
        del model
        feeds = {port.tensor: sample.batches[0][port.name] for port in nodes.inputs}
        wanted = [port.tensor for port in nodes.outputs]
        found = Executor(nodes, sample.device).run(compile(nodes, nodes.plan), feeds, wanted)
        outputs = list(map(sample.device.download, found))
    except (UnsupportedError, MemoryError) as error:
        return [f"Its nodes could not be run here as a check. {str(error) or 'Memory ran out.'}"]
    except ExplorerError as error:
        raise _unfaithful(target, str(error)) from error
    for port, want, y in zip(graph.outputs, expected.values(), outputs, strict=True):
        # A sum in another order can flip a rounding, and that spreads as far as the drift does.
        allowed = 2 * distance_of_one(sample.reference[port.name], want) + _LEAST_TOLERANCE
        if (off := distance_of_one(want, y)) > allowed:
            finding = f"Its output {port.name!r} is {off:.2g} from the run's."
            if not _chooses_among_rounded(graph):
                raise _unfaithful(target, finding)
            return [f"{finding} A last bit may have tipped one of the model's choices."]
    return []


def _chooses_among_rounded(graph: Graph) -> bool:
    """Whether an ArgMax or the like may follow coarse rounding, so that no tolerance holds."""
    is_coarse = any(each.dtype.bits < 32 or each.inputs for each in graph.plan.values())
    return is_coarse and any(node.layer and node.operator.decides for node in graph.nodes)


def _unfaithful(target: Path, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"As ONNX, the model does not behave as it does here, so {target} was not written. "
        f"{reason} Export it as .safetensors."
    )
