"""What the probes of all batches add up to."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from explorer.analysis.sensitivities.probing import Key, Moves

_MOST_SIGNED = 4096  # Values of the outputs, over all batches, for which signs are kept.


class Estimates:
    def __init__(self) -> None:
        self._squares: dict[Key, float] = defaultdict(float)
        self._unknown: set[Key] = set()
        self._weight = self._ranked_weight = 0.0
        self._signed: list[Moves] | None = []

    def add(self, batch: Moves, ranked: np.ndarray | None) -> None:
        """Batches come in order. ``ranked`` flags the samples that count towards ``drifts``."""
        share = 1.0 if ranked is None else float(ranked.mean())
        columns = 1.0 if ranked is None else np.append(ranked, share)
        self._weight += batch.weight
        self._ranked_weight += batch.weight * share
        self._unknown |= batch.unknown
        with np.errstate(all="ignore"):
            for key, moves in batch.moves.items():
                self._squares[key] += float((moves * moves * columns).sum())
        kept = None if self._signed is None or not batch.is_exact else [*self._signed, batch]
        fits = kept is not None and sum(math.prod(each.shape) for each in kept) <= _MOST_SIGNED
        self._signed = kept if fits else None

    @property
    def drifts(self) -> dict[Key, float]:
        """Those that are not zero, with NaN where a gradient cannot tell."""
        weight = self._ranked_weight or 1
        found = {key: math.sqrt(square / weight) for key, square in self._squares.items()}
        return found | dict.fromkeys(self._unknown, math.nan)

    @property
    def has_signs(self) -> bool:
        """Whether the outputs are so few that each had a probe of its own."""
        return bool(self._signed) and not self._unknown

    def signed(self, keys: Iterable[Key]) -> np.ndarray:
        """Return how some changes move all outputs together. Its norm is their drift."""
        assert self._signed
        keys = list(keys)
        parts = [
            sum(
                (batch.moves[key] for key in keys if key in batch.moves), np.zeros(batch.shape)
            ).ravel()
            for batch in self._signed
        ]
        return np.concatenate(parts) / math.sqrt(self._weight or 1)
