"""Making batches of texts, images and sounds with a model's preprocessing."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.importers.data import images, limits, sounds
from explorer.importers.data.batching import stacked
from explorer.importers.data.binding import Given
from explorer.importers.data.preprocessing import Features, Prepared, Preprocessing

TEXTS_PER_BATCH = 8  # A language model's logits take megabytes for each text.
IMAGES_PER_BATCH = 8
SOUNDS_PER_BATCH = 2  # Attention over 30 seconds takes 50 MB a layer in the smallest models.


def text_batches(texts: Sequence[str], preprocessing: Preprocessing) -> list[Given]:
    # A tokenizer works on all of a batch before it cuts the texts.
    size = limits.MAX_CHARACTERS // max(max(map(len, texts)), 1)
    parts = _parts(texts, min(max(size, 1), TEXTS_PER_BATCH))
    return limits.collected((text_batch(part, preprocessing) for part in parts), len(parts))


def text_batch(texts: Sequence[str], preprocessing: Preprocessing) -> Given:
    encode = preprocessing.texts
    if encode is None:
        raise InputError(
            "The inputs are texts, and this model has no tokenizer. Pass arrays, or put its "
            "tokenizer.json beside the model file."
        )
    batch = Prepared(encode(texts))
    batch.at_length = functools.partial(encode, texts)
    return batch


def image_batches(sources: Sequence[Any], preprocessing: Preprocessing) -> list[Given]:
    encode = preprocessing.images
    if encode is None:
        raise InputError(
            "The inputs are images, and this model has no processor that says how to scale "
            "them. Pass arrays, or put its preprocessor_config.json beside the model file."
        )
    return _one_by_one(sources, lambda s: encode([images.open_image(s)]), IMAGES_PER_BATCH)


def sound_batches(
    files: Sequence[Path], preprocessing: Preprocessing, notes: list[str]
) -> list[Given]:
    audio = preprocessing.audio
    if audio is None:
        raise InputError(
            "The inputs are sounds, and this model has no feature extractor. Pass arrays, or "
            "put its preprocessor_config.json beside the model file."
        )
    cut: list[bool] = []

    def encode(file: Path) -> Features:
        wave, is_cut = sounds.read_sound(file, audio.rate, audio.max_samples)
        cut.append(is_cut)
        return audio([wave])

    def at_length(part: Sequence[Path], length: int) -> Features:
        waves = [sounds.read_sound(file, audio.rate, length)[0] for file in part]
        return audio([np.pad(wave, (0, length - len(wave))) for wave in waves])

    batches, left = _one_by_one(files, encode, SOUNDS_PER_BATCH), iter(files)
    for batch in batches:
        assert isinstance(batch, Prepared)
        if (first := next(iter(batch.values()))).ndim == 2:  # The wave it
            part = list(itertools.islice(left, len(first)))
            batch.at_length = functools.partial(at_length, part)
    if audio.max_samples and any(cut):
        notes.append(
            f"The model takes {audio.max_samples / audio.rate:g} seconds, so {sum(cut):,} of "
            f"the {len(files):,} sounds had to be cut."
        )
    return batches


def _one_by_one(
    sources: Sequence[Any], encode: Callable[[Any], Features], size: int
) -> list[Given]:
    """Prepare each sample alone, so that only one is ever held at its full size."""
    parts = _parts(sources, size)
    groups = limits.collected((stacked(list(map(encode, part))) for part in parts), len(parts))
    return [batch for group in groups for batch in group]


def _parts(samples: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(samples[start : start + size]) for start in range(0, len(samples), size)]
