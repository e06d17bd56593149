"""Writing a model under a plan, in the format that the file's name asks for."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from explorer.analysis.result import Result, format_bytes
from explorer.analysis.study import Study
from explorer.errors import FileAccessError, InputError
from explorer.files import PathLike, as_path
from explorer.graph.recast import lossy_formats, recast
from explorer.io.castable.file import castable_content, write_castable
from explorer.io.castable.packing import Entries
from explorer.io.models import Model
from explorer.io.mxnet.from_graph import symbol_from_graph
from explorer.io.mxnet.writer import export_paths, write_export
from explorer.precision.plan import Plan

_SYMBOL = "-symbol.json"
_CASTABLE_NOTE = "explorer.load runs it, and a Block or a PyTorch module can take its weights."


@dataclass(frozen=True, kw_only=True, repr=False)
class Export:
    """What was written. It can stand for the path of its first file."""

    paths: tuple[Path, ...]
    bytes: int  # Of the tensors, with their scales.
    dtypes: Mapping[str, int]  # How many tensors there are of each format, not counting scales.
    drift: float  # Of the plan, as the run measured it.
    notes: tuple[str, ...]  # What will run it, how faithfully, and what the run noted.
    opset: int | None = None  # For ONNX.
    loads_in_onnxruntime: bool | None = None  # For ONNX, if ONNX Runtime is installed.

    def __fspath__(self) -> str:
        return str(self.paths[0])

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {dtype}" for dtype, count in self.dtypes.items()) or "no"
        files, size = " and ".join(map(str, self.paths)), format_bytes(self.bytes)
        heading = f"Wrote {files}: {counts} tensors, {size}, with a drift of {self.drift:.2g}."
        return "\n".join((heading, *self.notes))


def export(model: Model, study: Study, plan: Plan, path: PathLike, *, overwrite: bool) -> Export:
    target = as_path(path)
    writers = {".safetensors": _as_castable, ".onnx": _as_onnx}
    write = _as_symbol if target.name.endswith(_SYMBOL) else writers.get(target.suffix.lower())
    if write is None:
        raise InputError(
            f"Cannot tell a format from {target.name!r}. End it in .safetensors, .onnx or "
            f"{_SYMBOL}."
        )
    return write(model, study, study.run(plan), target, overwrite)


def _as_castable(model: Model, study: Study, run: Result, path: Path, overwrite: bool) -> Export:
    _check_not_sources((path,), model, overwrite)
    content = castable_content(recast(model.graph, run.plan), _recorded_drift(model, study, run))
    write_castable(path, content)
    return _summary((path,), content.tensors, content.entries, run, (_CASTABLE_NOTE,))


def _as_onnx(model: Model, study: Study, run: Result, path: Path, overwrite: bool) -> Export:
    # onnx takes a moment to import.
    from explorer.io.onnx.export.checked import Sample, write_onnx
    from explorer.io.onnx.export.model import check_formats

    check_paths = partial(_check_not_sources, model=model, overwrite=overwrite)
    check_paths((path,))
    graph = recast(model.graph, run.plan)
    check_formats(graph)
    content = castable_content(graph, _recorded_drift(model, study, run))
    content = replace(content, metadata={**model.properties, **content.metadata})
    sample = Sample(study.batches[0], run.outputs, run.reference, study.shapes, study.device)
    written = write_onnx(path, graph, content, sample, check_paths)
    summary = _summary(written.paths, content.tensors, content.entries, run, written.notes)
    return replace(summary, opset=written.opset, loads_in_onnxruntime=written.loads_in_onnxruntime)


def _as_symbol(model: Model, study: Study, run: Result, path: Path, overwrite: bool) -> Export:
    paths = export_paths(str(path).removesuffix(_SYMBOL))
    _check_not_sources(paths, model, overwrite)
    symbol, arrays = symbol_from_graph(model.graph, run.plan)
    write_export(paths, symbol, arrays)
    dtypes = {precision.dtype.name for precision in run.plan.values()}
    if "bfloat16" in dtypes:
        note = "It has bfloat16 layers, so it is for explorer.load and SymbolBlock, not for MXNet."
    elif "float16" in dtypes:
        note = (
            "It is for MXNet 1.9, whose CPU build loads float16 layers but does not run them all."
        )
    else:
        note = "It is for MXNet 1.9."
    return _summary(paths, arrays, {}, run, (note,))


def _recorded_drift(model: Model, study: Study, run: Result) -> float:
    """An export of an export must not pass off the little that it adds as the whole loss."""
    is_own_reference = study.station.reference.graph is model.graph
    if not (model.exported_drift and is_own_reference and lossy_formats(model.graph)):
        return run.drift
    loaded = model.graph.plan
    is_same = (run.plan, run.plan.calibration) == (loaded, loaded.calibration)
    return model.exported_drift if is_same else math.nan


def _check_not_sources(paths: tuple[Path, ...], model: Model, overwrite: bool) -> None:
    for path in () if overwrite else filter(os.path.exists, paths):
        if any(os.path.exists(source) and path.samefile(source) for source in model.sources):
            raise FileAccessError(
                f"{path} is what the model was loaded from, and narrowing it cannot be undone. "
                "Choose another name, or call export with overwrite=True."
            )


def _summary(
    paths: tuple[Path, ...],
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
        paths=paths,
        bytes=sum(array.nbytes for array in tensors.values()),
        dtypes=dict(formats.most_common()),
        drift=run.drift,
        notes=(*notes, *run.notes),
    )
