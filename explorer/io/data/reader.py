"""The user's inputs and labels, in whichever form they come, as batches of arrays."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from explorer.errors import InputError, listing
from explorer.io.data.binding import Given
from explorer.io.data.labels import ClassNames, read_labels
from explorer.io.data.preprocessing import Prepared, Preprocessing
from explorer.io.data.samples import SampleReader


@dataclass(frozen=True)
class Data:
    batches: list[Given]
    labels: list[np.ndarray] | None  # For each batch.
    notes: list[str]
    # If classes were numbered by the order of folders, the model must have just as many.
    assumed_classes: int | None = None

    def labels_for(self, bound: Sequence[Mapping[str, np.ndarray]]) -> list[np.ndarray] | None:
        """Binding may have cut texts or images into the smaller batches that a model needs."""
        if self.labels is None or len(bound) == len(self.labels):
            return self.labels
        return split_labels(np.concatenate(self.labels), [dict(batch) for batch in bound])


def read_data(
    inputs: object, labels: object, preprocessing: Preprocessing, *, any_targets: bool = False
) -> Data:
    """Labels that come with the inputs are used unless ``labels`` is given, or is False.

    With ``any_targets``, for a user's own metric, labels need not be whole numbers.
    """
    notes: list[str] = []
    samples = SampleReader(preprocessing, notes).read(inputs)
    names, assumed = ClassNames(preprocessing.classes), None
    if labels is not None and labels is not False and samples.order:
        notes.append(samples.order)
    if labels is None:
        labels = samples.labels
        if samples.folders:
            labels, assumed = _folder_labels(samples.folders, names, notes)
    if labels is None or labels is False:
        return Data(samples.batches, None, notes)
    if isinstance(labels, list) and labels and _has_axes(labels[0]):
        parts = [read_labels(part, names, (), notes, any_targets) for part in labels]
        if len(parts) == len(samples.batches):
            return Data(samples.batches, parts, notes)
    whole = read_labels(labels, names, samples.files, notes, any_targets)
    return Data(samples.batches, split_labels(whole, samples.batches), notes, assumed)


def split_labels(labels: np.ndarray, batches: Sequence[Given]) -> list[np.ndarray]:
    if len(batches) == 1 and not isinstance(batches[0], Prepared):
        return [labels]  # Only the output can tell which axis counts the samples.
    arrays = (list(batch.values()) if isinstance(batch, dict) else batch for batch in batches)
    sizes = [next((len(x) for x in each if x.ndim), 1) for each in arrays]
    if len(labels) != sum(sizes):
        raise InputError(f"There are {len(labels)} labels for {sum(sizes)} samples.")
    return np.split(labels, np.cumsum(sizes)[:-1])


def _has_axes(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) > 0


def _folder_labels(
    folders: Sequence[str], names: ClassNames, notes: list[str]
) -> tuple[np.ndarray | None, int | None]:
    """Return each image's class, and the number of classes if their order had to be assumed."""
    distinct = sorted(set(folders))
    if all(names.named(folder) is not None for folder in distinct):
        return names.numbers(folders), None
    if all(re.fullmatch(r"[0-9]{1,6}", folder) for folder in distinct):
        notes.append("The subfolders' names were taken as class numbers, counted from 0.")
        return np.array(list(map(int, folders))), None
    # Hugging Face calls classes that nobody named LABEL_0, LABEL_1 and so on.
    unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(names.classes))
    if unnamed and len(distinct) > 1:
        numbers = {folder: index for index, folder in enumerate(distinct)}
        notes.append(
            "The model does not name its classes, so the subfolders were numbered in sorted "
            f"order, as ImageFolder does: {listing(f'{f} = {i}' for f, i in numbers.items())}. "
            f"There is an accuracy only if it has just these {len(distinct)} classes."
        )
        return np.array([numbers[folder] for folder in folders]), len(distinct)
    stray = [folder for folder in distinct if names.named(folder) is None]
    notes.append(
        f"There is no accuracy, since the subfolders {listing(map(repr, stray))} do not each name "
        "one class of the model. Name them by class name or number, or pass labels."
    )
    return None, None
