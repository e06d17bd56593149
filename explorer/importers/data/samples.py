"""Telling which form the inputs have (arrays, texts, files, a folder, a loader), and reading it."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from explorer.errors import InputError, MissingFileError, listing
from explorer.importers.data import (
    conversations,
    encoding,
    folders,
    images,
    limits,
    sounds,
    tables,
    windows,
)
from explorer.importers.data.binding import Given, as_given, is_instance
from explorer.importers.data.labels import ClassNames
from explorer.importers.data.loaders import read_loader
from explorer.importers.data.number_tables import number_delimiter, read_numbers, without_tokenizer
from explorer.importers.data.preprocessing import Conversation, Preprocessing, Rows
from explorer.importers.data.text_tables import TABLE_SUFFIXES, read_texts, text_header
from explorer.storage.files import as_path, existing_file
from explorer.storage.numpy_files import array_bytes, is_array_file, read_arrays

ROWS_PER_BATCH = 1024

_FILE_SUFFIXES = (
    *(".npy", ".npz", ".txt", ".jsonl"),
    *TABLE_SUFFIXES,
    *images.SUFFIXES,
    *sounds.SUFFIXES,
)
_OTHER_SOUNDS = (".mp3", ".m4a", ".ogg", ".opus", ".aac", ".aiff")


@dataclass
class Samples:
    batches: list[Given] = field(default_factory=list)
    labels: Any = None  # Those that came with the inputs, in a form that the user could give.
    files: Sequence[Path] = ()  # Each sample's, if it has one of its own.
    folders: Sequence[tuple[str, ...]] = ()  # The subfolders that lead to each of them.
    order: str = ""  # A note, if the samples' order is not the only likely one.


@dataclass
class SampleReader:
    """Reads inputs of any form. Its notes reach reports, so they hold no path or unread file."""

    preprocessing: Preprocessing
    notes: list[str]
    # Whether labels follow, for which samples must stay whole. If None, the inputs may bring some.
    has_labels: bool | None = None
    sources: list[Path] = field(default_factory=list)  # The files that it has read.

    def read(self, inputs: Any) -> Samples:
        if isinstance(inputs, str | os.PathLike):
            return self._path(inputs)
        if _is_image(inputs):
            return self._images([inputs])
        if isinstance(inputs, tuple) and inputs and all(map(_is_text, inputs)):
            return self._texts(inputs)
        if isinstance(inputs, list | tuple) and conversations.are_messages(inputs):
            return self._chats(conversations.conversations_of(inputs))
        if isinstance(inputs, list):
            return self._list(inputs)
        if is_instance(inputs, "torch", "DataLoader") or isinstance(inputs, Iterator):
            return self._loader(inputs)
        if is_instance(inputs, "torch", "Dataset"):
            raise InputError("inputs is a Dataset. Pass DataLoader(inputs, batch_size=8).")
        return Samples([self._arrays(inputs)])

    def _list(self, items: list[Any]) -> Samples:
        if all(isinstance(item, str) for item in items) and any(map(_is_text, items)):
            return self._texts(items)
        # A pattern such as *.jpg also finds the ._ files in which macOS keeps attributes.
        items = [item for item in items if not (_is_path(item) and Path(item).name[:2] == "._")]
        if not items:
            raise InputError("inputs is an empty list. Give at least one batch.")
        if all(_is_image(item) or _ends(item, images.SUFFIXES) for item in items):
            return self._images([i if _is_image(i) else self._file(i) for i in items])
        if all(_ends(item, sounds.SUFFIXES) for item in items):
            return self._sounds([self._file(item) for item in items])
        if all(map(_is_path, items)):
            files = [self._file(item) for item in items]
            if not any(map(is_array_file, files)):
                return self._text_files(files)
            _check_array_files(files)
        if isinstance(items[0], list) and items[0] and is_instance(items[0][0], "torch", "Tensor"):
            return self._loader(items)  # As list(loader) gives them.
        if isinstance(items[0], list | int | float):
            raise InputError("A list is taken as batches. Make one array of it: np.array(inputs).")
        return Samples([self._arrays(item) for item in items])

    def _path(self, given: str | os.PathLike[str]) -> Samples:
        if os.path.isdir(as_path(given)) and os.fspath(given):
            return self._folder(as_path(given))
        if _is_text(given) and self.preprocessing.texts and not os.path.exists(as_path(given)):
            raise MissingFileError(
                f"There is no file or folder {given!r}. If it is a text, put it in a list."
            )
        path = self._file(given)
        if is_array_file(path):
            return Samples([self._arrays(path)])
        if _ends(path, images.SUFFIXES):
            return self._images([path])
        if _ends(path, sounds.SUFFIXES):
            return self._sounds([path])
        return self._text_file(path)

    def _file(self, given: str | os.PathLike[str]) -> Path:
        path = existing_file(given)
        if not path.is_file():  # Reading it might never end.
            raise InputError(f"{path} is a pipe or a device. Save its data in a file.")
        self.sources.append(path)
        return path

    def _folder(self, folder: Path) -> Samples:
        found = folders.files_in(folder)
        pictures = [file for file in found if _ends(file, images.SUFFIXES)]
        clips = [file for file in found if _ends(file, sounds.SUFFIXES)]
        are_sounds = bool(clips) and (not pictures or self._takes_sounds())
        files, kind = (clips, "sounds") if are_sounds else (pictures, "images")
        if not files:
            holds = f"holds {listing(file.name for file in found)}" if found else "is empty"
            raise InputError(
                f"There are no images, .wav or .flac files in the folder {folder}, which {holds}."
            )
        if others := len(found) - len(files):
            self.notes.append(f"Files that are no {kind} were left out: {others:,}.")
        samples = (self._sounds if are_sounds else self._images)([self._file(f) for f in files])
        for file, other in zip(files, sorted(files), strict=True):
            if file != other and not samples.order:
                samples.order = (
                    f"The {kind} are in natural order, with {file.name} before {other.name}. "
                    "Labels that do not name their files must be in that order."
                )
        subfolders = [file.parts[len(folder.parts) : -1] for file in files]
        if all(subfolders):
            samples.folders = subfolders
        elif any(subfolders):
            self.notes.append(
                f"The subfolders are not used as labels, since {subfolders.count(()):,} of the "
                f"{kind} lie in none."
            )
        return samples

    def _takes_sounds(self) -> bool:
        try:
            return bool(self.preprocessing.audio and self.preprocessing.audio.rate)
        except InputError:
            return False

    def _text_files(self, files: Sequence[Path]) -> Samples:
        each = (self._text_file(file) for file in files)
        parts = limits.collected(((part.batches, part.labels) for part in each), len(files))
        labels = [found for _, found in parts]
        has_labels = all(found is not None for found in labels)
        batches = [batch for batches, _ in parts for batch in batches]
        return Samples(batches, tables.Columns(labels) if has_labels else None)

    def _text_file(self, path: Path) -> Samples:
        if _ends(path, (".jsonl",)):
            return self._chats(conversations.read_conversations(path))
        if _ends(path, (".json",)):
            raise InputError(
                f"{path} is JSON. Pass its texts as a list, a text file or a CSV file, and chat "
                "messages as a list or a .jsonl file."
            )
        if _ends(path, _OTHER_SOUNDS):
            raise InputError(
                f"{path} is a kind of sound that is not read. Save it as .wav or .flac."
            )
        lines = tables.read_lines(path, "a .npy, .npz, image, sound or text file")
        are_texts = self.preprocessing.texts is not None and (
            not _ends(path, TABLE_SUFFIXES) or text_header(lines, path) is not None
        )
        if not are_texts and (delimiter := number_delimiter(lines)):
            return self._numbers(lines, delimiter, path)
        if not self.preprocessing.texts and any(tables.filled(lines)):
            raise without_tokenizer(path)
        is_table = _ends(path, TABLE_SUFFIXES) or text_header(lines, path) is not None
        if self.preprocessing.causal and not (is_table or self.has_labels):
            if windows.is_running_text(lines):
                self.notes.append(
                    f"{path.name} was read as one running text. If each line is a sample, pass a "
                    "list of the lines."
                )
                return self._texts(["\n".join(lines)])
            self.notes.append(
                f"Each line of {path.name} is a sample. If it is one running text, pass a list "
                "that holds it as one string."
            )
        texts, labels = read_texts(lines, path, self.notes)
        is_labelled = labels is not None and self.has_labels is not False
        return Samples(self._texts(texts, is_labelled).batches, labels)

    def _numbers(self, lines: Sequence[str], delimiter: str, path: Path) -> Samples:
        names = ClassNames(self.preprocessing.classes)
        table = read_numbers(
            lines, delimiter, path, lambda cell: names.named(cell) is not None, self.notes
        )
        batches: list[Given] = []
        for start in range(0, len(table.values), ROWS_PER_BATCH):
            rows = Rows(rows=table.values[start : start + ROWS_PER_BATCH])
            rows.path, rows.columns = path, table.columns
            batches.append(rows)
        return Samples(batches, table.labels)

    def _texts(self, texts: Sequence[str], is_labelled: bool = False) -> Samples:
        cut = None if is_labelled else self._windows(texts)
        return cut or Samples(encoding.text_batches(texts, self.preprocessing))

    def _windows(self, texts: Sequence[str]) -> Samples | None:
        """Cut a causal model's long texts. Return None if there is nothing to cut."""
        encoder = self.preprocessing.causal
        if encoder is None or self.has_labels:
            return None
        tokens = list(map(encoder.tokens_of, texts))
        if max(map(len, tokens)) <= windows.window_of(encoder):
            return None
        return Samples(windows.token_batches(tokens, encoder, self.notes))

    def _chats(self, chats: Sequence[Conversation]) -> Samples:
        encoder = self.preprocessing.causal
        if encoder is None:
            raise InputError(
                "The inputs are chat messages, which need a causal language model with its "
                "tokenizer and its config.json. Pass texts or arrays."
            )
        tokens = list(map(encoder.tokens_of, chats))
        return Samples(windows.token_batches(tokens, encoder, self.notes))

    def _images(self, sources: Sequence[Any]) -> Samples:
        batches = encoding.image_batches(sources, self.preprocessing)
        # Pillow remembers the file that an image came from.
        files = [each if _is_path(each) else getattr(each, "filename", "") for each in sources]
        return Samples(batches, files=[Path(os.fsdecode(f)) for f in files] if all(files) else ())

    def _sounds(self, files: Sequence[Path]) -> Samples:
        return Samples(encoding.sound_batches(files, self.preprocessing, self.notes), files=files)

    def _loader(self, loader: Iterable[Any]) -> Samples:
        batches, labels = read_loader(loader, self.notes)
        if all(_is_path(each) or _is_image(each) for each in batches):
            return self._list(batches)  # Single samples, as Path.glob gives them.
        are_texts = labels is None and all(map(_are_texts, batches))
        if are_texts and (cut := self._windows([text for batch in batches for text in batch])):
            return cut
        return Samples(limits.collected(map(self._batch, batches), len(batches)), labels)

    def _batch(self, x: Any) -> Given:
        if _are_texts(x):
            return encoding.text_batch(x, self.preprocessing)
        return self._arrays(tuple(x) if isinstance(x, list) else x)

    def _arrays(self, batch: object) -> Given:
        if isinstance(batch, str | os.PathLike):
            _check_array_files([path := self._file(batch)])
            arrays = read_arrays(path)
            # np.savez gives these names to arrays that were passed by position.
            unnamed = list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
            batch = tuple(arrays.values()) if unnamed or len(arrays) == 1 else arrays
        return as_given(batch)


def _check_array_files(files: Sequence[Path]) -> None:
    subject = listing(files, 2)
    limits.check_bytes(sum(map(array_bytes, files)), subject, limits.max_bytes())


def _is_text(value: object) -> bool:
    """Tell a text from a path, which ends as a data file does, and exists or has no spaces."""
    if not isinstance(value, str):
        return False
    if not value[-8:].lower().endswith(_FILE_SUFFIXES):
        return True
    has_spaces = len(re.split(r"[/\\]", value)[0].split()) > 1
    return has_spaces and not os.path.exists(value)


def _are_texts(batch: object) -> bool:
    return (
        isinstance(batch, list | tuple) and bool(batch) and all(isinstance(x, str) for x in batch)
    )


def _is_image(value: object) -> bool:
    return is_instance(value, "PIL", "Image")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _ends(value: Any, suffixes: Sequence[str]) -> bool:
    return _is_path(value) and Path(value).suffix.lower() in suffixes
