"""What a search tells of its best plan: the drift on each part of the data, and warnings."""

from types import MappingProxyType

from explorer.analysis.result import format_bytes
from explorer.analysis.search.result import Point, SearchResult, frontier_of
from explorer.analysis.search.trials import TrialLog
from explorer.errors import listing
from explorer.runtime.samples import separable

_ENOUGH_HELD_OUT = 8


def concluded(log: TrialLog, uniform: tuple[Point, ...], uncancelled: float) -> SearchResult:
    """``uncancelled`` is the best plan's drift to expect if no errors cancelled, or 0."""
    drifts, caveats = _drifts_of_parts(log)
    return SearchResult(
        plan=log.best.point.plan,
        result=log.best_results[0],
        met=log.best.holds,
        frontier=frontier_of(each.point for each in log.tried.values() if each.eligible),
        uniform=uniform,
        runs=log.runs,
        drifts=MappingProxyType(drifts),
        notes=(*_notes(log, uncancelled), *caveats),
    )


def _notes(log: TrialLog, uncancelled: float) -> list[str]:
    best, budget, floor = log.best, log.budget, log.base.point.drift
    notes = [] if best.holds else [f"No plan of these formats meets the {budget}."]
    if not best.holds and budget.max_bytes is None and floor:
        notes[0] += f" With no unpinned layer narrowed, the drift is {floor:.2g}."
    if unmeasured := log.best_results[0].unmeasured:
        notes.append(f"No sample shows what the formats of the pinned {listing(unmeasured, 3)} do.")
    if kept := log.choices.unmeasured:
        notes.append(
            f"No sample shows what a narrower format would do to {listing(kept, 3)}, which the "
            "search therefore left alone. To narrow them too, add inputs that use them."
        )
    if uncancelled > 1.25 * (budget.max_drift or 0):
        notes.append(
            "The layers' errors partly cancel on these inputs. Where they do not, expect a "
            f"drift near {uncancelled:.2g}."
        )
    loaded = log.bytes(log.evaluator.graph.plan)
    if best.holds and budget.max_bytes is None and best.point.bytes > loaded:
        notes.append(
            f"The model as loaded is smaller, at {format_bytes(loaded)}. Allow more drift, or "
            "add its formats to the search."
        )
    return notes


def _drifts_of_parts(log: TrialLog) -> tuple[dict[str, float], list[str]]:
    """Return them with notes on how little they say of new data."""
    results, held = log.best_results, log.held_out
    if log.validation:
        return {"inputs": results[0].drift, "validation": results[1].drift}, []
    if not separable(held[0], results[0].reference.values()):
        return {}, [
            "No output has the inputs' first axis, so no samples can be held out. To tell how "
            "the plan does on new data, give validate=."
        ]
    count = sum(int(flags.sum()) for flags in held)
    parts = {"ranking": [~flags for flags in held], "held out": held}
    drifts = log.evaluator.drifts_of_subsets(log.best.point.plan, parts) if count else {}
    if count >= _ENOUGH_HELD_OUT:
        return drifts, []
    return drifts, [
        f"With {count} sample{'s' * (count != 1)} held out, there are too few to tell how the "
        "plan does on new data. Give 32 inputs or more, or validate=."
    ]
