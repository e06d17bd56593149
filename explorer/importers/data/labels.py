"""Labels as class numbers, from arrays, class names, text files and tables."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from explorer.errors import InputError, listing
from explorer.formats.floats import format_of
from explorer.importers.data import limits, tables
from explorer.importers.data.binding import to_numpy
from explorer.importers.data.file_names import in_order_of, names_files
from explorer.importers.data.tables import DELIMITERS, ID_COLUMNS, LABEL_COLUMNS, Column, Row, plain
from explorer.storage.files import existing_file
from explorer.storage.numpy_files import array_bytes, is_array_file, read_arrays

# np.savetxt writes 1.000000000000000000e+00. 1.000 is left out, since it may be a thousand.
_NUMBER = re.compile(r"[+-]?\d{1,18}(\.0{0,2}|\.0{4,}|(\.\d+)?[eE][+-]?\d{1,2})?", re.ASCII)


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
        """Return the class of a name, or None if no class has it or several do."""
        key = plain(word)
        found = self._exact.get(word) or self._whole.get(key) or self._synonyms.get(key, set())
        return min(found) if len(found) == 1 else None

    def find(self, word: str) -> int | None:
        found = self.named(word)
        return _whole_number(word) if found is None else found

    def numbers(self, words: Sequence[str], column: Column | None = None) -> np.ndarray:
        """Return the classes of all names or of all numbers: class 0 may be named ``1``."""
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
        where = f" on line {column.lines[stray]} of {column.path}" if column else ""
        raise InputError(f"The label {words[stray][:80]!r}{where} is not a class number, {names}.")


@dataclass
class LabelReader:
    names: ClassNames
    notes: list[str]
    any_targets: bool  # Whether labels may be fractions, for a user's own metric.
    sources: list[Path] = field(default_factory=list)  # The files that it has read.

    def read(self, labels: object, files: Sequence[Path] = ()) -> np.ndarray:
        """Return labels as an array, in the order of the samples' ``files`` if it names them."""
        if isinstance(labels, str | os.PathLike):
            labels = self._file(existing_file(labels), files)
        if isinstance(labels, Column):
            return self.names.numbers(labels.words, labels)
        if (words := _words(labels)) is not None:
            return self.names.numbers(words)
        array = np.atleast_1d(to_numpy(labels, "labels"))
        array = array.astype(fmt.arithmetic) if (fmt := format_of(array.dtype)) else array
        if self.any_targets and array.dtype.kind == "f" and (array != np.round(array)).any():
            return array.copy()
        with np.errstate(invalid="ignore"):
            numbers = array.astype(np.int64)
        if (numbers != array).any():
            stray = array[numbers != array][0]
            raise InputError(f"labels must be class numbers, but hold {stray}.")
        return numbers

    def _file(self, path: Path, files: Sequence[Path]) -> Column | np.ndarray:
        self.sources.append(path)
        if not path.is_file() or not is_array_file(path):
            return _read_table(path, self.names, files, self.notes)
        limits.check_bytes(array_bytes(path), str(path), limits.max_bytes())
        arrays = read_arrays(path)
        titled = [name for name in arrays if plain(name) in LABEL_COLUMNS]
        if len(titled or arrays) != 1:
            raise InputError(f"{path} holds {listing(arrays) or 'nothing'}. Name one `labels`.")
        return arrays[next(iter(titled or arrays))]


def _words(labels: object) -> list[str] | None:
    if type(labels).__module__.startswith("pandas"):
        labels = np.asarray(labels)
    if isinstance(labels, np.ndarray) and labels.dtype.kind in "UOT":
        labels = labels.ravel().tolist()
    if isinstance(labels, list | tuple) and labels and all(isinstance(x, str) for x in labels):
        return [word.strip() for word in labels]
    return None


def _whole_number(word: str) -> int | None:
    word = re.sub(r",(?=0{1,2}$)", ".", word).replace("−", "-")
    if not _NUMBER.fullmatch(word):
        return None
    value = float(word)
    return int(value) if value.is_integer() and abs(value) < 2**53 else None


def _read_table(path: Path, names: ClassNames, files: Sequence[Path], notes: list[str]) -> Column:
    lines = tables.read_lines(path, "a .npy, .npz, text or CSV file")
    whole = [(number, [text]) for number, text in tables.filled(lines) if text[0] != "#"]
    if not whole:
        raise InputError(f"{path} is empty: it holds no labels.")
    columns: list[str] = []
    # A class name can hold commas and spaces, so whole lines are tried first.
    if all(_is_one_label(cells[0], names) for _, cells in whole):
        rows = whole
    elif header := tables.find_header(LABEL_COLUMNS, lines):
        columns, rows = header.names, tables.rows_under(header, lines, path)
    else:
        rows = _without_header(whole, names, path, notes)
    if tables.column(tables.TEXT_COLUMNS, columns) is None:  # "Average" may be a review.
        rows = tables.without_total(rows, path, notes)
    position = tables.column(LABEL_COLUMNS, columns)
    keyed = in_order_of(files, rows, columns, path)
    if position is None:
        position = _label_column(keyed or rows, keyed is not None, path)
    if not files and rows and any(map(names_files, rows[0][1])):
        notes.append(f"The inputs have no file names, so {path.name} was read in its rows' order.")
    return Column.of(keyed or rows, position, path)


def _is_one_label(line: str, names: ClassNames) -> bool:
    """Whether a whole line is one label. Unless it names a class, 1,0 is two cells."""
    return names.named(line) is not None or ("," not in line and names.find(line) is not None)


def _without_header(whole: list[Row], names: ClassNames, path: Path, notes: list[str]) -> list[Row]:
    """Split a table whose header, if it has one, does not say which column holds the labels."""
    rows = whole
    if not any(_is_one_label(cells[0], names) for _, cells in whole):
        numbered = {line: cells[0] for line, cells in whole}
        lines = [numbered.get(line, "") for line in range(1, whole[-1][0] + 1)]
        last = next((line for line in reversed(lines) if line.strip(DELIMITERS)), "")
        delimiter = next((each for each in DELIMITERS if each in last), " ")
        rows = tables.rows_of(lines, delimiter, path)
        rows = [(line, cells if cells[-1] else cells[:-1]) for line, cells in rows]
    if not rows:
        raise InputError(f"{path} is empty: it holds no labels.")
    if len(rows) == 1 and all(names.find(cell) is not None for cell in rows[0][1]):
        return [(rows[0][0], [cell]) for cell in rows[0][1]]
    # pandas heads an unnamed column 0, and its index with nothing.
    known = [bool(cells[0]) and names.find(cells[-1]) is not None for _, cells in rows]
    start = max((at + 1 for at, is_label in enumerate(known) if not is_label), default=0)
    heading = [cells for _, cells in rows[:start]]
    # A stray word among labels is a mistake, and not the end of a title.
    is_title = not any(
        is_label and len(cells) == len(rows[-1][1])
        for is_label, cells in zip(known, heading, strict=False)
    )
    if not (0 < start < min(len(rows), tables.MAX_TITLE_LINES) and is_title):
        return rows
    if plain(title := heading[-1][-1]) in ID_COLUMNS:
        raise InputError(f"The last column of {path} is {title!r}. Name the labels' `label`.")
    notes.append(
        f"Line {rows[start - 1][0]} of {path.name} is no label, and was taken as a header."
    )
    return rows[start:]


def _label_column(rows: list[Row], has_files: bool, path: Path) -> int:
    """Find the labels in a table without a header. Only files or row numbers may come first."""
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
