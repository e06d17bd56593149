"""Comparing a run's outputs with the reference's and with labels, one batch at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from explorer.devices import device_of
from explorer.devices.statistics import ScoreRows
from explorer.errors import InputError
from explorer.formats.floats import format_of
from explorer.graph.graph import Port
from explorer.graph.roles import roles_of
from explorer.objectives.drift import Drift
from explorer.objectives.language import NextTokens
from explorer.objectives.metrics import (
    Mean,
    Metric,
    cosines,
    kl_divergences,
    next_token_losses,
    next_tokens,
    own_metric,
    top_classes,
    vectors,
)
from explorer.objectives.output_kinds import Description, Kind
from explorer.objectives.parts import Parts, add_to
from explorer.objectives.reordering import Mismatch, rows_moved
from explorer.objectives.samplewise import Losses
from explorer.objectives.score_rows import score_rows
from explorer.runtime.batch_pass import Batch
from explorer.runtime.runner import Outputs
from explorer.runtime.samples import samples_in

_SCORES = Kind.LOGITS, Kind.PROBABILITIES
_NO_CLASS = -1  # The prediction from scores that include NaN.
_THINNED = 64  # Values of a long last axis that tell enough of how a drift differs by sample.
_IGNORED_LABEL = -100  # PyTorch's mark for a position without a label.


@dataclass(frozen=True)
class _Output:
    name: str
    description: Description
    outputs: Outputs
    keep: np.ndarray | None  # Flags for the real positions.
    rows: ScoreRows | None  # If the device has compared it, its values need not be read.

    @property
    def y(self) -> np.ndarray:
        return self.outputs.run[self.name]

    @property
    def reference(self) -> np.ndarray:
        return self.outputs.reference[self.name]

    @property
    def kind(self) -> Kind:
        return self.description.kind

    @property
    def comparable(self) -> np.ndarray:
        # A shape that depends on the data can change, and then nothing of the output is right.
        same = self.y.shape == self.reference.shape
        return self.y if same else np.full_like(self.reference, np.nan)

    def vectors(self, filler: float) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if (y := self.comparable).size:
            yield from vectors(y, self.reference, self.description.axis, self.keep, filler)

    def divergences(self) -> list[np.ndarray]:
        """Return the KL divergence at each real position, in pieces."""
        if self.rows:
            return [self.rows.divergence[... if self.keep is None else self.keep].ravel()]
        are_logits = self.kind is Kind.LOGITS
        pairs = self.vectors(-np.inf if are_logits else 0)
        return [kl_divergences(*pair, are_logits=are_logits) for pair in pairs]

    def token_losses(self, tokens: np.ndarray) -> np.ndarray:
        if not self.rows:
            are_logits = self.kind is Kind.LOGITS
            return next_token_losses(self.comparable, tokens, self.keep, are_logits=are_logits)
        y, places = self.outputs.run.resident[self.name], next_tokens(tokens, self.keep)
        device = device_of(y)
        chosen = y.reshape(-1).take(device.upload(np.ravel_multi_index(places, y.shape, "wrap")))
        return np.asarray(self.rows.log_total[places[:2]] - device.download(chosen))


class _Hits(NamedTuple):
    """Where an output has the label's class, in the run and in the reference."""

    name: str
    run: np.ndarray
    reference: np.ndarray
    counted: np.ndarray


class OutputTotals:
    """Sums over some batches, and the outputs of the first batch, other than scores of tokens."""

    def __init__(self) -> None:
        self.outputs: dict[str, np.ndarray] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.statistics: dict[str, Parts] = {}
        self.mismatches: dict[str, Mismatch] = {}
        self.agreement, self.accuracy = Mean(), Mean()
        self.kl_divergence, self.cosine, self.metric = Mean(), Mean(), Mean()
        # Of a causal language model alone: its losses, and each position's divergence.
        self.token_loss, self.divergences = Mean(), list[np.ndarray]()
        self.measured: dict[str, str] = {}  # The output that each of them is of.
        self.drifts: list[Losses] = []  # Of each batch, roughly, for the uncertainty.

    def add(self, other: "OutputTotals") -> None:
        self.outputs |= other.outputs
        self.shapes |= other.shapes
        self.measured |= other.measured
        self.drifts += other.drifts
        self.divergences += other.divergences
        add_to(self.statistics, other.statistics)
        for name, new in other.mismatches.items():
            old = self.mismatches.setdefault(name, replace(new, batches=0))
            shown = new if old.moved and not new.moved else old  # Another length says more.
            self.mismatches[name] = replace(shown, batches=old.batches + new.batches)
        for name in ("agreement", "accuracy", "kl_divergence", "cosine", "metric", "token_loss"):
            getattr(self, name).merge(getattr(other, name))


class OutputReducer:
    """Reduces a batch to all that a Result shows of its outputs."""

    def __init__(
        self,
        drift: Drift,
        metric: Metric | None,
        assumed_classes: int | None,
        tokens: NextTokens | None = None,
    ) -> None:
        self._drift, self._metric, self._assumed_classes = drift, metric, assumed_classes
        self._tokens = tokens

    def __call__(self, outputs: Outputs) -> OutputTotals:
        totals, state, labels = OutputTotals(), outputs.state, outputs.state.labels
        if state.number == 0:
            run, scores = outputs.run, self._tokens and self._tokens.output
            totals.outputs = {name: run.copy_of(name) for name in run if name != scores}
            totals.shapes = {name: run.shape(name) for name in run}
        totals.statistics, ranked = self._drift.reduce(outputs), self._ranked(outputs)
        if outputs.run is not outputs.reference:
            totals.drifts = [self._drift.losses(outputs, samples_in(state.feeds), _THINNED)]
        for port in self._drift.ports:
            if mismatch := _mismatch(outputs, port):
                totals.mismatches[port.name] = mismatch
        if labels is not None and labels.dtype.kind == "i":
            if hits := self._hits(labels, ranked):
                totals.measured["accuracy"] = hits.name
                totals.accuracy.add(hits.run[hits.counted])
            # The output that the labels fit is the one that the user cares about.
            ranked.sort(key=lambda each: each.name != totals.measured.get("accuracy"))
        self._add_agreement(totals, ranked)
        self._add_scores(totals, ranked, state.feeds)
        self._add_cosine(totals, ranked)
        if self._metric is not None:
            value = own_metric(self._metric, dict(outputs.run), dict(outputs.reference), labels)
            totals.metric.add(np.full(samples_in(state.feeds), value))
        return totals

    def accuracy_drops(self, outputs: Outputs, count: int) -> Losses:
        """Return how many more of each sample's labels the reference gets right than the run."""
        labels = outputs.state.labels
        hits = None if labels is None else self._hits(labels, self._ranked(outputs))
        if hits is None:  # The output has another shape than the reference's.
            return Losses({None: np.ones((2, count))}, count, worst=1)
        lost = (hits.reference.astype(int) - hits.run) * hits.counted
        sums = np.stack([lost, hits.counted]).astype(np.float64)
        if lost.shape[:1] != (count,):
            sums = np.full((count, 2), sums.reshape(2, -1).sum(1) / count).T
        sums = sums.reshape(2, count, -1).sum(2)
        # Of a sample with many labels, one wrong answer is a small step.
        return Losses({None: sums}, count, worst=1 / math.sqrt(max(sums[1].mean(), 1)))

    def _ranked(self, outputs: Outputs) -> list[_Output]:
        found = (
            _Output(name, each.description, outputs, each.real, score_rows(outputs, name, each))
            for name, each in self._drift.layouts(outputs).items()
        )
        return sorted(found, key=lambda x: (not self._scores_tokens(x), x.description.rank))

    def _scores_tokens(self, output: _Output) -> bool:
        is_named = self._tokens is not None and output.name == self._tokens.output
        return is_named and output.kind in _SCORES and output.description.axis == 2

    def _add_agreement(self, totals: OutputTotals, ranked: list[_Output]) -> None:
        for each in ranked:
            has_classes = (
                each.kind is not Kind.EMBEDDING
                or each.name == totals.measured.get("accuracy")
                or (each.description.is_sigmoid and each.reference.ndim == 2)
            )
            if has_classes and (choices := _choices(each)):
                predicted, reference, counted, _ = choices
                totals.measured["agreement"] = each.name
                totals.agreement.add((predicted == reference)[counted])
                return

    def _add_scores(self, totals: OutputTotals, ranked: list[_Output], feeds: Batch) -> None:
        scores = next((x for x in ranked if x.kind in _SCORES), None)
        if scores is None:
            return
        totals.measured["kl_divergence"] = scores.name
        divergences = scores.divergences()
        for each in divergences:
            totals.kl_divergence.add(each)
        if self._tokens and self._scores_tokens(scores) and divergences:
            totals.divergences.append(np.concatenate(divergences))
            totals.token_loss.add(scores.token_losses(feeds[self._tokens.input]))

    def _add_cosine(self, totals: OutputTotals, ranked: list[_Output]) -> None:
        # An embedding that ends in a dense layer cannot be told from a classifier's logits.
        unsure = (x for x in ranked if x.kind is Kind.LOGITS and not self._scores_tokens(x))
        fitting = [x for x in ranked if x.kind is Kind.EMBEDDING] or [
            x for x in unsure if "logit" not in x.name.lower()
        ]
        if fitting:
            totals.measured["cosine"] = fitting[0].name
            for y, reference in fitting[0].vectors(0):
                totals.cosine.add(cosines(y, reference))

    def _hits(self, labels: np.ndarray, ranked: list[_Output]) -> _Hits | None:
        shapes = []
        options = [(each.name, _choices(each)) for each in ranked]
        options += [
            (each.name, _yes_or_no(each)) for each in ranked if np.isin(labels, (0, 1)).all()
        ]
        for name, (predicted, theirs, counted, classes) in ((n, c) for n, c in options if c):
            shapes.append(str(predicted.shape))
            if self._assumed_classes not in (None, classes):
                continue
            if predicted.squeeze().shape == labels.squeeze().shape:
                labels = labels.reshape(predicted.shape)
                counted = counted & (labels != _IGNORED_LABEL)
                stray = labels[counted & ((labels < 0) | (labels >= (classes or np.inf)))]
                if stray.size:
                    raise InputError(
                        f"The label {stray[0]} is none of the model's classes, which are counted "
                        f"from 0{f' to {classes - 1}' if classes else ''}."
                    )
                return _Hits(name, predicted == labels, theirs == labels, counted)
        # Labels may be meant for the user's metric alone, or be only our guess from folders.
        if self._metric is None and self._assumed_classes is None:
            fix = "No output holds class scores"
            fix = f"Give class numbers of shape {' or '.join(shapes)}" if shapes else fix
            raise InputError(
                f"Labels of shape {labels.shape} fit no output of the model. {fix}, or pass "
                "labels=False to go without."
            )
        return None


# The run's predictions, the reference's, where they count, and the number of classes if known.
_Choices = tuple[np.ndarray, np.ndarray, np.ndarray, int | None]


def _mismatch(outputs: Outputs, port: Port) -> Mismatch | None:
    name, shape = port.name, outputs.run.shape(port.name)
    if shape != (expected := outputs.reference.shape(name)):
        return Mismatch(shape, expected)
    if (is_direct := roles_of(outputs.source.graph).ranked.get(port.tensor)) is None:
        return None
    moved = rows_moved(outputs.run[name], outputs.reference[name], single_values=is_direct)
    return Mismatch(shape, expected, moved) if moved else None


def _choices(output: _Output) -> _Choices | None:
    """Return the top class at each position, if an output holds scores or class numbers."""
    rows, keep, classes = output.rows, output.keep, None
    y, reference = (rows.top, rows.reference_top) if rows else (output.y, output.reference)
    if y.shape != reference.shape:
        return None
    if rows:
        classes = output.outputs.run.shape(output.name)[-1]
    elif format_of(y.dtype):
        axis = output.description.axis
        if (y.ndim < 2 and output.kind is Kind.OTHER) or (classes := y.shape[axis]) < 2:
            return None
        if keep is not None and axis == 1:
            # The choice is among positions, as for the start of an answer: padding cannot win.
            flags, keep = keep.reshape(*keep.shape, *[1] * (y.ndim - 2)), None
            y, reference = (np.where(flags, scores, -np.inf) for scores in (y, reference))
        y, reference = (top_classes(scores, axis, _NO_CLASS) for scores in (y, reference))
    counted = np.ones(y.shape, bool)
    if keep is not None:
        counted[~keep] = False
    return y, reference, counted, classes


def _yes_or_no(output: _Output) -> _Choices | None:
    """Return the classes for a model that gives each sample one logit, or one probability."""
    if output.rows:
        return None
    y, reference = output.y, output.reference
    if not format_of(y.dtype) or y.shape != reference.shape or y.shape[1:] not in ((), (1,)):
        return None
    threshold = 0.5 if output.description.is_sigmoid else 0
    y, reference = (np.where(np.isnan(x), _NO_CLASS, x > threshold) for x in (y, reference))
    return y, reference, np.ones(y.shape, bool), 2
