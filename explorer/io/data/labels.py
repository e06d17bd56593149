"""Labels as class numbers, from arrays, class names, text files and tables."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from explorer.errors import InputError, listing
from explorer.files import existing_file
from explorer.io.containers import text_files
from explorer.io.containers.numpy_files import is_array_file, read_arrays
from explorer.io.containers.text_files import LABEL_COLUMNS, Column, Row, plain
from explorer.io.data.binding import to_numpy
from explorer.precision.formats import format_of

# np.savetxt writes 1.000000000000000000e+00. 1.000 is left out, since it may be a thousand.
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.0{0,2}|\.0{4,}|(\.\d+)?[eE][+-]?\d{1,2})?", re.ASCII)
_NOT_LABELS = ("id", "index", "idx", "row", "sample", "sample id", "image id")
_FILE_COLUMNS = ("file", "file name", "filename", "path", "file path", "image", "image id", "name")


class ClassNames:
    """Finds the number of a class by its name, by one of its synonyms, or by the number itself."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self._exact: dict[str, set[int]] = {}
        self._whole: dict[str, set[int]] = {}
        self._synonyms: dict[str, set[int]] = {}
        for index, name in enumerate(classes):
            self._exact.setdefault(name, set()).add(index)
            self._whole.setdefault(plain(name), set()).add(index)
            for synonym in name.split(","):
                self._synonyms.setdefault(plain(synonym), set()).add(index)

    def named(self, word: str) -> int | None:
        """Return None also for a name that several classes have."""
        key = plain(word)
        found = self._exact.get(word) or self._whole.get(key) or self._synonyms.get(key, set())
        return min(found) if len(found) == 1 else None

    def find(self, word: str) -> int | None:
        found = self.named(word)
        return _whole_number(word) if found is None else found

    def numbers(self, words: Sequence[str], places: Sequence[str] = ()) -> np.ndarray:
        """All are names or all are numbers, since a class may be named ``1`` and numbered 0."""
        for lookup in (self.named, _whole_number):
            known = {word: lookup(word) for word in set(words)}
            if None not in known.values():
                return np.array([known[word] for word in words], np.int64)
        stray = next((i for i, word in enumerate(words) if self.find(word) is None), None)
        if stray is None:
            raise InputError("The labels mix class names with class numbers. Use one or the other.")
        names = (
            f"nor the name of just one of the model's classes: {listing(map(repr, self.classes))}"
            if self.classes
            else "and the model does not name its classes. Give class numbers"
        )
        where = places[stray] if places else ""
        raise InputError(f"The label {words[stray]!r}{where} is not a class number, {names}.")


def read_labels(
    labels: object, names: ClassNames, files: Sequence[Path], notes: list[str], any_targets: bool
) -> np.ndarray:
    """``files`` are the samples if they are images, which a table may list in another order."""
    if isinstance(labels, Column):
        return names.numbers(labels.words, labels.places)
    if isinstance(labels, str | os.PathLike):
        path = existing_file(labels)
        if not is_array_file(path):
            return _read_table(path, names, files, notes)
        arrays = read_arrays(path)
        titled = [name for name in arrays if plain(name) in LABEL_COLUMNS]
        if len(titled or arrays) != 1:
            raise InputError(f"{path} holds {listing(arrays) or 'nothing'}. Name one `labels`.")
        labels = arrays[next(iter(titled or arrays))]
    if (words := _words(labels)) is not None:
        return names.numbers(words)
    array = np.atleast_1d(to_numpy(labels, "labels"))
    array = array.astype(fmt.arithmetic) if (fmt := format_of(array.dtype)) else array
    if any_targets and array.dtype.kind == "f" and (array != np.round(array)).any():
        return array.copy()
    with np.errstate(invalid="ignore"):
        numbers = array.astype(np.int64)
    if (numbers != array).any():
        raise InputError(f"labels must be class numbers, but hold {array[numbers != array][0]}.")
    return numbers


def _words(labels: object) -> list[str] | None:
    if type(labels).__module__.startswith("pandas"):
        labels = np.asarray(labels)
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "UOT":
        labels = labels.ravel().tolist()
    if isinstance(labels, list | tuple) and labels and all(isinstance(x, str) for x in labels):
        return [word.strip() for word in labels]
    return None


def _whole_number(word: str) -> int | None:
    if not _NUMBER.fullmatch(word):
        return None
    value = float(word)
    return int(value) if value.is_integer() and abs(value) < 2**53 else None


def _read_table(
    path: Path, names: ClassNames, files: Sequence[Path], notes: list[str]
) -> np.ndarray:
    text = text_files.read_text(path, notes, "a .npy, .npz, text or CSV file")
    lines = [row for row in text_files.lines_of(text) if not row[1][0].startswith("#")]
    if not lines:
        raise InputError(f"{path} is empty: it holds no labels.")
    header: list[str] = []
    # A class name can hold commas and spaces, so whole lines are tried first.
    if all(names.find(cells[0]) is not None for _, cells in lines):
        rows = lines
    elif table := text_files.table_under(LABEL_COLUMNS, text, path):
        header, rows = table
    else:
        rows = _without_header(lines, names, path, notes)
    position = text_files.column(LABEL_COLUMNS, header)
    keyed = _in_order_of(files, rows, header, path)
    if position is None:
        position = _label_column(keyed or rows, keyed is not None, path)
    found = Column.of(keyed or rows, position, path)
    return names.numbers(found.words, found.places)


def _without_header(lines: list[Row], names: ClassNames, path: Path, notes: list[str]) -> list[Row]:
    """Split a table whose header, if it has one, does not say which column holds the labels."""
    rows = lines
    if not any(names.find(cells[0]) is not None for _, cells in lines):
        numbered = {line: cells[0] for line, cells in lines}
        text = "\n".join(numbered.get(line, "") for line in range(1, lines[-1][0] + 1))
        rows = text_files.rows_of(text, text_files.guess_delimiter(text), path)
        rows = [(line, cells if cells[-1] else cells[:-1]) for line, cells in rows]
    if len(rows) == 1 and all(names.find(cell) is not None for cell in rows[0][1]):
        return [(rows[0][0], [cell]) for cell in rows[0][1]]
    known = [names.find(cells[-1]) is not None for _, cells in rows]
    # pandas heads an unnamed column 0, and its index with nothing.
    if len(rows) > 1 and not (known[0] and rows[0][1][0]) and all(known[1:]):
        if plain(title := rows[0][1][-1]) in _NOT_LABELS:
            raise InputError(f"The last column of {path} is {title!r}. Name the labels' `label`.")
        notes.append(f"Line {rows[0][0]} of {path} is no label, and was taken as a header.")
        return rows[1:]
    return rows


def _label_column(rows: list[Row], has_files: bool, path: Path) -> int:
    """Without a header, only file names or row numbers may stand before the labels."""
    widths = {len(cells) for _, cells in rows}
    firsts = [cells[0] for _, cells in rows]
    counted = any(firsts == [str(i + start) for i in range(len(rows))] for start in (0, 1))
    if widths == {1} or (widths == {2} and (has_files or counted)):
        return -1
    line, cells = max(rows, key=lambda row: len(row[1]))
    raise InputError(
        f"Line {line} of {path} has {len(cells)} columns: {listing(map(repr, cells))}. Keep one "
        "label on each line, or add a header row that names one column `label`."
    )


def _in_order_of(
    files: Sequence[Path], rows: list[Row], header: list[str], path: Path
) -> list[Row] | None:
    """Return the row of each image, if the table names files."""
    if not files or not rows or len(rows[0][1]) < 2:
        return None
    titled = text_files.column(_FILE_COLUMNS, header)
    for position in range(min(len(cells) for _, cells in rows)) if titled is None else [titled]:
        if position == text_files.column(LABEL_COLUMNS, header):
            continue
        listed: dict[tuple[str, ...], list[Row]] = {}
        for row in rows:
            parts = PurePosixPath(row[1][position].replace("\\", "/").casefold()).parts
            for start in range(len(parts)):
                listed.setdefault(parts[start:], []).append(row)
        found = [_rows_for(file, listed) for file in files]
        if titled is None and not any(found):
            continue
        taken: set[int] = set()
        for file, matches in zip(files, found, strict=True):
            if len(matches) != 1 or matches[0][0] in taken:
                state = "does not tell which label is that of" if matches else "has no label for"
                raise InputError(f"{path} {state} {file}. List each image once, by its path.")
            taken.add(matches[0][0])
        return [matches[0] for matches in found]
    return None


def _rows_for(file: Path, listed: dict[tuple[str, ...], list[Row]]) -> list[Row]:
    parts = tuple(part.casefold() for part in file.parts)
    keys = [*(parts[start:] for start in range(len(parts))), (file.stem.casefold(),)]
    return next((listed[key] for key in keys if key in listed), [])
