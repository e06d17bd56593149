"""What a search has to tell beside its plan."""

import math

from explorer.analysis.result import Result, format_bytes
from explorer.analysis.search.budget import TITLES, Budget
from explorer.analysis.search.certifying import Certifier
from explorer.analysis.search.choices import Choices
from explorer.analysis.search.split import FEWEST, Split
from explorer.analysis.search.trials import Trial
from explorer.errors import listing
from explorer.objectives.samplewise import DRIFT
from explorer.plan.precision import Precision
from explorer.targets.measurement import Runtime

_SLOWER, _SHORTEST = 1.05, 2e-5  # A ratio and seconds, below which timings are mostly noise.
_SUGGESTED = ("int8", "int6", "int5", "int4", "int4_g128", "int3", "int2", "int2_g128")


def on_the_plan(
    best: Trial, base: Trial, result: Result, choices: Choices, budget: Budget, met: bool
) -> list[str]:
    notes = [] if met else [f"No plan of these formats meets the {budget}."]
    if not met and budget.max_bytes is not None:
        notes[0] += _smaller_formats(choices, budget.max_bytes) * (
            best.point.bytes > budget.max_bytes
        )
    elif not met and base.point.drift:
        notes[0] += f" With no unpinned layer narrowed, the drift is {base.point.drift:.2g}."
    if unmeasured := result.unmeasured:
        notes.append(f"No sample shows what the formats of the pinned {listing(unmeasured, 3)} do.")
    if kept := choices.unmeasured:
        notes.append(
            f"No sample shows what a narrower format would do to {listing(kept, 3)}, which the "
            "search therefore left alone. To narrow them too, add inputs that use them."
        )
    if met and budget.max_bytes is None and best.point.bytes > choices.loaded_bytes:
        notes.append(
            f"The model as loaded is smaller, at {format_bytes(choices.loaded_bytes)}. Allow more "
            "drift, or add its formats to the search."
        )
    return notes


def on_margins(best: Trial, certifier: Certifier, split: Split, has_samples: bool) -> list[str]:
    """Say where a margin stands in for a bound, and what more data would buy."""
    notes, unit = [], "sample" if has_samples else "batch"
    count = f"{split.distinct} {unit}{('s' if has_samples else 'es') * (split.distinct != 1)}"
    for name in (name for name in certifier.limits if not certifier.is_bounded(best, name)):
        losses, needed = certifier.held_out(best, name), certifier.needed(best, name)
        start = f"With {count}, there are too few for a bound on the {TITLES[name]}"
        if losses.is_pooled:
            notes.append(
                "The metric is no mean over samples, so its drop has no bound. The search kept it "
                "within half of the budget."
            )
        elif losses.worst:
            remedy = f" A bound takes about {needed * 4 / 3:,.0f}." * (needed < math.inf)
            notes.append(
                f"{start}. The search counted the answers that larger errors would change, and "
                f"scaled that back.{remedy}"
            )
        else:
            margin = certifier.margins.get(name, certifier.margins[DRIFT])
            times = f"{margin:.2g}" if margin < 10 else f"{margin:,.0f}"
            cause = " No output has an axis of samples, so a batch counts as one." * (
                not has_samples
            )
            notes.append(
                f"{start}, so the search kept it {times} times below the budget.{cause} From "
                f"{FEWEST * 4 // 3} on there is a bound, and more of them give a smaller plan."
            )
    return notes


def on_overhead(size: int) -> list[str]:
    note = f"The file's vocabulary and settings take another {format_bytes(size)} of the budget."
    return [note] * bool(size)


def on_the_time(runtime: Runtime | None, by_time: bool) -> list[str]:
    if not (runtime and runtime.float32):
        return []
    if by_time:
        return ["No plan within the budget was quicker than float32."] * (
            not runtime.integer_kernels
        )
    if runtime.time < _SLOWER * runtime.float32.time + _SHORTEST:
        return []
    return [
        f"The plan is slower than float32: it takes {runtime.time_ratio:.2g} times as long in "
        f'{runtime.machine}. For speed, search with minimize="time".'
    ]


def _smaller_formats(choices: Choices, max_bytes: float) -> str:
    sizes = {name: choices.least_bytes_with(Precision(name)) for name in _SUGGESTED}
    if fitting := [name for name, size in sizes.items() if size <= max_bytes]:
        return f" These formats could: {listing(fitting, 4)}."
    name = min(sizes, key=sizes.__getitem__)
    if sizes[name] == math.inf:
        return ""
    return f" Nor does any other: even with {name}, the least is {format_bytes(sizes[name])}."
