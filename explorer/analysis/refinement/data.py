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
from explorer.runtime.samples import sample_hashes, samples_in, taken

FEWEST = 4  # Samples: two to fit to, and two to check on.
_ONE_IN, _ONE_IN_LARGE, _MOST_CHECKED = 5, 8, 256
_LARGE = 2**29  # Bytes of one sample's tensors.
_PIECE_BYTES, _PIECE_SAMPLES = 2**31, 64  # A backward pass holds all tensors of one piece.


class Piece(NamedTuple):
    """Some samples of a batch, which are copied out only when they are needed."""

    batch: Batch
    rows: np.ndarray
    is_held_out: bool

    @property
    def feeds(self) -> Batch:
        return taken(self.batch, self.rows)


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
        self._sample_bytes: int | None = None  # None if batches cannot be cut.
        self.trial: tuple[Batch, dict[str, Array]] | None = None  # A batch, and its outputs.
        self._try_one_sample()
        self._hashes = [self._hashed(batch) for batch in self._batches]
        self._pool = dict.fromkeys(each for hashes in self._hashes for each in hashes)
        wanted = list(dict.fromkeys(each for batch in inputs for each in self._hashed(batch)))
        self._is_split = 2 * sum(each not in self._pool for each in wanted) < len(wanted)
        for each in wanted[::2] if self._is_split else ():
            self._pool.pop(each, None)
        if len(self._pool) < FEWEST:
            raise InputError(self._too_little())

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(self._pool)).hexdigest()[:32]

    @functools.cached_property
    def pieces(self) -> list[Piece]:
        """The samples in small batches. A sample that is repeated is always on one side."""
        hashes = list(self._pool)
        # Long texts and large images each tell much, and take long to check.
        usual = _ONE_IN_LARGE if (self._sample_bytes or 0) > _LARGE else _ONE_IN
        step = min(max(usual, len(hashes) // _MOST_CHECKED), len(hashes) // 2)
        held, pieces = set(hashes[step - 1 :: step]), []
        for batch, own in zip(self._batches, self._hashes, strict=True):
            for is_held in (False, True):
                rows = np.flatnonzero([x in self._pool and (x in held) == is_held for x in own])
                size = self._piece_size(batch)
                starts = range(0, len(rows), size)
                pieces += [Piece(batch, rows[at : at + size], is_held) for at in starts]
        return pieces

    def count(self, *, held_out: bool) -> int:
        return sum(len(each.rows) for each in self.pieces if each.is_held_out == held_out)

    def unfitted(self, batch: Batch) -> np.ndarray:
        """Return flags for a batch's samples that had no part in the fitting."""
        return np.array([each not in self._pool for each in self._hashed(batch)], bool)

    def _hashed(self, batch: Batch) -> list[bytes]:
        """Return a hash for each sample. Where batches cannot be cut, it is the whole batch's."""
        hashes = sample_hashes(batch, self.padding)
        if self._sample_bytes is None:
            return [hashlib.blake2b(b"".join(hashes), digest_size=16).digest()] * len(hashes)
        return hashes

    def _piece_size(self, batch: Batch) -> int:
        if self._sample_bytes is None:
            return samples_in(batch)
        growth = _size(batch) / _size(self._batches[0])  # Of longer texts or larger images.
        return int(np.clip(_PIECE_BYTES / (self._sample_bytes * growth), 1, _PIECE_SAMPLES))

    def _try_one_sample(self) -> None:
        """Find out whether the model takes a sample alone, and how large its tensors are then."""
        graph, first = self._reference.graph, self._batches[0]
        count = samples_in(first)
        if count > 1 and any(port.shape and port.shape[0] == count for port in graph.inputs):
            return
        sample, outputs = taken(first, np.arange(1)), [port.tensor for port in graph.outputs]
        values = graph.feeds(sample)
        events = self._reference.executor.walk(self._reference.compiled, values, outputs, True)
        with contextlib.suppress(ExplorerError):
            made = (ys for at, ys in events if not graph.nodes[at[-1]].operator.views)
            self._sample_bytes = max(sum(getattr(y, "nbytes", 0) for ys in made for y in ys), 1)
            self.trial = sample, values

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
        return (
            f"{need} {cause}, half of the inputs are kept back for the figures. Pass other data to "
            "load as calibration=; 32 to 128 samples are usual."
        )


def _size(batch: Batch) -> float:
    return max(sum(x.size for x in batch.values()), 1) / max(samples_in(batch), 1)
