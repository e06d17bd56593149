"""Measures of one batch's output, in float64, and their means over batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.errors import InputError

Outputs = dict[str, np.ndarray]
Metric = Callable[[Outputs, Outputs, np.ndarray | None], Any]

_CHUNK = 2**18  # Values at a time, since a language model's logits are too large to copy freely.
_UNDERFLOW = 2.0**-25  # The largest probability that float16 rounds to 0.


@dataclass
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, values: np.ndarray) -> None:
        self.total += float(values.sum())
        self.count += values.size

    def merge(self, other: "Mean") -> None:
        self.total += other.total
        self.count += other.count

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


def vectors(
    y: np.ndarray, reference: np.ndarray, axis: int, keep: np.ndarray | None, filler: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield matrices with a row for each real position, of a run and of the reference.

    Where the vectors run along the padded axis itself, the padding becomes ``filler``.
    """
    if keep is not None and axis == 1:
        flags, keep = keep.reshape(*keep.shape, *[1] * (y.ndim - 2)), None
        y, reference = (np.where(flags, each, filler) for each in (y, reference))
    y, reference = (np.moveaxis(each, axis, -1) for each in (y, reference))
    counted = np.ones(y.shape[:-1], bool)
    if keep is not None:
        counted[~keep] = False
    y, reference = (each.reshape(counted.size, each.shape[-1]) for each in (y, reference))
    rows, step = np.flatnonzero(counted), max(_CHUNK // y.shape[1], 1)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        yield y[part].astype(np.float64), reference[part].astype(np.float64)


def kl_divergences(y: np.ndarray, reference: np.ndarray, *, are_logits: bool) -> np.ndarray:
    """Return KL(reference ‖ y) in nats for each row in which the reference is a distribution."""
    with np.errstate(all="ignore"):
        if not are_logits:
            # Otherwise every float16 softmax with an unlikely class would diverge infinitely.
            y = np.where((y == 0) & y.any(1, keepdims=True), np.minimum(reference, _UNDERFLOW), y)
            y, reference = np.log(y), np.log(reference)
        log_q, log_p = _log_softmax(y), _log_softmax(reference)
        p = np.exp(log_p)
        divergences = np.where(p > 0, p * (log_p - log_q), 0).sum(1)
    divergences = np.where(np.isnan(log_q).any(1), np.inf, np.maximum(divergences, 0))
    return divergences[~np.isnan(log_p).any(1)]


def next_tokens(tokens: np.ndarray, real: np.ndarray | None) -> tuple[np.ndarray, ...]:
    """Return the sample and position of each real token that a real one follows, and that one."""
    real = np.ones(tokens.shape, bool) if real is None else real
    samples, places = np.nonzero(real[:, :-1] & real[:, 1:])
    return samples, places, tokens[samples, places + 1].astype(np.intp)


def next_token_losses(
    scores: np.ndarray, tokens: np.ndarray, real: np.ndarray | None, *, are_logits: bool
) -> np.ndarray:
    """Return -log p in nats of each of the ``next_tokens``. NaN scores give infinity.

    ``scores`` is (samples, positions, classes), and the others are (samples, positions).
    """
    samples, places, following = next_tokens(tokens, real)
    losses, step = np.empty(len(places)), max(_CHUNK // scores.shape[-1], 1)
    for part in (slice(start, start + step) for start in range(0, len(places), step)):
        rows = scores[samples[part], places[part]]
        with np.errstate(all="ignore"):
            rows = rows - rows.max(1, keepdims=True) if are_logits else np.log(rows)
            chosen = rows[np.arange(len(rows)), following[part]]
            losses[part] = np.log(np.exp(rows, rows).sum(1, np.float64)) - chosen
    return np.where(np.isnan(losses), np.inf, losses)


def perplexity(losses: Mean) -> float | None:
    with np.errstate(over="ignore"):
        return None if losses.value is None else float(np.exp(losses.value))


def percentile(parts: Sequence[np.ndarray], percent: float) -> float | None:
    """Interpolate as ``np.percentile`` does, which gives NaN beside an infinity."""
    if not (count := sum(map(len, parts))):
        return None
    place = (count - 1) * percent / 100
    ends = [math.floor(place), math.ceil(place)]
    low, high = map(float, np.partition(np.concatenate(parts), ends)[ends])
    return low if low == high else high if math.isinf(high) else low + (high - low) * (place % 1)


def top_classes(scores: np.ndarray, axis: int, undefined: int) -> np.ndarray:
    """Return the place of the highest score along an axis, or ``undefined`` if one is NaN."""
    # NumPy copies what it searches, so it gets a cache's worth at a time.
    scores = np.moveaxis(scores, axis, -1)
    rows, step = scores.reshape(-1, scores.shape[-1]), max(_CHUNK // scores.shape[-1], 1)
    found = np.empty(len(rows), np.intp)
    for start in range(0, len(rows), step):
        found[start : start + step] = rows[start : start + step].argmax(1)
    # A NaN counts as the highest.
    found[np.isnan(rows[np.arange(len(rows)), found])] = undefined
    return found.reshape(scores.shape[:-1])


def cosines(y: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the cosine of each row with a finite reference. A broken or zero row has 0."""
    with np.errstate(all="ignore"):
        a, b = (each / abs(each).max(1, keepdims=True) for each in (y, reference))
        found = (a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))
    found = np.where((y == reference).all(1), 1, np.clip(np.nan_to_num(found), -1, 1))
    return found[np.isfinite(reference).all(1)]


def own_metric(
    metric: Metric, outputs: Outputs, reference: Outputs, labels: np.ndarray | None
) -> float:
    usage = "It is called for each batch as metric(outputs, reference, labels), with two dicts."
    try:
        value = metric(outputs, reference, labels)
    except Exception as error:  # The user's own code, whose traceback stays attached.
        raise InputError(f"metric raised {type(error).__name__}: {error}. {usage}") from error
    try:
        if not isinstance(value, str) and math.prod(np.shape(value)) == 1:
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"metric must return one number, not {type(value).__name__}. {usage}")


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
