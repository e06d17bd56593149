"""Telling a batch's samples apart."""

import hashlib
from collections.abc import Sequence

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


def joined(batches: Sequence[Batch], padding: Padding, most: int) -> list[Batch]:
    """Join neighbours into batches of at most so many samples, where their shapes allow."""
    found: list[Batch] = []
    for batch in batches:
        has_room = bool(found) and samples_in(found[-1]) + samples_in(batch) <= most
        if has_room and (both := _both(found[-1], batch, padding)):
            found[-1] = both
        else:
            found.append(batch)
    return found


def _both(first: Batch, second: Batch, padding: Padding) -> Batch | None:
    masks, both = {mask.name: 1 - mask.real for mask in padding.masks.values()}, {}
    for name in first:
        pair = [first[name], second[name]]
        if any(
            x.shape[:1] != (samples_in(own),) for x, own in zip(pair, (first, second), strict=True)
        ):
            return None
        if any(
            all(each[name].shape[:2] == each[m].shape for each in (first, second)) for m in masks
        ):
            length = max(x.shape[1] for x in pair)
            widths = (
                [(0, (length - x.shape[1]) * (axis == 1)) for axis in range(x.ndim)] for x in pair
            )
            pair = [
                np.pad(x, w, constant_values=masks.get(name, 0))
                for x, w in zip(pair, widths, strict=True)
            ]
        if pair[0].shape[1:] != pair[1].shape[1:]:
            return None
        both[name] = np.concatenate(pair)
    return both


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
