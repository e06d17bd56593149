"""The castable checkpoint: a safetensors file whose metadata holds the graph and the plan."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from explorer.castable.graph_json import graph_from_json, graph_to_json
from explorer.castable.tensors import Entries, Tensors, packed, unpacked
from explorer.errors import (
    CorruptFileError,
    ModelError,
    PlanError,
    UnsupportedError,
)
from explorer.graph.graph import Graph
from explorer.plan.plan import plan_from_json, plan_to_json
from explorer.storage.destinations import Destination, Kind
from explorer.storage.files import as_path
from explorer.storage.safetensors import OWN_PREFIX, metadata_of, read_tensors, write_tensors

VERSION = 1
CASTABLE = Kind(
    "an earlier export",
    lambda path: f"{OWN_PREFIX}version" in (metadata_of(path) or {}),
    is_model=True,
)


@dataclass(frozen=True)
class Castable:
    graph: Graph  # Its plan is the one that was exported.
    drift: float  # As measured when it was exported. NaN if that is unknown.


@dataclass(frozen=True)
class Content:
    tensors: Tensors
    entries: Entries
    metadata: dict[str, str]


def read_castable(path: Path) -> Castable:
    castable = castable_from(*read_tensors(path), path)
    if castable is None:
        raise ModelError(
            f"{path} holds weights but no graph, so Explorer.export did not write it. Pass the "
            "model first, and this file as its checkpoint."
        )
    return castable


def castable_from(
    tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str], path: Path
) -> Castable | None:
    """Return the model that a file's content describes, or None if it is weights alone."""
    version = metadata.get(f"{OWN_PREFIX}version")
    if version is None:
        return None
    if version != str(VERSION):
        raise CorruptFileError(
            f"{path} has format version {version}, and this release reads version {VERSION}. "
            "Upgrade precision-explorer."
        )
    try:
        plan = plan_from_json(
            json.loads(metadata[f"{OWN_PREFIX}plan"]), source=f"The plan in {path}"
        )
        weights, prequantized = unpacked(
            tensors, json.loads(metadata.get(f"{OWN_PREFIX}packing", "{}"))
        )
        graph = graph_from_json(json.loads(metadata[f"{OWN_PREFIX}graph"]), weights, plan)
        drift = float(metadata.get(f"{OWN_PREFIX}drift", "nan"))
    except (UnsupportedError, CorruptFileError):
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, PlanError) as error:
        raise CorruptFileError(f"The model in {path} is corrupt: {error}.") from error
    return Castable(replace(graph, prequantized=prequantized), drift)


def castable_content(graph: Graph, drift: float) -> Content:
    """Return a graph with its weights in the formats of its plan, as a file holds it."""
    tensors, entries = packed(graph)
    metadata = {
        "version": str(VERSION),
        "graph": json.dumps(graph_to_json(graph), separators=(",", ":"), allow_nan=False),
        "plan": json.dumps(plan_to_json(graph.plan)),
        "packing": json.dumps(entries, separators=(",", ":")),
        "drift": repr(drift),
    }
    return Content(tensors, entries, {OWN_PREFIX + key: text for key, text in metadata.items()})


def write_castable(destination: Destination, content: Content) -> None:
    # A file that would not open as a model must not replace one that does.
    castable_from(content.tensors, content.metadata, as_path(destination.path))
    write_tensors(destination, content.tensors, content.metadata)
