"""The samples whose output a plan changed most, in a form that a person can read."""

import itertools
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from explorer.analysis.evaluator import Evaluator
from explorer.devices.statistics import ScoreRows
from explorer.errors import InputError
from explorer.importers.data.preprocessing import Vocabulary
from explorer.objectives.drift import Drift
from explorer.objectives.output_kinds import Description, Kind
from explorer.objectives.parts import Layout, drift_of
from explorer.objectives.score_rows import parts_of, score_rows
from explorer.plan.plan import Plan
from explorer.runtime.runner import Outputs
from explorer.runtime.samples import samples_in
from explorer.runtime.worker import BatchState, Cancel

Picture = np.ndarray  # Height, width and 1 or 3 colours, in uint8.
Answer = tuple[str, ...] | Picture

_FEWEST_TOKENS = 1000  # Scores for more classes than this at each position are a language model's.
_SHOWN_VALUES = 3
_SHOWN_CHARACTERS = 80  # Of the nearest sample's text.
_ROWS_AT_ONCE = 256  # Of the table of similarities, which for a large batch would not fit.


@dataclass(frozen=True, kw_only=True, eq=False)
class Change:
    sample: int  # Counted through all batches.
    output: str
    drift: float
    differs: bool  # Whether a top class, token or nearest sample is another than the reference's.
    input: str | Picture | None
    label: str | None
    # The top class with its probability, the top token at each position, a picture, an embedding's
    # nearest sample in its batch with their similarity, or else the values that moved most.
    before: Answer
    after: Answer


def changes_of(
    evaluator: Evaluator, plan: Plan, vocabulary: Vocabulary, count: int, cancelled: Cancel
) -> list[Change]:
    """Return the samples that a plan changes most: first those with another answer."""
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
        raise InputError(f"count must be a positive whole number, not {count!r}.")
    evaluator = evaluator.measuring(plan)
    measured = evaluator.run(evaluator.reference_plan).measured
    name = measured.get("accuracy") or measured.get("kl_divergence") or measured.get("cosine")
    starts = tuple(itertools.accumulate(map(samples_in, evaluator.batches), initial=0))
    reducer = _Reducer(
        evaluator.drift, name or evaluator.drift.ports[0].name, vocabulary, count, starts
    )
    changes = itertools.chain.from_iterable(evaluator.reduce(plan, reducer, cancelled))
    worst = sorted(changes, key=lambda each: (not each.differs, -each.drift))[:count]
    places = evaluator.data.numbers
    return [replace(each, sample=places[each.sample]) for each in worst] if places else worst


@dataclass(frozen=True)
class _Reducer:
    drift: Drift
    output: str
    vocabulary: Vocabulary
    count: int
    starts: tuple[int, ...]  # The number of each batch's first sample.

    def __call__(self, outputs: Outputs) -> list[Change]:
        state, layout = outputs.state, self.drift.layouts(outputs)[self.output]
        rows = score_rows(outputs, self.output, layout)
        if rows and rows.top.ndim == 2 and len(rows.top) == samples_in(state.feeds):
            return self._of_sequences(state, rows, layout, outputs.run.shape(self.output)[-1])
        y, reference = outputs.run[self.output], outputs.reference[self.output]
        if y.shape != reference.shape:  # A shape that depends on the data has changed.
            y = np.full(reference.shape, np.nan, np.result_type(reference, np.float32))
        if reference.shape[:1] != (samples_in(state.feeds),):  # The batch counts as one sample.
            y, reference = y[None], reference[None]
            pieces = layout.pieces and layout.pieces._replace(numbers=layout.pieces.numbers[None])
            plain = replace(layout.description, kind=Kind.OTHER)
            layout = Layout(plain, None, layout.floor, pieces)
        description, real = layout.description, layout.real

        def pair(sample: int) -> tuple[np.ndarray, np.ndarray]:
            place = sample if real is None else (sample, real[sample])
            return y[place], reference[place]

        nearest = []  # In the run, and in the reference.
        if _is_embedding(description, y) and len(y) > 1:
            nearest = [_nearest(_pooled(each, real)) for each in (y, reference)]
        ranked = []
        for sample in range(len(y)):
            ours, theirs = map(np.atleast_1d, pair(sample))
            parts = layout.of_sample(sample).compare(y[sample, None], reference[sample, None])
            drift = drift_of(parts, theirs.dtype.kind not in "biu")
            differs = _has_classes(description) and not np.array_equal(
                _top(ours, description), _top(theirs, description)
            )
            if nearest:
                differs = nearest[0][sample][0] != nearest[1][sample][0]
            ranked.append((differs, drift))

        def answers(sample: int) -> list[Answer]:
            return [self._neighbour(state, *each[sample]) for each in nearest] or (
                self._answers(*pair(sample), description, None if real is None else real[sample])
            )

        return self._worst(state, ranked, answers)

    def _of_sequences(
        self, state: BatchState, rows: ScoreRows, layout: Layout, classes: int
    ) -> list[Change]:
        """Do the same for scores at each position, from what the device found of them."""
        real = np.ones(rows.top.shape, bool) if layout.real is None else layout.real
        own = [rows.of((sample, flags)) for sample, flags in enumerate(real)]
        ranked = [
            (bool((x.top != x.reference_top).any()), drift_of(parts_of(x.of(None), None)))
            for x in own
        ]

        def answers(sample: int) -> list[Answer]:
            return [self._names(x, classes) for x in (own[sample].top, own[sample].reference_top)]

        return self._worst(state, ranked, answers)

    def _worst(
        self,
        state: BatchState,
        ranked: list[tuple[bool, float]],
        answers: Callable[[int], list[Answer]],
    ) -> list[Change]:
        """``ranked`` says of each sample whether its answer differs, and its drift."""
        moved, changes = [sample for sample, (_, drift) in enumerate(ranked) if drift > 0], []
        for sample in sorted(moved, key=ranked.__getitem__, reverse=True)[: self.count]:
            (differs, drift), (after, before) = ranked[sample], answers(sample)
            changes.append(
                Change(
                    sample=self.starts[state.number] + sample,
                    output=self.output,
                    drift=drift,
                    differs=differs,
                    input=self._input(state, sample),
                    label=self._label(state, sample),
                    before=before,
                    after=after,
                )
            )
        return changes

    def _names(self, tops: np.ndarray, classes: int) -> Answer:
        return (self._tokens if classes > _FEWEST_TOKENS else self._classes)(tops.tolist())

    def _answers(
        self, y: np.ndarray, reference: np.ndarray, kind: Description, real: np.ndarray | None
    ) -> list[Answer]:
        both = (y, reference)
        if _has_classes(kind) and y.ndim == 1:
            return [self._best_class(scores, kind) for scores in both]
        if _has_classes(kind) and y.ndim == 2:
            return [self._names(_top(scores, kind), y.shape[kind.axis - 1]) for scores in both]
        if _colour_axis(y) is not None:
            return [_picture(x, reference) for x in both]
        if _has_classes(kind) and y.ndim == 3:  # A class for each pixel.
            classes = np.array([0, y.shape[kind.axis - 1] - 1])
            return [_picture(_top(scores, kind)[None], classes) for scores in both]
        return _most_moved(np.asarray(y), np.asarray(reference), real)

    def _neighbour(self, state: BatchState, other: int, similarity: float) -> Answer:
        if other < 0:
            return ("NaN",)
        name = f"sample {self.starts[state.number] + other}"
        if isinstance(text := self._input(state, other), str):
            name = f"“{text[:_SHOWN_CHARACTERS]}{'…' * (len(text) > _SHOWN_CHARACTERS)}”"
        return f"nearest to {name}", f"similarity {similarity:.3f}"

    def _best_class(self, scores: np.ndarray, kind: Description) -> tuple[str, ...]:
        best = int(_top(scores, kind))
        if best < 0:
            return self._classes([best])
        with np.errstate(all="ignore"):
            is_logit = kind.kind is Kind.LOGITS
            share = (
                1 / np.exp(scores - scores[best], dtype=float).sum() if is_logit else scores[best]
            )
        return *self._classes([best]), f"{share:.1%}"

    def _classes(self, indices: list[int]) -> tuple[str, ...]:
        known = self.vocabulary.classes
        return tuple(
            "NaN" if i < 0 else known[i] if i < len(known) else f"class {i}" for i in indices
        )

    def _tokens(self, ids: list[int]) -> tuple[str, ...]:
        texts = [None if token < 0 else self.vocabulary.text_of([token]) for token in ids]
        return tuple(
            "NaN" if token < 0 else f"#{token}" if text is None else text
            for token, text in zip(ids, texts, strict=True)
        )

    def _input(self, state: BatchState, sample: int) -> str | Picture | None:
        for name, x in state.feeds.items():
            if x.ndim == 4 and sample < len(x) and _colour_axis(x[sample]) is not None:
                return _picture(x[sample], x[sample])
            if name == "input_ids" and x.ndim == 2:
                mask = state.feeds.get("attention_mask", x[:0])
                ids = x[sample][mask[sample] != 0] if mask.shape == x.shape else x[sample]
                return self.vocabulary.text_of(ids.tolist()) or " ".join(map(str, ids))
        return None

    def _label(self, state: BatchState, sample: int) -> str | None:
        labels = state.labels
        if labels is None or labels.dtype.kind != "i" or labels.size != samples_in(state.feeds):
            return None
        return self._classes([label])[0] if (label := int(labels.flat[sample])) >= 0 else None


def _has_classes(description: Description) -> bool:
    return description.kind in (Kind.LOGITS, Kind.PROBABILITIES)


def _is_embedding(description: Description, y: np.ndarray) -> bool:
    """Whether an output has a vector for each sample, or for each of its positions."""
    return description.kind is Kind.EMBEDDING and y.ndim < 4 and description.axis == y.ndim - 1


def _pooled(y: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """Return a vector for each sample, in the direction of the mean over its real positions."""
    if real is not None:
        y = np.where(real.reshape(*real.shape, *[1] * (y.ndim - real.ndim)), y, 0)
    with np.errstate(all="ignore"):
        return np.asarray(y.sum(1, dtype=float) if y.ndim == 3 else y, float)


def _nearest(vectors: np.ndarray) -> list[tuple[int, float]]:
    """Return the most similar other row with their cosine, or -1 if a row has no direction."""
    found: list[tuple[int, float]] = []
    with np.errstate(all="ignore"):
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        for start in range(0, len(units), _ROWS_AT_ONCE):
            similar = units[start : start + _ROWS_AT_ONCE] @ units.T
            similar[np.isnan(similar)] = -np.inf
            np.fill_diagonal(similar[:, start:], -np.inf)
            best = similar.max(1)
            others = np.where(best > -np.inf, similar.argmax(1), -1)
            found += zip(others.tolist(), best.tolist(), strict=True)
    return found


def _most_moved(y: np.ndarray, reference: np.ndarray, real: np.ndarray | None) -> list[Answer]:
    """List the values that moved most, by their indices in the padded output."""
    with np.errstate(invalid="ignore", over="ignore"):
        moved = np.nan_to_num(abs(y.astype(float) - reference).ravel(), nan=np.inf)
    places = np.argsort(-moved, kind="stable")[:_SHOWN_VALUES]

    def text(x: np.ndarray, place: int) -> str:
        index = list(np.unravel_index(place, x.shape))
        if real is not None:
            index[:1] = np.argwhere(real)[index[0]]
        value = f"{x.flat[place].item():.5g}"
        return f"[{', '.join(map(str, index))}] = {value}" if index else value

    return [tuple(text(x, place) for place in places) for x in (y, reference)]


def _top(scores: np.ndarray, description: Description) -> np.ndarray:
    """Return one sample's top class at each position, and -1 where a score is NaN."""
    axis = max(description.axis - 1, 0)
    return np.where(np.isnan(scores).any(axis), -1, scores.argmax(axis))


def _colour_axis(x: np.ndarray) -> int | None:
    if x.ndim != 3 or sorted(x.shape)[1] < 4:
        return None
    return next((axis for axis in (0, 2) if x.shape[axis] in (1, 3)), None)


def _picture(x: np.ndarray, scale: np.ndarray) -> Picture:
    """Return an image in which the range of ``scale`` goes from black to white."""
    finite = scale[np.isfinite(scale)].astype(float)
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    with np.errstate(all="ignore"):
        shades = np.nan_to_num((x.astype(float) - low) / (high - low or 1)).clip(0, 1)
    return np.rint(255 * np.moveaxis(shades, _colour_axis(x) or 0, -1)).astype(np.uint8)
