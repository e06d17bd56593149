"""Writing a model under a plan, or its report, in the format that the file's name asks for."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.result import Result, format_bytes
from explorer.analysis.search.budget import is_measured
from explorer.app.naming import name_of
from explorer.castable.file import CASTABLE, castable_content, write_castable
from explorer.castable.tensors import Entries
from explorer.errors import InputError
from explorer.gluon.mxnet.from_graph import symbol_from_graph
from explorer.gluon.mxnet.writer import SUFFIX, symbol_destinations, write_export
from explorer.graph.recast import lossy_formats, recast
from explorer.importers.models import Model
from explorer.plan.plan import PLAN_FILE, Plan
from explorer.storage.destinations import Destination
from explorer.storage.files import PathLike, as_path

_CASTABLE_NOTE = "explorer.load runs it, and a Block or a PyTorch module can take its weights."


@dataclass(frozen=True, kw_only=True, repr=False)
class Export:
    """What was written. It can stand for the path of its first file."""

    paths: tuple[Path, ...]
    bytes: int  # Of the tensors, with their scales.
    dtypes: Mapping[str, int]  # How many tensors there are of each format, not counting scales.
    drift: float  # Of the plan, as the run measured it. NaN if nothing could be compared.
    harmful: int  # How many of the run's findings are not harmless.
    notes: tuple[str, ...]  # What will run it, how faithfully, and what the run noted.
    opset: int | None = None  # For ONNX.
    loads_in_onnxruntime: bool | None = None  # For ONNX, if ONNX Runtime is installed.

    def __fspath__(self) -> str:
        return str(self.paths[0])

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {dtype}" for dtype, count in self.dtypes.items()) or "no"
        files, size = " and ".join(map(str, self.paths)), format_bytes(self.bytes)
        drift = "an unmeasured drift" if math.isnan(self.drift) else f"a drift of {self.drift:.2g}"
        harm = f" and {self.harmful} harmful finding{'s' * (self.harmful > 1)}" * bool(self.harmful)
        heading = f"Wrote {files}: {counts} tensors, {size}, with {drift}{harm}."
        return "\n".join((heading, *self.notes))


def export(
    model: Model, evaluator: Evaluator, plan: Plan, path: PathLike, *, overwrite: bool
) -> Export:
    check_export(path, overwrite, model.sources)
    writers = {".safetensors": _as_castable, ".onnx": _as_onnx, SUFFIX: _as_symbol}
    destinations = _destinations(path, overwrite, model.sources)
    return writers[_format(path)](model, evaluator, evaluator.run(plan), destinations)


def report(
    model: Model, evaluator: Evaluator, plan: Plan, path: PathLike, *, overwrite: bool
) -> None:
    # matplotlib takes a moment to import.
    from explorer.ui.report import report_of

    destination = report_destination(path, overwrite, model.sources)
    destination.check()
    page = report_of(name_of(model), evaluator.samples, evaluator.run(plan), model.sources)
    destination.write(page.encode(errors="replace"))


def report_destination(path: PathLike, overwrite: bool, sources: Sequence[PathLike]) -> Destination:
    from explorer.ui.report import REPORT

    return Destination(path, REPORT, overwrite, sources)


def check_export(path: PathLike, overwrite: bool, sources: Sequence[PathLike]) -> None:
    """Raise if an export may not be written, as far as can be told before it is made."""
    destinations = _destinations(path, overwrite, sources)
    # Whether ONNX needs its second file depends on the plan.
    for destination in destinations[:1] if _format(path) == ".onnx" else destinations:
        destination.check()


def export_paths(path: PathLike) -> list[PathLike]:
    """Return every file that an export to ``path`` may write."""
    return [each.path for each in _destinations(path, False, ())]


def occupants(model: Model, path: PathLike) -> list[str]:
    """Say what the export, report or plan that ``path`` names would replace: a sentence a file.

    It raises for what even ``overwrite`` would not allow.
    """
    name = as_path(path).name.lower()
    if name.endswith((".html", ".htm")):
        destinations = [report_destination(path, True, model.sources)]
    elif name.endswith(".json") and not name.endswith(SUFFIX):
        destinations = [Destination(path, PLAN_FILE, True, model.sources)]
    else:
        destinations = _destinations(path, True, model.sources)
        if name.endswith(".onnx") and _is_always_inline(model):
            del destinations[1:]
    return [found for each in destinations if (found := each.occupant())]


def _is_always_inline(model: Model) -> bool:
    from explorer.targets.onnx.saving import LARGEST_INLINE_FILE

    widest = np.dtype(np.float64).itemsize
    return sum(widest * x.size for x in model.graph.stored.values()) <= LARGEST_INLINE_FILE


def _format(path: PathLike) -> str:
    name = as_path(path).name
    for ending in (".safetensors", ".onnx", SUFFIX):
        if name.lower().endswith(ending):
            return ending
    raise InputError(
        f"Cannot tell a format from {name!r}. End it in .safetensors, .onnx or {SUFFIX}."
    )


def _destinations(
    path: PathLike, overwrite: bool, sources: Sequence[PathLike]
) -> list[Destination]:
    """Return every file that an export may write, with the one that ``path`` names first."""
    found: Sequence[Destination] = [Destination(as_path(path), CASTABLE)]
    if _format(path) == SUFFIX:
        found = symbol_destinations(as_path(path))
    elif _format(path) == ".onnx":
        # onnx takes a moment to import.
        from explorer.targets.onnx.saving import onnx_destinations

        found = onnx_destinations(as_path(path))
    return [replace(each, overwrite=overwrite, sources=sources) for each in found]


def _as_castable(
    model: Model, evaluator: Evaluator, run: Result, files: list[Destination]
) -> Export:
    content = castable_content(
        recast(model.graph, run.plan), _recorded_drift(model, evaluator, run)
    )
    write_castable(files[0], content)
    return _summary(files, content.tensors, content.entries, run, (_CASTABLE_NOTE,))


def _as_onnx(model: Model, evaluator: Evaluator, run: Result, files: list[Destination]) -> Export:
    from explorer.targets.onnx.checked import Sample, write_onnx
    from explorer.targets.onnx.model import check_formats

    graph = recast(model.graph, run.plan)
    check_formats(graph)
    content = castable_content(graph, _recorded_drift(model, evaluator, run))
    content = replace(content, metadata={**model.properties, **content.metadata})
    sample = Sample(
        evaluator.batches[0], run.outputs, run.reference, evaluator.shapes, evaluator.device
    )
    written = write_onnx(files, graph, content, sample)
    summary = _summary(written.destinations, content.tensors, content.entries, run, written.notes)
    return replace(summary, opset=written.opset, loads_in_onnxruntime=written.loads_in_onnxruntime)


def _as_symbol(model: Model, evaluator: Evaluator, run: Result, files: list[Destination]) -> Export:
    symbol, arrays = symbol_from_graph(model.graph, run.plan)
    write_export(files, symbol, arrays)
    dtypes = {precision.dtype.name for precision in run.plan.values()}
    if "bfloat16" in dtypes:
        note = "It has bfloat16 layers, so it is for explorer.load and SymbolBlock, not for MXNet."
    elif "float16" in dtypes:
        note = (
            "It is for MXNet 1.9, whose CPU build loads float16 layers but does not run them all."
        )
    else:
        note = "It is for MXNet 1.9."
    return _summary(files, arrays, {}, run, (note,))


def _recorded_drift(model: Model, evaluator: Evaluator, run: Result) -> float:
    """Return NaN unless the whole loss was measured.

    An export of an export must not pass off the little that it adds as the whole.
    """
    if not is_measured(run):
        return math.nan
    is_own_reference = evaluator.worker.reference.graph is model.graph
    if not (model.exported_drift and is_own_reference and lossy_formats(model.graph)):
        return run.drift
    loaded = model.graph.plan
    is_same = (run.plan, run.plan.calibration) == (loaded, loaded.calibration)
    return model.exported_drift if is_same else math.nan


def _summary(
    files: Sequence[Destination],
    tensors: Mapping[str, np.ndarray],
    entries: Entries,
    run: Result,
    notes: tuple[str, ...],
) -> Export:
    scales = {name for entry in entries.values() for name in entry.get("scales", ())}
    formats = Counter(
        entries[name]["format"] if name in entries else array.dtype.name
        for name, array in tensors.items()
        if name not in scales
    )
    return Export(
        paths=tuple(Path(each.path) for each in files),
        bytes=sum(array.nbytes for array in tensors.values()),
        dtypes=dict(formats.most_common()),
        drift=run.drift,
        harmful=sum(not finding.harmless for finding in run.findings),
        notes=(*notes, *run.notes),
    )
