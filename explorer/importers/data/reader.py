"""The user's inputs and labels, in whichever form they come, as batches of arrays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from explorer.errors import InputError
from explorer.importers.data.binding import Given
from explorer.importers.data.folders import folder_labels
from explorer.importers.data.labels import ClassNames, LabelReader
from explorer.importers.data.limits import within_memory
from explorer.importers.data.preprocessing import Prepared, Preprocessing
from explorer.importers.data.samples import SampleReader, Samples
from explorer.importers.data.tables import Columns


@dataclass(frozen=True)
class Data:
    batches: list[Given]
    labels: list[np.ndarray] | None  # For each batch.
    notes: list[str]
    # If classes were numbered by the order of folders, the model must have just as many.
    assumed_classes: int | None = None
    sources: tuple[Path, ...] = ()  # Every file that it was read from, resolved.

    def labels_for(self, bound: Sequence[Mapping[str, np.ndarray]]) -> list[np.ndarray] | None:
        """Return the labels for each bound batch. Binding may have cut ours to fit the model."""
        batches: list[Given] = [dict(batch) for batch in bound]
        is_ours = isinstance(self.batches[0], Prepared)
        if self.labels is None or not is_ours or _sizes(batches) == _sizes(self.batches):
            return self.labels
        return split_labels(np.concatenate(self.labels), batches)


@within_memory("the inputs and their labels")
def read_data(
    inputs: object, labels: object, preprocessing: Preprocessing, *, any_targets: bool = False
) -> Data:
    """Read inputs and labels. Those that come with the inputs serve if ``labels`` is None.

    With ``any_targets``, for a user's own metric, labels need not be whole numbers.
    """
    notes: list[str] = []
    reader = SampleReader(preprocessing, notes, None if labels is None else labels is not False)
    samples, assumed = reader.read(inputs), None
    names = ClassNames(preprocessing.classes)
    if labels is not None and labels is not False and samples.order:
        notes.append(samples.order)
    if labels is None and samples.folders:
        labels, assumed = folder_labels(samples.folders, names, notes)
    elif labels is None:
        labels = samples.labels
        if not any_targets and _has_fractions(labels):
            notes.append("The table's targets are no classes, so only a metric would use them.")
            labels = None
    label_reader = LabelReader(names, notes, any_targets)
    parts = None if labels is None or labels is False else _labels(labels, samples, label_reader)
    files = (*reader.sources, *samples.files, *label_reader.sources, *preprocessing.sources)
    sources = dict.fromkeys(Path(os.path.realpath(file)) for file in dict.fromkeys(files))
    return Data(samples.batches, parts, notes, assumed, tuple(sources))


def _labels(labels: object, samples: Samples, reader: LabelReader) -> list[np.ndarray]:
    if isinstance(labels, Columns):
        labels = np.concatenate([reader.read(part) for part in labels])
    if isinstance(labels, list) and labels and _has_axes(labels[0]):
        parts = [reader.read(part) for part in labels]
        if len(parts) == len(samples.batches):
            return parts
    return split_labels(reader.read(labels, samples.files), samples.batches)


def _has_fractions(labels: object) -> bool:
    parts = labels if isinstance(labels, Columns) else [labels]
    return any(isinstance(part, np.ndarray) and part.dtype.kind == "f" for part in parts)


def _sizes(batches: Sequence[Given]) -> list[int]:
    arrays = (list(batch.values()) if isinstance(batch, dict) else batch for batch in batches)
    return [next((len(x) for x in each if x.ndim), 1) for each in arrays]


def split_labels(labels: np.ndarray, batches: Sequence[Given]) -> list[np.ndarray]:
    if len(batches) == 1 and not isinstance(batches[0], Prepared):
        return [labels]  # Only the output can tell which axis counts the samples.
    sizes = _sizes(batches)
    if len(labels) != sum(sizes):
        raise InputError(f"There are {len(labels)} labels for {sum(sizes)} samples.")
    return np.split(labels, np.cumsum(sizes)[:-1])


def _has_axes(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0
