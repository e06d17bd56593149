"""The widget's state as JSON. A column has a value for each layer, in order of execution."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from explorer.analysis.diagnostics.near_overflow import near_overflow
from explorer.analysis.generation import takes_prompts
from explorer.analysis.result import Result
from explorer.analysis.search.budget import is_measured
from explorer.analysis.search.result import Point
from explorer.formats.floats import FORMATS
from explorer.formats.gguf_types import GGUF_TYPES
from explorer.formats.kv_cache import CACHE_FORMATS
from explorer.formats.presets import PRESETS
from explorer.graph.graph import Graph
from explorer.graph.operands import operands_of
from explorer.plan.patterns import containers_of
from explorer.plan.plan import Plan, describe
from explorer.plan.repeated_modules import repeated_blocks, role_of
from explorer.targets.registry import TARGETS
from explorer.ui import format_families, summary, targets, tree
from explorer.ui.appearance import CUSTOM, Format, leading_format, look_of, look_of_plan
from explorer.ui.backend import Backend
from explorer.ui.sample_counts import SampleCounts
from explorer.ui.wording import reworded

State = dict[str, Any]

FIELDS = ("dtype", "weights", "inputs")
_COLUMNS = "bytes output_bytes drift inherited headroom absmax overflows clipped".split()
_UNMEASURED = "Nothing could be compared with the reference."
_FIXABLE = ("overflow", "underflow", "saturated", "nan")  # Kinds of finding.


def number(value: float) -> float | str:
    """Return a float for JSON: infinity and NaN as the names that JavaScript's ``Number`` reads."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def structure(backend: Backend, reference: Result) -> State:
    """Return what no plan changes."""
    graph = backend.model.graph
    paths, operands = list(reference.layers), operands_of(graph)
    blocks = repeated_blocks(paths)
    with_gguf = TARGETS["llama.cpp"].takes(graph)
    formats: list[Format] = [*FORMATS, *PRESETS.values(), *list(GGUF_TYPES.values()) * with_gguf]
    looks = {fmt.name: look_of(fmt) for fmt in formats}
    encoder = backend.model.vocabulary.encoder
    prompted = takes_prompts(backend.evaluator) and encoder is not None and encoder.is_present
    budgets = {
        "max_kl": reference.kl_divergence,
        "max_accuracy_drop": reference.accuracy,
        "max_metric_drop": reference.metric,
    }
    return {
        "name": backend.name,
        "samples": backend.evaluator.samples,
        "layers": [
            {
                "path": path,
                "role": role_of(path, blocks),
                "kind": layer.kind,
                "shape": layer.shape,
                "dtype": True,  # Whether each field has an effect.
                "weights": path in operands.weighted,
                "inputs": path in operands.counts,
            }
            for path, layer in reference.layers.items()
        ],
        "rows": [{**vars(row), "repeated": _is_block(row, blocks)} for row in tree.rows_of(paths)],
        "reference": next((each.dtype.name for each in reference.plan.values()), None),
        "sections": tree.sections_of(paths),
        "dtypes": [fmt.name for fmt in FORMATS],
        "pairs": format_families.PAIRS,
        "families": format_families.families(with_gguf=with_gguf),
        "groups": format_families.usual_groups(),
        "looks": {name: look._asdict() for name, look in (*looks.items(), ("custom", CUSTOM))},
        "budgets": ["max_drift", *(k for k, v in budgets.items() if v is not None), "max_bytes"],
        "targets": targets.offered(graph),
        "measure": backend.evaluator.main_measure,  # Of the frontier and the sensitivities.
        "takes_prompts": prompted,
        "chats": prompted and encoder and encoder.chats,
        "cache_formats": list(CACHE_FORMATS) * backend.evaluator.has_kv_cache,
    }


def _is_block(row: tree.Row, blocks: set[str]) -> bool:
    """Whether a row is a repeated block. It may stand for a chain of containers."""
    own = containers_of(f"{row.path}.")[-1 - row.label.count(".") :]
    return row.is_group and not blocks.isdisjoint(own)


def plan(current: Plan, *, can_undo: bool, can_reset: bool) -> State:
    formats = {field: [getattr(each, field) for each in current.values()] for field in FIELDS}
    names = {field: [fmt and fmt.name for fmt in column] for field, column in formats.items()}
    return {
        **names,
        "target": current.target,
        "kv_cache": current.kv_cache,
        "refined": summary.is_refined(current),
        "can_undo": can_undo,
        "can_reset": can_reset,
    }


def positions(paths: Collection[str], among: Iterable[str]) -> list[int]:
    chosen = set(paths)
    return [place for place, path in enumerate(among) if path in chosen]


def verdict(result: Result, backend: Backend, samples: SampleCounts) -> State:
    history, coverage = backend.history, backend.evaluator.diagnostics.coverage
    gaps = [] if is_measured(result) else coverage.notes(result.unmeasured)
    places = {path: place for place, path in enumerate(result.layers)}
    repair = (
        history.repair if history.repair and history.repair.result.plan == result.plan else None
    )
    is_harmed = any(not each.harmless and each.kind in _FIXABLE for each in result.findings)
    return {
        "cards": [card._asdict() for card in summary.cards_of(result)],
        **_basis(result.plan, samples),
        "findings": [
            {
                "message": reworded(each.message),
                "kind": each.kind,
                "layer": places.get(each.layer),
                "layers": [places[path] for path in (each.layer, *each.others) if path in places],
                "harmless": each.harmless,
            }
            for each in result.findings
        ],
        "can_fix": is_harmed or near_overflow(result.layers, result.findings) is not None,
        "repair": repair and {"message": reworded(repair.message), "broken": repair.broken},
        "unmeasured": None if is_measured(result) else reworded(" ".join(gaps) or _UNMEASURED),
        "notes": [reworded(note) for note in result.notes if note not in gaps],
    }


def _basis(plan: Plan, samples: SampleCounts) -> State:
    """Return what one must know to compare the figures of two plans."""
    target = plan.target and targets.title_of(plan.target)
    return {"refined": summary.is_refined(plan), "samples": samples.of(plan), "target": target}


def figures(result: Result) -> State:
    layers = result.layers.values()
    return {
        **{name: [number(getattr(layer, name)) for layer in layers] for name in _COLUMNS},
        "run": str(id(result)),  # By which the detail panels of this run are known.
        "format": [leading_format(layer.effective).name for layer in layers],
        "stored": [(layer.effective.weights or layer.dtype).name for layer in layers],
        "dtype": [layer.dtype.name for layer in layers],
        "refined": [list(layer.refined) for layer in layers],
    }


def kept(
    results: Mapping[str, Result], is_current: Callable[[Plan], bool], samples: SampleCounts
) -> State:
    return {
        name: {
            "place": place,  # A browser would put names that are numbers first.
            "cards": [card._asdict() for card in summary.cards_of(result)],
            "plan": summary.formats_of(result),
            "current": is_current(result.plan),
            **_basis(result.plan, samples),
        }
        for place, (name, result) in enumerate(results.items())
    }


def sensitivity(drifts: Mapping[tuple[str, str], float], paths: list[str]) -> State:
    names = list(dict.fromkeys(name for _, name in drifts))
    return {name: [number(drifts[path, name]) for path in paths] for name in names}


class Frontier:
    """The frontier's points as JSON. Each is described once, which takes a pass over its plan."""

    def __init__(self, graph: Graph, samples: SampleCounts) -> None:
        self._operands, self._samples = operands_of(graph), samples
        self._known: dict[str, tuple[Point, State]] = {}  # Holding a point keeps its key unique.

    def of(
        self, points: Mapping[str, Sequence[Point]], is_current: Callable[[Plan], bool]
    ) -> State:
        self._known = known = {
            key_of(point): self._known.get(key_of(point)) or (point, self._described(point))
            for found in points.values()
            for point in found
        }
        return {
            source: [{**known[key_of(each)][1], "current": is_current(each.plan)} for each in found]
            for source, found in points.items()
        }

    def _described(self, point: Point) -> State:
        layers = {path: self._operands.effective(path, to) for path, to in point.plan.items()}
        plan = Plan(layers, kv_cache=point.plan.kv_cache)
        return {
            "key": key_of(point),
            "bytes": point.bytes,
            "error": number(point.error),
            "label": point.label,
            "look": point.label and look_of_plan(plan)._asdict(),
            "plan": targets.with_target_named(describe(plan), point.plan.target),
            "formats": Counter(leading_format(each).name for each in plan.values()).most_common(),
            **_basis(point.plan, self._samples),
        }


def key_of(point: Point) -> str:
    """Return what a click on a point sends back, which holds while other points come and go."""
    return str(id(point))
