"""Which samples weights are fitted to, which check the fitting, and which give the figures."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from explorer.devices import Array
from explorer.errors import ExplorerError, InputError
from explorer.runtime.batch_pass import Batch
from explorer.runtime.padding import Padding, find_padding
from explorer.runtime.program import Program
from explorer.runtime.sample_axes import SampleAxes, find_sample_axes
from explorer.runtime.samples import sample_hashes, samples_in

FEWEST = 4  # Samples: two to fit to, and two to check on.
_ONE_IN, _ONE_IN_LARGE, _MOST_CHECKED = 5, 8, 256
_LARGE = 2**29  # Bytes of one sample's tensors.
_PIECE_BYTES, _PIECE_SAMPLES = 2**31, 64  # A backward pass holds all tensors of one piece.

Unit = frozenset[bytes]  # The hashes of samples that cannot be parted.


class Piece(NamedTuple):
    """Some samples of a batch, which are copied out only when they are needed."""

    batch: Batch
    axes: SampleAxes
    rows: np.ndarray
    is_held_out: bool

    @property
    def feeds(self) -> Batch:
        is_whole = len(self.rows) == self.axes.count(self.batch)
        return self.batch if is_whole else self.axes.taken(self.batch, self.rows)


class FittingData:
    """The calibration data, less any samples that the inputs need for figures of their own."""

    def __init__(
        self,
        reference: Program,
        calibration: Sequence[Batch] | None,
        inputs: Sequence[Batch],
        padding: Padding,
    ) -> None:
        self._reference, self._batches = reference, calibration or inputs
        self._is_given = calibration is not None
        self.padding = padding
        if calibration and not padding.masks:
            self.padding = find_padding(reference, calibration)
        self._axes = find_sample_axes(reference, self._batches)
        self._sample_bytes: int | None = None  # None if batches cannot be cut.
        self.trial: tuple[Batch, dict[str, Array]] | None = None  # A batch, and its outputs.
        self._try_one_sample()
        # Figures are taken of whole batches, or of rows along their first axis.
        self._measures_rows = self._axes.can_cut and self._axes.is_first
        self._units = [self._units_of(batch, self._axes.can_cut) for batch in self._batches]
        seen = {each for units in self._units for unit in units for each in unit}
        measured = (self._units_of(batch, self._measures_rows) for batch in inputs)
        wanted = list(dict.fromkeys(unit for units in measured for unit in units))
        self._is_split = 2 * sum(map(seen.isdisjoint, wanted)) < len(wanted)
        kept = {each for unit in wanted[::2] for each in unit} if self._is_split else set()
        self._pool = dict.fromkeys(x for units in self._units for x in units if kept.isdisjoint(x))
        self._fitted = {each for unit in self._pool for each in unit}
        if len(self._pool) < FEWEST:
            raise InputError(self._too_little())

    @functools.cached_property
    def fingerprint(self) -> str:
        hashes = (each for unit in self._pool for each in sorted(unit))
        return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """The samples in small batches. A sample that is repeated is always on one side."""
        units = list(self._pool)
        # Long texts and large images each tell much, and take long to check.
        usual = _ONE_IN_LARGE if (self._sample_bytes or 0) > _LARGE else _ONE_IN
        step = min(max(usual, len(units) // _MOST_CHECKED), len(units) // 2)
        held, pieces = set(units[step - 1 :: step]), []
        for batch, own in zip(self._batches, self._units, strict=True):
            for is_held in (False, True):
                rows = np.flatnonzero([x in self._pool and (x in held) == is_held for x in own])
                size = self._piece_size(batch)
                starts = range(0, len(rows), size)
                pieces += [Piece(batch, self._axes, rows[at : at + size], is_held) for at in starts]
        return pieces

    def count(self, *, held_out: bool) -> int:
        return sum(len(each.rows) for each in self.pieces if each.is_held_out == held_out)

    def unfitted(self, batch: Batch) -> np.ndarray:
        """Return flags, along a batch's first axis, for what had no part in the fitting."""
        flags = [self._fitted.isdisjoint(x) for x in self._units_of(batch, self._measures_rows)]
        return np.array(flags if self._measures_rows else flags[:1] * samples_in(batch), bool)

    def _units_of(self, batch: Batch, apart: bool) -> list[Unit]:
        """Return for each sample its own hash, or else those of its whole batch."""
        hashes = sample_hashes(self._axes.samples_first(batch), self.padding)
        if not self._axes.of:
            hashes = [hashlib.blake2b(b"".join(hashes), digest_size=16).digest()] * len(hashes)
        return [frozenset([x]) for x in hashes] if apart else [frozenset(hashes)] * len(hashes)

    def _piece_size(self, batch: Batch) -> int:
        if self._sample_bytes is None:
            return max(self._axes.count(batch), 1)
        growth = self._size(batch) / self._size(self._batches[0])  # Of longer texts, for example.
        return int(np.clip(_PIECE_BYTES / (self._sample_bytes * growth), 1, _PIECE_SAMPLES))

    def _size(self, batch: Batch) -> float:
        return max(sum(x.size for x in batch.values()), 1) / max(self._axes.count(batch), 1)

    def _try_one_sample(self) -> None:
        """Find out whether the model takes a sample alone, and how large its tensors are then."""
        graph = self._reference.graph
        if self._axes.can_cut:
            sample = self._axes.taken(self._batches[0], np.arange(1))
            values, outputs = graph.feeds(sample), [port.tensor for port in graph.outputs]
            events = self._reference.executor.walk(self._reference.compiled, values, outputs, True)
            with contextlib.suppress(ExplorerError):
                made = (ys for at, ys in events if not graph.nodes[at[-1]].operator.views)
                self._sample_bytes = max(sum(getattr(y, "nbytes", 0) for x in made for y in x), 1)
                self.trial = sample, values
        self._axes = self._axes._replace(can_cut=self._sample_bytes is not None)

    def _too_little(self) -> str:
        unit = "samples" if self._sample_bytes else "batches, since this model's cannot be cut,"
        count = len(self._pool)
        need = f"Refining needs at least {FEWEST} different {unit} to fit to, and has {count}."
        if not self._is_split:
            return f"{need} Pass more as calibration=; 32 to 128 samples are usual."
        cause = (
            "Since the calibration data repeats them"
            if self._is_given
            else "Without calibration data"
        )
        half = "inputs" if self._measures_rows else "inputs' batches"
        return (
            f"{need} {cause}, half of the {half} are kept back for the figures. Pass other data to "
            "load as calibration=; 32 to 128 samples are usual."
        )
