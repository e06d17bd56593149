"""The castable checkpoint: a safetensors file whose metadata holds the graph and the plan."""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from explorer.castable.fits import Names, fits_from_json, fits_to_json
from explorer.castable.graph_json import graph_from_json, graph_to_json
from explorer.castable.tensors import Entries, Tensors, packed, unpacked
from explorer.errors import (
    CorruptFileError,
    ModelError,
    PlanError,
    UnsupportedError,
)
from explorer.graph.graph import Graph
from explorer.plan.plan import plan_from_json, plan_to_json, with_refinement
from explorer.plan.serialization import weights_of_version_1
from explorer.runtime.compile import compile
from explorer.storage.destinations import Destination, Kind
from explorer.storage.files import as_path
from explorer.storage.mapping import release
from explorer.storage.safetensors import (
    OWN_PREFIX,
    each_tensor,
    metadata_of,
    read_tensors,
    write_tensors,
)

VERSION = 2
_CHECKSUM = f"{OWN_PREFIX}checksum"  # Not every export has one.
_REFINED = f"{OWN_PREFIX}refined"


@dataclass(frozen=True)
class Castable:
    graph: Graph  # Its plan is the one that was exported.
    drift: float  # As measured when it was exported. NaN if that is unknown.


@dataclass(frozen=True)
class Content:
    tensors: Tensors
    entries: Entries
    metadata: dict[str, str]
    factors: Names


def read_castable(path: Path) -> Castable:
    tensors, metadata = read_tensors(path)
    castable = castable_from(tensors, metadata, path)
    if castable is None:
        raise ModelError(
            f"{path} holds weights but no graph, so Explorer.export did not write it. Pass the "
            "model first, and this file as its checkpoint."
        )
    is_stale = is_edited(sorted(tensors.items()), metadata)
    return replace(castable, drift=math.nan) if is_stale else castable


def is_edited(tensors: Iterable[tuple[str, np.ndarray]], metadata: Mapping[str, str]) -> bool:
    """Whether another tool has changed an export's tensors, which come sorted by name."""
    return _CHECKSUM in metadata and metadata[_CHECKSUM] != _checksum(tensors)


def _checksum(tensors: Iterable[tuple[str, np.ndarray]]) -> str:
    value = 0
    for _, array in tensors:
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
        release(array)
    return f"{value:08x}"


def _is_unchanged_export(path: Path) -> bool:
    metadata = metadata_of(path) or {}
    tensors = each_tensor(path, may_map=False)
    return f"{OWN_PREFIX}version" in metadata and not is_edited(tensors, metadata)


CASTABLE = Kind("an earlier export", _is_unchanged_export, is_model=True)


def castable_from(
    tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str], path: Path
) -> Castable | None:
    """Return the model that a file's content describes, or None if it is weights alone."""
    version = metadata.get(f"{OWN_PREFIX}version")
    if version is None:
        return None
    if version not in ("1", str(VERSION)):
        raise CorruptFileError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade precision-explorer."
        )
    try:
        plan = plan_from_json(
            json.loads(metadata[f"{OWN_PREFIX}plan"]), source=f"The plan in {path}"
        )
        entries = json.loads(metadata.get(f"{OWN_PREFIX}packing", "{}"))
        for entry in entries.values() if version == "1" else ():
            entry["format"] = weights_of_version_1(entry["format"])
        refined = json.loads(metadata.get(_REFINED, '{"factors": [], "fits": []}'))
        factors = {name: tensors[name] for name in refined["factors"]}
        weights, prequantized = unpacked(tensors, entries, factors)
        graph = graph_from_json(json.loads(metadata[f"{OWN_PREFIX}graph"]), weights, plan)
        if fits := fits_from_json(refined["fits"], factors, graph):
            refinement = replace(plan.calibration.refinement, fits=fits)
            graph = replace(graph, plan=with_refinement(plan, refinement))
        drift = float(metadata.get(f"{OWN_PREFIX}drift", "nan"))
    except (UnsupportedError, CorruptFileError):
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, PlanError) as error:
        raise CorruptFileError(f"The model in {path} is corrupt: {error}.") from error
    return Castable(replace(graph, prequantized=prequantized), drift)


def castable_content(graph: Graph, drift: float) -> Content:
    """Return a deployed graph with its weights in the formats of its plan, as a file holds it."""
    tensors, entries, factors = packed(compiled := compile(graph, graph.plan))
    metadata = {
        "version": str(VERSION),
        "graph": json.dumps(graph_to_json(graph), separators=(",", ":"), allow_nan=False),
        "plan": json.dumps(plan_to_json(graph.plan)),
        "packing": json.dumps(entries, separators=(",", ":")),
        "drift": repr(drift),
        "checksum": _checksum(sorted(tensors.items())),
    }
    metadata = {OWN_PREFIX + key: text for key, text in metadata.items()}
    if factors or compiled.fits:
        refined = {"factors": list(factors.values()), "fits": fits_to_json(compiled.fits, factors)}
        metadata[_REFINED] = json.dumps(refined, separators=(",", ":"))
    return Content(tensors, entries, metadata, factors)


def write_castable(destination: Destination, content: Content) -> None:
    # A file that would not open as a model must not replace one that does.
    castable_from(content.tensors, content.metadata, as_path(destination.path))
    write_tensors(destination, content.tensors, content.metadata)
