"""Inputs as batches of arrays, from arrays, texts, images, files, folders and loaders."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from explorer.errors import InputError, MissingFileError, listing
from explorer.files import as_path, existing_file
from explorer.io.containers.numpy_files import is_array_file, read_arrays
from explorer.io.containers.text_files import read_texts
from explorer.io.data import images
from explorer.io.data.binding import ByName, ByPosition, Given, is_torch, to_numpy
from explorer.io.data.loaders import read_loader
from explorer.io.data.preprocessing import Prepared, Preprocessing

TEXTS_PER_BATCH = 8  # A language model's logits take megabytes for each text.
IMAGES_PER_BATCH = 8

_FILE_SUFFIXES = (".npy", ".npz", ".txt", ".csv", ".tsv", *images.SUFFIXES)


@dataclass
class Samples:
    batches: list[Given] = field(default_factory=list)
    labels: Any = None  # Those that came with the inputs, in a form that the user could give.
    files: Sequence[Path] = ()
    folders: Sequence[str] = ()  # Each image's class folder.
    order: str = ""  # A note, if the samples' order is not the only likely one.


@dataclass
class SampleReader:
    preprocessing: Preprocessing
    notes: list[str]

    def read(self, inputs: Any) -> Samples:
        if isinstance(inputs, str | os.PathLike):
            return self._path(inputs)
        if images.is_image(inputs):
            return self._images([inputs])
        if isinstance(inputs, tuple) and inputs and all(map(_is_text, inputs)):
            return self._texts(inputs)
        if isinstance(inputs, list):
            return self._list(inputs)
        if is_torch(inputs, "DataLoader") or isinstance(inputs, Iterator):
            return self._loader(inputs)
        if is_torch(inputs, "Dataset"):
            raise InputError("inputs is a Dataset. Pass DataLoader(inputs, batch_size=8).")
        return Samples([_arrays(inputs)])

    def _list(self, items: list[Any]) -> Samples:
        if not items:
            raise InputError("inputs is an empty list. Give at least one batch.")
        if all(isinstance(item, str) for item in items) and any(map(_is_text, items)):
            return self._texts(items)
        if all(images.is_image(item) or _is_image_path(item) for item in items):
            return self._images([i if images.is_image(i) else existing_file(i) for i in items])
        if all(isinstance(item, str | os.PathLike) for item in items):
            files = [existing_file(item) for item in items]
            if not any(map(is_array_file, files)):
                return self._texts([t for file in files for t in read_texts(file, self.notes)[0]])
        if isinstance(items[0], list) and items[0] and is_torch(items[0][0], "Tensor"):
            return self._loader(items)  # As list(loader) gives them.
        if isinstance(items[0], list | int | float):
            raise InputError("A list is taken as batches. Make one array of it: np.array(inputs).")
        return Samples([_arrays(item) for item in items])

    def _path(self, given: str | os.PathLike[str]) -> Samples:
        if os.path.isdir(as_path(given)) and os.fspath(given):
            return self._folder(as_path(given))
        if _is_text(given) and self.preprocessing.texts and not os.path.exists(as_path(given)):
            raise MissingFileError(
                f"There is no file or folder {given!r}. If it is a text, put it in a list."
            )
        path = existing_file(given)
        if is_array_file(path):
            return Samples([_arrays(path)])
        if _is_image_path(path):
            return self._images([path])
        texts, labels = read_texts(path, self.notes)
        return Samples(self._texts(texts, f"{path} holds text, not arrays").batches, labels)

    def _folder(self, folder: Path) -> Samples:
        found = images.files_in(folder)
        files = [file for file in found if _is_image_path(file)]
        if not files:
            holds = f"holds {listing(file.name for file in found)}" if found else "is empty"
            raise InputError(f"There are no images in the folder {folder}, which {holds}.")
        if others := [file.name for file in found if not _is_image_path(file)]:
            self.notes.append(f"Files that are no images were left out: {listing(others)}.")
        samples = self._images(files)
        for file, other in zip(files, sorted(files), strict=True):
            if file != other and not samples.order:
                samples.order = (
                    f"The images are in natural order, with {file.name} before {other.name}. "
                    "Labels that do not name their files must be in that order."
                )
        loose = [file.name for file in files if file.parent == folder]
        if not loose:
            samples.folders = [file.parent.name for file in files]
        elif len(loose) < len(files):
            self.notes.append(
                f"The subfolders of {folder} are not used as labels, since some images are in "
                f"none: {listing(loose)}."
            )
        return samples

    def _texts(
        self,
        texts: Sequence[str],
        subject: str = "The inputs are texts",
        size: int = TEXTS_PER_BATCH,
    ) -> Samples:
        encode = self.preprocessing.texts
        if encode is None:
            raise InputError(
                f"{subject}, and this model has no tokenizer. Pass arrays, or put its "
                "tokenizer.json beside the model file."
            )
        return Samples([_prepared(encode(part)) for part in _parts(texts, size)])

    def _images(self, sources: Sequence[Any]) -> Samples:
        encode = self.preprocessing.images
        if encode is None:
            raise InputError(
                "The inputs are images, and this model has no processor that says how to scale "
                "them. Pass arrays, or put its preprocessor_config.json beside the model file."
            )
        batches: list[Given] = [
            _prepared(encode([images.open_image(source) for source in part]))
            for part in _parts(sources, IMAGES_PER_BATCH)
        ]
        are_files = all(isinstance(source, Path) for source in sources)
        return Samples(batches, files=sources if are_files else ())

    def _loader(self, loader: Iterable[Any]) -> Samples:
        batches, labels = read_loader(loader, self.notes)
        return Samples([self._batch(batch) for batch in batches], labels)

    def _batch(self, x: Any) -> Given:
        if isinstance(x, list | tuple) and x and all(isinstance(each, str) for each in x):
            return self._texts(x, size=len(x)).batches[0]
        return _arrays(tuple(x) if isinstance(x, list) else x)


def _arrays(batch: object) -> Given:
    if isinstance(batch, str | os.PathLike):
        arrays = read_arrays(existing_file(batch))
        # np.savez gives these names to arrays that were passed by position.
        unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
        batch = tuple(arrays.values()) if unnamed or len(arrays) == 1 else arrays
    if isinstance(batch, Mapping):
        given = {name: x for name, x in batch.items() if x is not None}
        named = ByName({name: to_numpy(x, f"The input {name!r}") for name, x in given.items()})
        named.absent = [name for name in batch if name not in given]
        return named
    parts = dict(enumerate(batch if isinstance(batch, tuple) else (batch,)))
    absent = [position for position, x in parts.items() if x is None]
    if len(absent) == len(parts):
        raise InputError("A batch of the inputs holds no arrays.")
    listed = ByPosition(to_numpy(x, f"Input {at}") for at, x in parts.items() if x is not None)
    listed.absent = absent
    return listed


def _prepared(batch: Mapping[str, Any]) -> Prepared:
    return Prepared({name: to_numpy(x, f"The input {name!r}") for name, x in batch.items()})


def _parts(samples: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(samples[start : start + size]) for start in range(0, len(samples), size)]


def _is_text(value: object) -> bool:
    """A string is a path if it ends as a data file does, and exists or has no spaces."""
    if not isinstance(value, str):
        return False
    ends_as_file = value.lower().endswith(_FILE_SUFFIXES)
    has_spaces = len(re.split(r"[/\\]", value)[0].split()) > 1
    return not ends_as_file or (has_spaces and not os.path.exists(value))


def _is_image_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() in images.SUFFIXES
