"""A Result against a budget, as text for a terminal and as JSON for a program."""

import math
from typing import Any

from explorer.analysis.result import (
    Result,
    accuracy_doubt,
    drift_doubt,
    format_bytes,
    format_drift,
    in_brackets,
    language_figures,
)
from explorer.analysis.search.budget import Budget, is_measured
from explorer.plan.plan import describe
from explorer.targets.measurement import Runtime

_METRICS = (
    *("agreement", "accuracy", "reference_accuracy", "kl_divergence", "kl_p99"),
    *("perplexity", "reference_perplexity", "cosine"),
)


def as_json(result: Result, budget: Budget | None) -> dict[str, Any]:
    return {
        "within_budget": _passes(result, budget),
        "target": result.plan.target,
        "drift": number(result.drift),
        "drift_range": result.drift_range and list(map(number, result.drift_range)),
        "accuracy_range": result.accuracy_range,
        "unmeasured": list(result.unmeasured),
        **{name: number(getattr(result, name)) for name in _METRICS},
        "memory": vars(result.memory),
        "reference_memory": vars(result.reference_memory),
        "device": result.device,
        "findings": [
            {key: getattr(each, key) for key in ("kind", "layer", "message", "harmless")}
            for each in result.findings
        ],
        "notes": list(result.notes),
    }


def runtime_as_json(runtime: Runtime | None) -> dict[str, Any] | None:
    if runtime is None:
        return None
    return {
        "machine": runtime.machine,
        "drift": number(runtime.drift),
        "time": runtime.time,
        "memory": runtime.memory,
        "integer_kernels": dict(runtime.integer_kernels),
        "float_layers": list(runtime.float_layers),
        "float32": runtime_as_json(runtime.float32),
    }


def as_text(result: Result, budget: Budget | None) -> str:
    ours, theirs = result.memory, result.reference_memory
    figures = {
        "Plan": describe(result.plan),
        **({"Target": result.plan.target} if result.plan.target else {}),
    }
    if language := language_figures(result):
        figures["KL"] = f"{language.kl}, with a 99th percentile of {language.kl_p99}"
        figures["Agreement"] = f"{language.agreement} of top tokens"
        figures["Perplexity"] = f"{language.perplexity}, against {language.reference_perplexity}"
    figures["Drift"] = format_drift(result.drift, 3) + in_brackets(drift_doubt(result))
    if result.agreement is not None and not language:
        figures["Agreement"] = f"{result.agreement:.2%}"
    if result.accuracy is not None:
        accuracy = f"{result.accuracy:.2%}{in_brackets(accuracy_doubt(result))}"
        figures["Accuracy"] = f"{accuracy}, against {result.reference_accuracy:.2%}"
    if result.kl_divergence is not None and budget and budget.max_kl is not None:
        figures.setdefault("KL", f"{result.kl_divergence:.3g}")
    if result.cosine is not None and result.measured["cosine"] != result.measured.get(
        "kl_divergence"
    ):
        figures["Cosine"] = f"{result.cosine:.7g}, of {result.measured['cosine']}"
    for title, key in (("Parameters", "parameters"), ("Activations", "activations")):
        sizes = (format_bytes(getattr(each, key)) for each in (ours, theirs))
        figures[title] = ", against ".join(sizes)
    if ours.kv_cache_per_token:
        sizes = (format_bytes(each.kv_cache_per_token) for each in (ours, theirs))
        figures["KV cache"] = " a token, against ".join(sizes)
    lines = [f"{title:<12}{text}" for title, text in figures.items()]
    lines += [f"Note: {note}" for note in result.notes]
    lines += [
        f"{each.kind}{', harmless' * each.harmless}: {each.message}" for each in result.findings
    ]
    if not (is_measured(result) or _passes(result, budget)):
        lines.append("FAIL: these inputs do not measure the plan.")
    elif budget is not None and budget != Budget():
        lines.append(f"{'PASS: within' if budget.holds(result) else 'FAIL: over'} the {budget}.")
    return "\n".join(lines)


def _passes(result: Result, budget: Budget | None) -> bool:
    return not math.isnan(result.drift) if budget is None else budget.holds(result)


def number(value: float | None) -> float | str | None:
    """Return infinity and NaN as text: JSON has neither, and null means unmeasured."""
    return value if value is None or math.isfinite(value) else str(value)
