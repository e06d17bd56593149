"""The headline figures of a run, in words."""

import math
from collections import Counter
from typing import NamedTuple

from explorer.analysis.result import (
    Partial,
    Result,
    accuracy_doubt,
    drift_doubt,
    format_bytes,
    format_share,
    language_figures,
)
from explorer.errors import listing
from explorer.plan.plan import Plan
from explorer.ui.appearance import UNMEASURED, format_cosine, format_drift
from explorer.ui.targets import with_target_named

_LARGE_KL = 0.1  # Nats a position, which raise the perplexity by about a tenth.
_CONTEXT = 1024


class Card(NamedTuple):
    key: str
    title: str
    value: str
    detail: str
    bad: bool = False


def cards_of(result: Result) -> list[Card]:
    # From a tenth on, an output is no longer an approximation of the reference.
    broken = result.drift >= 0.1 or math.isnan(result.drift)
    detail = "nothing to compare" if math.isnan(result.drift) else "relative error"
    detail = f"likely {doubt}" if (doubt := drift_doubt(result)) else detail
    cards = _language_cards(result)
    # Drift misjudges token scores, most of which belong to tokens that are never chosen.
    broken = math.isinf(result.drift) if cards else broken
    cards.append(Card("drift", "Output drift", format_drift(result.drift), detail, broken))
    shown = {card.key for card in cards}
    cards += [card for card in _metric_cards(result) if card.key not in shown]
    for key, title in (("parameters", "Parameters"), ("activations", "Peak activations")):
        ours, theirs = getattr(result.memory, key), getattr(result.reference_memory, key)
        share = _saving(ours, theirs)
        cards.append(Card(key, title, format_bytes(ours), share))
    if size := result.memory.kv_cache(_CONTEXT):
        cards.append(Card("kv_cache", "KV cache", format_bytes(size), f"for {_CONTEXT:,} tokens"))
    if inference := result.inference:
        peak = format_bytes(inference.peak_bytes)
        cards.append(Card("pool", "Peak on the GPU", peak, "this plan alone, with its weights"))
        cards.append(Card("inference", "Inference", _duration(inference.seconds), result.device))
    title = f"Ran {result.recomputed} of {len(result.layers)} layers"
    cards.append(Card("time", title, _duration(result.seconds), result.device))
    return cards


def partial_values(found: Partial) -> dict[str, str]:
    """Return the figures that a run has so far, by the keys of their cards."""
    kl, agreement = found.kl_divergence, found.agreement
    values = {"drift": format_drift(found.drift)}
    if not math.isnan(found.drift):
        values |= {} if kl is None else {"kl": format_drift(kl)}
        values |= {} if agreement is None else {"agreement": _percent(agreement)}
    return values


def formats_of(result: Result) -> str:
    """Count the layers of each precision, without formats that have no effect. Name the target."""
    counts = Counter(layer.effective for layer in result.layers.values())
    formats = ", ".join(f"{count} {each}" for each, count in counts.most_common()) or "no layers"
    refined = sum(bool(layer.refined) for layer in result.layers.values())
    formats += f"; {result.plan.kv_cache} KV cache" * bool(result.plan.kv_cache)
    formats += f"; {refined} refined" * is_refined(result.plan)
    return with_target_named(formats, result.plan.target)


def is_refined(plan: Plan) -> bool:
    return bool(plan.calibration.refinement.methods)


def alarms_of(result: Result) -> list[str]:
    """Return the reasons not to trust a plan, in a few words each."""
    harmful = sum(not each.harmless for each in result.findings)
    alarms = [f"{harmful} harmful finding{'s' * (harmful > 1)}"] if harmful else []
    if result.unmeasured:
        alarms.append(f"no sample shows the effect on {listing(result.unmeasured, 3)}")
    return alarms + [f"{card.title.lower()} {card.value}" for card in cards_of(result) if card.bad]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{int(seconds < 0.01)}f} ms"


def _language_cards(result: Result) -> list[Card]:
    if not (figures := language_figures(result)):
        return []
    bad = (result.kl_divergence or 0) >= _LARGE_KL
    against = f"reference {figures.reference_perplexity}"
    return [
        Card("kl", "KL divergence", figures.kl, f"99th percentile {figures.kl_p99}", bad),
        Card("agreement", "Top-token agreement", figures.agreement, "with the reference"),
        Card("perplexity", "Perplexity", figures.perplexity, against),
    ]


def _metric_cards(result: Result) -> list[Card]:
    cards, scores = [], result.measured.get("kl_divergence")
    # One output is shown either as class scores or as an embedding.
    embedding = result.measured.get("cosine") if result.measured.get("cosine") != scores else None
    if result.agreement is not None and result.measured["agreement"] != embedding:
        # Scores that share a large offset, as GPT-2's do, change their order with little drift.
        agreement, bad = _percent(result.agreement), result.agreement < 0.9
        cards.append(Card("agreement", "Top-1 agreement", agreement, "with the reference", bad))
    if result.accuracy is not None and result.reference_accuracy is not None:
        doubt = accuracy_doubt(result)
        against = f"{doubt and f'likely {doubt}, '}reference {_percent(result.reference_accuracy)}"
        cards.append(Card("accuracy", "Accuracy", _percent(result.accuracy), against))
    if result.kl_divergence is not None:
        cards.append(Card("kl", "KL divergence", format_drift(result.kl_divergence), "nats"))
    if result.cosine is not None and embedding is not None:
        cards.append(Card("cosine", "Cosine similarity", format_cosine(result.cosine), embedding))
    if result.metric is not None and result.reference_metric is not None:
        against = f"reference {result.reference_metric:.4g}"
        cards.append(Card("metric", "Your metric", f"{result.metric:.4g}", against))
    return cards


def _saving(ours: int, theirs: int) -> str:
    if ours == theirs or not theirs:
        return "as the reference" if theirs else ""
    share = abs(1 - ours / theirs)
    return f"{share:.0%} {'below' if ours < theirs else 'above'} {format_bytes(theirs)}"


def _percent(share: float) -> str:
    return UNMEASURED if math.isnan(share) else format_share(share)
