"""Telling a batch's samples apart."""

import hashlib

import numpy as np

from explorer.runtime.batch_pass import Batch
from explorer.runtime.padding import Padding


def samples_in(batch: Batch) -> int:
    return next((len(x) for x in batch.values() if x.ndim), 1)


def taken(batch: Batch, rows: np.ndarray) -> Batch:
    """Return a batch of some samples, by their positions. Inputs that all share stay whole."""
    count = samples_in(batch)
    if len(rows) == count:
        return batch
    return {name: x[rows] if x.shape[:1] == (count,) else x for name, x in batch.items()}


def sample_hashes(batch: Batch, padding: Padding) -> list[bytes]:
    """Return a hash of each sample, which is the same however far the sample is padded."""
    count, masks = samples_in(batch), sorted(set(padding.masks.values()), key=lambda m: m.name)
    flags = [batch[mask.name] == mask.real for mask in masks]
    digests = [hashlib.blake2b(digest_size=16) for _ in range(count)]
    for _, x in sorted(batch.items()):
        real = next((each for each in flags if each.shape == x.shape[:2]), None)
        for row, digest in enumerate(digests):
            own = x[row] if x.shape[:1] == (count,) else x
            digest.update((own if real is None else own[real[row]]).tobytes())
    return [digest.digest() for digest in digests]
