"""Turning sounds into features with a model's feature extractor."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import CorruptFileError
from explorer.importers.data.preprocessing import Features
from explorer.importers.huggingface.processors.files import (
    TYPE_KEYS,
    Folder,
    config_in,
    explained,
    processor_settings,
)


@dataclass
class FeatureExtractor:
    folder: Folder

    @property
    def rate(self) -> int:
        return self._extractor.sampling_rate

    @property
    def max_samples(self) -> int | None:
        return getattr(self._extractor, "n_samples", None)

    def __call__(self, waves: Sequence[np.ndarray], /) -> Features:
        extractor = self._extractor
        with explained("The feature extractor cannot prepare the sounds"):
            features = extractor(list(waves), sampling_rate=self.rate, return_tensors="np")
        return self.folder.taken(features, "sounds")

    @functools.cached_property
    def _extractor(self) -> Any:
        return self.folder.load(_read_feature_extractor, "feature extractor")


def _read_feature_extractor(folder: Path) -> Any:
    import transformers

    settings = processor_settings(folder, "feature_extractor", "audio_processor")
    rate = settings.get("sampling_rate", 16_000)
    if not settings or "image_mean" in settings:
        raise ValueError("no file there says how to prepare sounds")
    if not isinstance(rate, int) or not 1000 <= rate <= 384_000:
        raise CorruptFileError(f"The feature extractor in {folder} has the sampling_rate {rate!r}.")
    is_typed = "model_type" in config_in(folder) or not settings.keys().isdisjoint(TYPE_KEYS)
    if not is_typed and "sampling_rate" in settings and settings.get("feature_size", 1) == 1:
        # It passes the wave on, normalised if the settings say so.
        return transformers.Wav2Vec2FeatureExtractor.from_dict({"do_normalize": False, **settings})
    return transformers.AutoFeatureExtractor.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
