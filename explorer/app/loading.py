"""``explorer.load``: a model, its data and its reference, checked and put on a device."""

import math
import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from explorer.analysis.evaluator import Dataset, Evaluator, Settings
from explorer.analysis.original import NOTE, Original
from explorer.analysis.refinement.refiner import Refiner
from explorer.app.clusters import Clusters
from explorer.app.explorer import Explorer
from explorer.app.naming import name_of
from explorer.app.session import Session
from explorer.devices import Device, select_device
from explorer.errors import InputError, PlanError
from explorer.formats.floats import FLOAT32, FLOAT64, parse_format
from explorer.gluon.importing import open_block
from explorer.gluon.mxnet.model import read_symbol_model
from explorer.graph.graph import Graph
from explorer.graph.recast import is_quantised, lossy_formats
from explorer.importers.checkpoints.reader import is_json_object
from explorer.importers.data.binding import ByName, Given
from explorer.importers.data.preprocessing import Preprocessing, Vocabulary
from explorer.importers.data.reader import Data, read_data
from explorer.importers.huggingface.processors.sidecar_files import preprocessing_beside
from explorer.importers.huggingface.processors.texts import Tokenizer
from explorer.importers.input_checks import check_token_ids, explaining_layout
from explorer.importers.model_files import read_model, with_batches
from explorer.importers.models import Model
from explorer.importers.plain_run import run_reference
from explorer.importers.recognition import as_module_source, located
from explorer.importers.teacher_forcing import bound_with_answers
from explorer.nn import Block
from explorer.objectives.drift import judged_outputs
from explorer.objectives.metrics import Metric
from explorer.plan.plan import Plan
from explorer.progress import progress
from explorer.runtime.batch_pass import Batch
from explorer.runtime.compile import reference_plan
from explorer.runtime.engine import Engine
from explorer.runtime.garbage import rare_full_collections
from explorer.runtime.worker import LocalWorker
from explorer.storage.files import PathLike, existing_file, read_bytes
from explorer.targets.registry import target_named
from explorer.ui.preview import previewing


@rare_full_collections()
def load(
    model: object,
    checkpoint: PathLike | None = None,
    *,
    inputs: Any = None,
    labels: Any = None,
    calibration: Any = None,
    outputs: str | Sequence[str] | None = None,
    target: str | None = None,
    metric: Metric | None = None,
    device: str = "auto",
    reference: Any = None,
    cache_bytes: int | None = None,
    revision: str | None = None,
) -> Explorer:
    """Load a model, run its reference, and return an Explorer.

    Args:
        model: A Block, a PyTorch module, a Hugging Face id or folder, or the path of an ONNX
            file, an MXNet ``-symbol.json`` or an exported ``.safetensors``. A Block or a module
            is left as it was.
        checkpoint: Weights for a model that is not a whole file. Its dtypes become the loaded plan.
        inputs: An array, a tuple of arrays by position, a dict by input name, the path of a
            ``.npy`` or ``.npz`` file, or a list of any of these as batches; a DataLoader; a list
            of texts or a text file; chat messages, as lists or a ``.jsonl`` file; a CSV file of
            texts or numbers; or images or sounds, as files or a folder. Without them, seeded
            random ones are used.
        labels: Class numbers or names for accuracy: an array, a ``.npy``, text or CSV file, or a
            list for batches. False leaves out those that come with the inputs.
        calibration: Other data, in any form that ``inputs`` takes, for the ranges of inputs and for
            ``refine``. No figure is measured on it.
        outputs: The names of the outputs on which a plan is judged. By default all are, or a
            sentence-transformers model's pooled embedding.
        target: The runtime or file format that runs predict, and that ``search`` and ``export``
            are for: see ``Explorer.target``.
        metric: ``metric(outputs, reference, labels)`` gives a number for one batch, from two
            dicts of arrays and its labels or None. ``result.metric`` is the mean over samples.
        device: ``"cpu"``, ``"gpu"``, or ``"auto"`` for a GPU if one answers.
        reference: ``"float32"`` or ``"float64"``; or the original of a model that was narrowed,
            as a model or a ``(model, checkpoint)`` pair. Its graph may differ, as after another
            tool's quantiser, if its inputs and outputs have the same names.
        cache_bytes: The memory for activations and copies of weights that are kept between runs.
            By default, all Explorers share a quarter of what is free.
        revision: The branch, tag or commit of a Hugging Face id.
    """
    chosen = select_device(device)
    if target is not None:
        target_named(target)
    if cache_bytes is not None and not (
        isinstance(cache_bytes, numbers.Real) and 0 <= cache_bytes < 2**63
    ):
        raise InputError(f"cache_bytes must be a number of bytes, not {cache_bytes!r}.")
    if metric is not None and not callable(metric):
        raise InputError(f"metric must be a function (outputs, reference, labels), not {metric!r}.")
    if inputs is None and labels is not None:
        raise InputError("labels were given without the inputs that they belong to.")
    budget = None if cache_bytes is None else int(cache_bytes)
    model = located(model, revision)
    source, data = _source(model, chosen), None
    if inputs is not None:
        data = read_data(inputs, labels, source.preprocessing(), any_targets=metric is not None)
    given = data.batches if data else None
    opened, batches = source.open(checkpoint, given)
    if target is not None:
        target_named(target).check_model(opened)
    wide, plan = _reference(reference, opened, batches[0], given, chosen)
    original, known = wide.graph, source.preprocessing()
    read = *opened.sources, *wide.sources, *(data or known).sources
    opened = replace(opened, sources=tuple(dict.fromkeys(read)))
    notes = _notes(opened, original, None if data else batches[0])
    judged, apart = judged_outputs(opened.graph, outputs), None
    if original is not opened.graph and _structure(original) != _structure(opened.graph):
        apart = Original(original, opened.graph, judged, chosen)
        original, plan = opened.graph, reference_plan(opened.graph)
        notes.append(NOTE)
    with (
        progress("Running the reference"),
        previewing(name_of(opened), opened.graph),
        explaining_layout(batches[0], partial(run_reference, opened.graph)),
    ):
        notes += check_token_ids(opened.graph, batches)
        fitted_to = _calibration(calibration, opened.graph, known, chosen)
        worker = LocalWorker(opened.graph, original, plan, chosen, budget)
        engine = Engine(worker, fitted_to.batches if fitted_to else batches)
        notes += fitted_to.notes if fitted_to else ()
        settings = Settings(judged, metric, source.is_pytorch, apart)
        evaluator = Evaluator(engine, _dataset(batches, data, notes), settings)
    engine.calibrator.refiner = refiner = Refiner(
        engine,
        settings.outputs,
        fitted_to and fitted_to.batches,
        batches if data else None,
        evaluator.padding,
    )
    read = *opened.sources, *(fitted_to.sources if fitted_to else ())
    tokenizer = known.texts if isinstance(known.texts, Tokenizer) else None
    vocabulary = Vocabulary(known.classes, known.text_of, tokenizer)
    opened = replace(opened, vocabulary=vocabulary, sources=tuple(dict.fromkeys(read)))
    more_data = partial(_more_data, evaluator, known)
    return Explorer(
        Session(opened, evaluator, refiner, more_data, target or opened.graph.plan.target),
        Clusters(engine, device, budget),
    )


class _Calibration(NamedTuple):
    batches: Sequence[Batch]
    notes: list[str]
    sources: Sequence[Path]


def _calibration(
    given: Any, graph: Graph, preprocessing: Preprocessing, device: Device
) -> _Calibration | None:
    if given is None:
        return None
    try:
        data = read_data(given, False, preprocessing)
        batches, _ = bound_with_answers(graph, data.batches, device)
        check_token_ids(graph, batches)
    except InputError as error:
        raise InputError(f"In the calibration data: {error}") from error
    return _Calibration(
        batches, [f"In the calibration data: {x}" for x in data.notes], data.sources
    )


def _more_data(
    evaluator: Evaluator, preprocessing: Preprocessing, inputs: Any, labels: Any
) -> Evaluator:
    """Return an evaluator of the same model on other data."""
    any_targets = evaluator.settings.metric is not None
    data = read_data(inputs, labels, preprocessing, any_targets=any_targets)
    batches, _ = bound_with_answers(evaluator.graph, data.batches, evaluator.device)
    check_token_ids(evaluator.graph, batches)
    return Evaluator(evaluator.engine, _dataset(batches, data, ()), evaluator.settings)


def _dataset(batches: Sequence[Batch], data: Data | None, notes: Sequence[str]) -> Dataset:
    if data is None:
        return Dataset(batches, notes=notes)
    return Dataset(batches, data.labels_for(batches), data.assumed_classes, (*data.notes, *notes))


class _Source(NamedTuple):
    open: Callable[[PathLike | None, list[Given] | None], tuple[Model, Sequence[Batch]]]
    preprocessing: Callable[[], Preprocessing]
    is_pytorch: bool = False


def _source(model: object, device: Device, like: Graph | None = None) -> _Source:
    if isinstance(model, Block):
        return _Source(partial(open_block, model), Preprocessing)
    if module := as_module_source(model, like):
        return _Source(partial(module.open, device=device), module.preprocessing, is_pytorch=True)
    if isinstance(model, str | os.PathLike):
        return _Source(
            partial(_open_file, model, device, like),
            lambda: preprocessing_beside(existing_file(model)),
        )
    raise InputError(
        "The model must be a Block or the path of a model file, a PyTorch module or a Hugging "
        f"Face id, not {type(model).__name__}. Export a model of another framework to ONNX first."
    )


def _open_file(
    model: PathLike,
    device: Device,
    like: Graph | None,
    checkpoint: PathLike | None,
    given: list[Given] | None,
) -> tuple[Model, Sequence[Batch]]:
    path = existing_file(model)
    read = (
        read_symbol_model
        if is_json_object(read_bytes(path, 64))
        else partial(read_model, like=like)
    )
    return with_batches(read(path, checkpoint), given, device)


def _reference(
    reference: Any, opened: Model, batch: Batch, given: list[Given] | None, device: Device
) -> tuple[Model, Plan]:
    if reference is None:
        return opened, reference_plan(opened.graph)
    try:
        fmt = parse_format(reference)
    except PlanError:
        if isinstance(reference, str) and reference.isalnum() and not os.path.exists(reference):
            raise
    else:
        if fmt not in (FLOAT32, FLOAT64):
            raise PlanError(f"The reference runs in float32 or float64, not in {fmt}.")
        return opened, reference_plan(opened.graph, fmt)

    if isinstance(reference, tuple) and len(reference) != 2:
        raise InputError(f"reference takes a (model, checkpoint) pair, not {len(reference)} items.")
    model, checkpoint = reference if isinstance(reference, tuple) else (reference, None)
    source = _source(located(model, None), device, opened.graph)
    # A module must be called as it was: by position, or with its None arguments.
    if not (source.is_pytorch and given and _tells_the_call(given[0])):
        given = [dict(batch)]
    try:
        original = source.open(checkpoint, given)[0]
    except InputError as error:
        raise InputError(f"In the reference: {error}") from error
    return original, reference_plan(original.graph)


def _tells_the_call(batch: Given) -> bool:
    return isinstance(batch, list) or (isinstance(batch, ByName) and bool(batch.absent))


def _structure(graph: Graph) -> list[object]:
    def computed(name: str) -> object:
        return graph.stored[name].shape if name in graph.stored else name

    nodes = [(n.op, n.layer, n.outputs, *map(computed, n.inputs)) for n in graph.nodes]
    return [*nodes, *((port.name, port.tensor) for port in (*graph.inputs, *graph.outputs))]


def _notes(model: Model, reference: Graph, random: Batch | None) -> list[str]:
    notes = list(model.notes)
    if random:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in random.items())
        notes.append(
            f"The inputs are random, from a fixed seed: {shapes}. Real data can drift more, or "
            "overflow, so pass inputs before you choose a plan."
        )
    if narrow := lossy_formats(reference) or ["quantised"] * is_quantised(reference):
        measured = model.exported_drift if reference is model.graph else None
        earlier = (
            ""
            if measured is None or math.isnan(measured)
            else f" Its export measured a drift of {measured:.2g}."
        )
        # Models are trained and published in bfloat16, so only an export surely has an original.
        has_original = narrow != ["bfloat16"] or measured is not None
        whose = "their" if has_original else "any"
        advice = " Pass the original model as reference to include it." * has_original
        notes.append(
            f"The reference's weights are already {' and '.join(narrow)}, so {whose} earlier loss "
            f"is not in the drift.{earlier}{advice}"
        )
    return notes
