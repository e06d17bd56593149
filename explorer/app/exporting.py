"""Writing a model under a plan, or its report, in the format that the file's name asks for."""

import math
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.result import Result, format_bytes
from explorer.analysis.search.budget import is_measured
from explorer.app.naming import name_of
from explorer.errors import InputError
from explorer.formats.floats import FLOAT32
from explorer.gluon.mxnet.writer import SUFFIX
from explorer.graph.graph import Graph
from explorer.graph.recast import is_quantised, lossy_formats
from explorer.importers.models import Model
from explorer.plan.plan import PLAN_FILE, Plan, with_kv_cache, with_target
from explorer.runtime.compile import reference_plan
from explorer.storage.destinations import Destination
from explorer.storage.files import PathLike, as_path
from explorer.targets.base import Deployment, Sample, Target, Written
from explorer.targets.measurement import Runtime
from explorer.targets.registry import target_named, target_of


@dataclass(frozen=True, kw_only=True, repr=False)
class Export:
    """What was written. It can stand for the path of its first file, or of its folder."""

    paths: tuple[Path, ...]
    bytes: int  # Of the tensors, with their scales.
    dtypes: Mapping[str, int]  # How many tensors there are of each format, not counting scales.
    drift: float  # Of the plan, as the run measured it. NaN if nothing could be compared.
    harmful: int  # How many of the run's findings are not harmless.
    notes: tuple[str, ...]  # What will run it, how faithfully, and what the run noted.
    opset: int | None = None  # For ONNX.
    loads_in_onnxruntime: bool | None = None  # For ONNX, if ONNX Runtime is installed.
    runtime: Runtime | None = None  # What ONNX Runtime measured, if the file ran there.

    _folder: Path | None = None

    def __fspath__(self) -> str:
        return str(self._folder or self.paths[0])

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {dtype}" for dtype, count in self.dtypes.items()) or "no"
        files, size = self._folder or " and ".join(map(str, self.paths)), format_bytes(self.bytes)
        drift = "an unmeasured drift" if math.isnan(self.drift) else f"a drift of {self.drift:.2g}"
        harm = f" and {self.harmful} harmful finding{'s' * (self.harmful > 1)}" * bool(self.harmful)
        heading = f"Wrote {files}: {counts} tensors, {size}, with {drift}{harm}."
        return "\n".join((heading, *self.notes))


def export(
    model: Model, evaluator: Evaluator, plan: Plan, path: PathLike, *, overwrite: bool
) -> Export:
    check_export(path, plan.target, overwrite, model.sources)
    target = target_of(path, plan.target)
    target.check_model(model)
    cache = plan.kv_cache
    plan = with_kv_cache(plan, cache if target.takes_cache(cache) else None)
    run = evaluator.run(with_target(plan, target.measured_under(plan.target)))
    plan, evaluator = run.plan, evaluator.measuring(run.plan)
    wide = with_target(reference_plan(evaluator.graph, FLOAT32), plan.target)
    deployment = Deployment(
        evaluator.engine.deployed(plan, target),
        _recorded_drift(model, evaluator, run),
        model.properties,
        Sample(
            evaluator.batches,
            run.outputs,
            run.reference,
            evaluator.shapes,
            evaluator.device,
            run.drift,
            evaluator.drift_of,
        ),
        lambda: evaluator.engine.deployed(wide, target),
        model.origin,
    )
    written = target.write(deployment, _destinations(path, target.name, overwrite, model.sources))
    return _summary(replace(written, notes=[*written.notes, *_cache_notes(target, cache)]), run)


def measure(model: Model, evaluator: Evaluator, plan: Plan) -> Export:
    """Export a plan for its target to a scratch folder, for the sake of the summary."""
    if plan.target is None:
        raise InputError('Choose a target first, as in ex.target = "onnxruntime".')
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{target_named(plan.target).suffix}")
        return export(model, evaluator, plan, path, overwrite=False)


def report(
    model: Model, evaluator: Evaluator, plan: Plan, path: PathLike, *, overwrite: bool
) -> None:
    # matplotlib takes a moment to import.
    from explorer.ui.report import report_of

    destination = report_destination(path, overwrite, model.sources)
    destination.check()
    run = evaluator.run(plan)
    page = report_of(name_of(model), run.samples, run, model.sources)
    destination.write(page.encode(errors="replace"))


def report_destination(path: PathLike, overwrite: bool, sources: Sequence[PathLike]) -> Destination:
    from explorer.ui.report import REPORT

    return Destination(path, REPORT, overwrite, sources)


def check_export(
    path: PathLike, target: str | None, overwrite: bool, sources: Sequence[PathLike]
) -> None:
    """Raise if an export may not be written, as far as can be told before it is made."""
    for destination in target_of(path, target).certain(
        _destinations(path, target, overwrite, sources)
    ):
        destination.check()


def export_paths(path: PathLike, target: str | None) -> list[PathLike]:
    """Return every file that an export to ``path`` may write."""
    return [each.path for each in _destinations(path, target, False, ())]


def occupants(model: Model, path: PathLike, target: str | None = None) -> list[str]:
    """Say what the export, report or plan that ``path`` names would replace: a sentence a file.

    It raises for what even ``overwrite`` would not allow.
    """
    name = as_path(path).name.lower()
    if name.endswith((".html", ".htm")):
        destinations = [report_destination(path, True, model.sources)]
    elif name.endswith(".json") and not name.endswith(SUFFIX):
        destinations = [Destination(path, PLAN_FILE, True, model.sources)]
    else:
        destinations = _destinations(path, target, True, model.sources, model.graph)
    return [found for each in destinations if (found := each.occupant())]


def _destinations(
    path: PathLike,
    target: str | None,
    overwrite: bool,
    sources: Sequence[PathLike],
    graph: Graph | None = None,
) -> list[Destination]:
    """Return every file that an export may write, with the one that ``path`` names first."""
    found = target_of(path, target).destinations(as_path(path), graph)
    return [replace(each, overwrite=overwrite, sources=sources) for each in found]


def _cache_notes(target: Target, cache: str | None) -> list[str]:
    if not target.takes_cache(cache):
        return [f"It has no {cache} KV cache, so its drift is measured without that."]
    option = target.cache_options.get(cache or "")
    return [f"Its drift is with a {cache} KV cache, which takes {option}."] * bool(option)


def _recorded_drift(model: Model, evaluator: Evaluator, run: Result) -> float:
    """Return NaN unless the whole loss was measured.

    An export of an export must not pass off the little that it adds as the whole.
    """
    if not is_measured(run):
        return math.nan
    is_own_reference = (
        evaluator.engine.worker.reference.graph is model.graph and not evaluator.settings.original
    )
    if is_own_reference and is_quantised(model.graph):
        return math.nan
    if not (model.exported_drift and is_own_reference and lossy_formats(model.graph)):
        return run.drift
    return model.exported_drift if run.plan == model.graph.plan else math.nan


def _summary(written: Written, run: Result) -> Export:
    entries, first = written.entries, written.destinations[0]
    scales = {name for entry in entries.values() for name in entry.get("scales", ())}
    scales |= {entry.get("zero_points") for entry in entries.values()}
    formats = Counter(
        entries[name]["format"] if name in entries else array.dtype.name
        for name, array in written.tensors.items()
        if name not in scales
    )
    return Export(
        paths=tuple(Path(each.path) for each in written.destinations),
        bytes=sum(array.nbytes for array in written.tensors.values()),
        dtypes=dict(formats.most_common()),
        drift=run.drift,
        harmful=sum(not finding.harmless for finding in run.findings),
        notes=(*written.notes, *run.notes),
        opset=written.opset,
        loads_in_onnxruntime=written.loads_in_onnxruntime,
        runtime=written.runtime,
        _folder=Path(first.path).parent if first.makes_folder else None,
    )
