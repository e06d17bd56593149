"""A loaded model, and giving it what its own export records."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from explorer.errors import ModelError
from explorer.graph.graph import Graph
from explorer.graph.recast import recast
from explorer.importers.checkpoints.gguf_files.plan import with_gguf_types
from explorer.importers.checkpoints.reader import (
    Checkpoint,
)
from explorer.importers.data.preprocessing import Vocabulary
from explorer.plan.plan import Plan
from explorer.quantize.fit import Fit


@dataclass(frozen=True)
class Origin:
    """What a model of transformers says of itself, which a language model's export needs."""

    name: str
    kind: str  # Its class, with the module that defines it.
    config: Mapping[str, Any]
    generation: Mapping[str, Any]
    folder: Callable[[], Path | None]  # Finds its tokenizer's files, which may need a download.
    outline: Mapping[str, str] | None = None  # Of a user's module, which they may have altered.


@dataclass(frozen=True)
class Model:
    graph: Graph
    name: str
    sources: tuple[Path, ...] = ()  # The files that it came from.
    exported_drift: float | None = None
    notes: tuple[str, ...] = ()  # What was assumed or changed in opening it.
    vocabulary: Vocabulary = field(default_factory=Vocabulary, kw_only=True)
    # An ONNX file's own metadata, such as class names, which its export keeps.
    properties: Mapping[str, str] = field(default_factory=dict)
    origin: Origin | None = field(default=None, kw_only=True)


def with_export(model: Model, saved: Checkpoint, optional: str | None = None) -> Model:
    """If a checkpoint is the model's export or a GGUF file, restore its plan and exact weights.

    ``optional`` names a child that the export may lack, which is then left as it is.
    """
    graph, exported, notes = model.graph, saved.exported, model.notes
    if saved.blocks is not None:
        graph = with_gguf_types(graph, saved.arrays, saved.blocks, saved.path)
        return replace(model, graph=graph, exported_drift=saved.drift)
    if exported is None:
        return model

    def covered(names: Collection[str], own: Collection[str]) -> set[str]:
        return {name for name in names if name in own or name.partition(".")[0] != optional}

    shapes = {name: graph.weights[name].shape for name in covered(graph.weights, exported.weights)}
    has_layers = covered(graph.layers, exported.layers) == exported.layers.keys()
    if has_layers and shapes == {name: x.shape for name, x in exported.weights.items()}:
        calibration = exported.plan.calibration
        refinement = replace(calibration.refinement, fits=_moved_fits(exported, graph, saved))
        plan = Plan(
            {**graph.plan, **exported.plan},
            upcasts=exported.plan.upcasts,
            calibration=replace(calibration, refinement=refinement),
            target=exported.plan.target,
            kv_cache=exported.plan.kv_cache,
        )
        weights = {**graph.weights, **exported.weights}
        graph = replace(recast(graph, plan), weights=weights, prequantized=exported.prequantized)
    elif graph.plan != exported.plan:
        notes += (
            f"{saved.path} was exported from another graph than this model's, so its plan was not "
            "restored. Load it as the model to have that.",
        )
    return replace(model, graph=graph, exported_drift=saved.drift, notes=notes)


def _moved_fits(exported: Graph, graph: Graph, saved: Checkpoint) -> list[Fit]:
    """Return an export's fits for a new trace of its model, whose nodes may have other numbers."""
    theirs, ours = _nodes_by_kind(exported), _nodes_by_kind(graph)
    numbers = {
        old: new
        for kind, own in theirs.items()
        if len(own) == len(ours[kind])
        for old, new in zip(own, ours[kind], strict=True)
    }
    fits = exported.plan.calibration.refinement.fits
    if lost := [fit.name for fit in fits if any(node not in numbers for node, _ in fit.formats)]:
        raise ModelError(
            f"{saved.path} was refined for a graph that uses {lost[0]} in another way than this "
            "model does. Load that file as the model."
        )
    return [
        replace(
            fit,
            formats={(numbers[node], slot): x for (node, slot), x in fit.formats.items()},
            inputs={(numbers[node], slot): x for (node, slot), x in fit.inputs.items()},
        )
        for fit in fits
    ]


def _nodes_by_kind(graph: Graph) -> dict[tuple[str | None, str], list[int]]:
    found = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        found[node.layer, node.op].append(index)
    return found
