"""A search from start to end: propose a plan, evaluate it, and at last report on the best."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

from explorer.analysis.evaluator import Evaluator
from explorer.analysis.result import format_bytes
from explorer.analysis.search.budget import Budget
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.proposer import Proposer
from explorer.analysis.search.result import SearchResult, frontier_of
from explorer.analysis.search.trials import Report, Trial, TrialLog, TrialRunner
from explorer.analysis.sensitivity.sensitivity import Formats, estimates
from explorer.errors import listing
from explorer.plan.plan import Plan
from explorer.runtime.samples import held_out, separable
from explorer.runtime.worker import Cancel

_PROBES = 6  # More than for a ranking alone, since the noise in it costs bytes.
_ENOUGH_HELD_OUT = 8


def search(
    evaluators: Sequence[Evaluator],
    choices: Choices,
    formats: Formats,
    budget: Budget,
    cancelled: Cancel,
    report: Report,
) -> SearchResult:
    """Return the best plan. ``evaluators`` are of the inputs, then of any validation data."""
    evaluator, *validation = evaluators
    estimate = functools.partial(
        estimates,
        evaluator,
        formats,
        cancelled=cancelled,
        progress=lambda share: report(f"sensitivities, {share:.0%}"),
        ranked=None if validation else [~flags for flags in held_out(evaluator.batches)],
        probes=_PROBES,
    )
    max_error = getattr(budget, f"max_{evaluator.objective.name}")
    proposer = Proposer(choices, formats, max_error, budget.max_bytes, estimate)
    runner = TrialRunner(evaluators, choices, budget, cancelled)
    history = TrialLog(choices, budget, evaluator.reference_plan)
    while proposal := proposer.propose(history):
        report(f"run {history.runs + 1}")
        history.add(runner.evaluate(*proposal))

    best = history.best
    uniform = {name: history.tried.get(choices.uniform(x)[0]) for name, x in formats.items()}
    drifts, caveats = _errors_on_subsets(evaluator, best)
    notes = _notes(history, choices, budget, evaluator.graph.plan)
    if (uncancelled := proposer.uncancelled.get(best.plan, 0)) > 1.25 * (max_error or 0):
        notes.append(
            "The layers' errors partly cancel on these inputs. Where they do not, expect a "
            f"{evaluator.objective.name} near {uncancelled:.2g}."
        )
    return SearchResult(
        plan=best.point.plan,
        result=best.results[0],
        met=best.holds,
        frontier=frontier_of(each.point for each in history.tried.values() if each.eligible),
        uniform=tuple(replace(each.point, label=name) for name, each in uniform.items() if each),
        runs=history.runs,
        drifts=MappingProxyType(drifts),
        notes=(*notes, *caveats),
    )


def _notes(history: TrialLog, choices: Choices, budget: Budget, loaded: Plan) -> list[str]:
    best, floor = history.best, history.base.point.drift
    notes = [] if best.holds else [f"No plan of these formats meets the {budget}."]
    if not best.holds and budget.max_bytes is None and floor:
        notes[0] += f" With no unpinned layer narrowed, the drift is {floor:.2g}."
    if unmeasured := best.results[0].unmeasured:
        notes.append(f"No sample shows what the formats of the pinned {listing(unmeasured, 3)} do.")
    if kept := choices.unmeasured:
        notes.append(
            f"No sample shows what a narrower format would do to {listing(kept, 3)}, which the "
            "search therefore left alone. To narrow them too, add inputs that use them."
        )
    if best.holds and budget.max_bytes is None and best.point.bytes > choices.bytes(loaded):
        notes.append(
            f"The model as loaded is smaller, at {format_bytes(choices.bytes(loaded))}. Allow more "
            "drift, or add its formats to the search."
        )
    return notes


def _errors_on_subsets(evaluator: Evaluator, best: Trial) -> tuple[dict[str, float], list[str]]:
    """Return the best plan's error on each part of the data, with notes on how little they say."""
    if len(best.results) > 1:
        errors = map(evaluator.error, best.results)
        return dict(zip(("inputs", "validation"), errors, strict=True)), []
    held = held_out(evaluator.batches)
    if not separable(held[0], best.results[0].reference.values()):
        return {}, [
            "No output has the inputs' first axis, so no samples can be held out. To tell how "
            "the plan does on new data, give validate=."
        ]
    count = sum(int(flags.sum()) for flags in held)
    subsets = {"ranking": [~flags for flags in held], "held out": held}
    found = evaluator.sweep([best.point.plan], subsets)[0] if count else {}
    if count >= _ENOUGH_HELD_OUT:
        return found, []
    return found, [
        f"With {count} sample{'s' * (count != 1)} held out, there are too few to tell how the "
        "plan does on new data. Give 32 inputs or more, or validate=."
    ]
