"""Tables as people and spreadsheets save them: their delimiter, their header and their rows."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.errors import CorruptFileError, InputError
from explorer.storage.text_files import MAX_TEXT_BYTES, read_text

Row = tuple[int, list[str]]  # A line number and its cells.

TEXT_COLUMNS = ("text", "texts", "sentence", "sentences", "prompt", "review", "content", "input")
LABEL_COLUMNS = (
    *("label", "labels", "class", "classes", "target", "targets", "category", "y"),
    *("class id", "class name", "label id", "label name"),
)
ID_COLUMNS = ("id", "index", "idx", "row", "sample", "sample id", "image id", "unnamed: 0")
FILE_COLUMNS = ("file", "file name", "filename", "path", "file path", "image", "image id", "name")
DELIMITERS = "\t;|,"  # Commas come last, since they also occur in texts and numbers.
MAX_LINES = 1_000_000
MAX_CELLS = 50_000_000
MAX_TITLE_LINES = 30

_KNOWN_COLUMNS = {*TEXT_COLUMNS, *LABEL_COLUMNS, *ID_COLUMNS, *FILE_COLUMNS}
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_MAX_HEADER = 100_000  # Characters.
_QUOTED = re.compile(rf'(?<![^{DELIMITERS}\n]) *+"(?:[^"]|"")*+"(?= *+(?![^{DELIMITERS}\n]))')
_INSIDE_QUOTES = str.maketrans(dict.fromkeys(DELIMITERS, " ") | {"\n": "\0"})


@dataclass(frozen=True)
class Column:
    words: list[str]
    lines: list[int]
    path: Path

    @classmethod
    def of(cls, rows: list[Row], position: int, path: Path) -> "Column":
        return cls([cells[position] for _, cells in rows], [line for line, _ in rows], path)


class Columns(list[Any]):
    """The labels of several tables, one after another."""


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str  # Empty if there is one column.
    names: list[str]  # As ``plain`` gives them.

    @property
    def named(self) -> int:
        """How many of its columns have a name."""
        return sum(map(bool, self.names))

    @property
    def known(self) -> int:
        """How many of its names are usual ones."""
        return len(_KNOWN_COLUMNS.intersection(self.names))


def read_lines(path: Path, expected: str) -> list[str]:
    text = read_text(path, expected)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines. Pass a part of it.")
    return text.split("\n")


def filled(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, stripped, with their numbers."""
    return ((number, text) for number, line in enumerate(lines, 1) if (text := line.strip()))


def folded(name: str) -> str:
    """Return a name in lower case, with its accents composed: macOS stores them apart."""
    return unicodedata.normalize("NFC", name.casefold())


def plain(name: str) -> str:
    """Return a name without the differences of case and spacing that people do not mean."""
    return " ".join(re.sub(r"_|(?<=\w)-", " ", folded(name)).split())


def column_name(cell: str) -> str:
    return plain(cell.strip("\"'#\ufeff \xa0"))


def column(titles: Collection[str], header: Sequence[str]) -> int | None:
    return next((header.index(title) for title in titles if title in header), None)


def find_header(titles: Sequence[str], lines: Sequence[str]) -> Header | None:
    """Return the first header that has one of ``titles``, unless that is a title above another."""
    start, found = _first_rows(lines), None
    for number, text in start[:MAX_TITLE_LINES]:
        options = [
            Header(number, delimiter, list(map(column_name, _cells(text, delimiter))))
            for delimiter in [each for each in DELIMITERS if each in text] or [""]
        ]
        if titled := [each for each in options if column(titles, each.names) is not None]:
            header = max(titled, key=lambda each: (each.known, _fits(each, start)))
            if found is None or _is_title(found, header, titles, start):
                found = header
    return found


def _first_rows(lines: Sequence[str]) -> list[tuple[int, str]]:
    """Return the first rows with their last lines, and with no delimiter left inside quotes."""
    numbers = [number for number, _ in itertools.islice(filled(lines), 4 * MAX_TITLE_LINES)]
    text = "\n".join(line[:_MAX_HEADER] for line in lines[: max(numbers, default=0)])
    rows = _QUOTED.sub(lambda cell: cell[0].translate(_INSIDE_QUOTES), text).split("\n")
    ends = itertools.accumulate(1 + row.count("\0") for row in rows)
    return [(end, row) for end, row in zip(ends, rows, strict=True) if row.strip()]


def _cells(text: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in text.split(delimiter or "\n")]


def _fits(header: Header, rows: Sequence[tuple[int, str]]) -> bool:
    """Whether most of the rows beneath a header have its width."""
    width = len(header.names)
    below = [_cells(text, header.delimiter) for line, text in rows if line > header.line]
    return 2 * sum(len(cells) >= width and not any(cells[width:]) for cells in below) > len(below)


def _is_title(
    first: Header, later: Header, titles: Sequence[str], rows: Sequence[tuple[int, str]]
) -> bool:
    """Tell a title above a header from a header above a sample that reads like one."""
    between = {line: text for line, text in rows if first.line < line < later.line}
    if not _fits(later, rows):
        return False
    if first.named < later.named or not _fits(first, rows):
        counts = (sum(map(bool, _cells(text, later.delimiter))) for text in between.values())
        return later.named == 1 or all(count < later.named for count in counts)
    # Their shapes do not tell, so the later must have only usual names, and the more usual title.
    usual = next(title for title in titles if title in first.names + later.names)
    is_clear = later.known == later.named == first.named and usual not in first.names
    return is_clear and later.line - 1 not in between


def rows_under(header: Header, lines: Sequence[str], path: Path) -> list[Row]:
    """Return the rows beneath a header, at its width."""
    width = len(header.names)
    rows = rows_of(lines, header.delimiter, path, header.line, width)
    for line, cells in rows:
        if any(cells[width:]):
            raise CorruptFileError(
                f"Line {line} of {path} has {len(cells)} cells, but its header has {width}. Put a "
                f"cell that holds {header.delimiter!r} in quotes."
            )
    _check_cells(len(rows) * width, path)
    padded = [(line, cells[:width] + [""] * (width - len(cells))) for line, cells in rows]
    return [row for row in padded if not repeats(header.names, row[1])]


def without_total(rows: list[Row], path: Path, notes: list[str]) -> list[Row]:
    """Leave out the row of totals with which a spreadsheet may end."""
    if len(rows) > 1 and len(cells := rows[-1][1]) > 1 and _TOTAL.fullmatch(cells[0]):
        notes.append(f"Line {rows[-1][0]} of {path.name} is a total, and was left out.")
        return rows[:-1]
    return rows


def repeats(names: Sequence[str], cells: Sequence[str]) -> bool:
    """Whether a row repeats the header, as in files that were joined."""
    pairs = zip(names, cells, strict=False)
    return all(len(cell) <= len(name) + 16 and column_name(cell) == name for name, cell in pairs)


def rows_of(
    lines: Sequence[str], delimiter: str, path: Path, skip: int = 0, width: int = 0
) -> list[Row]:
    """Return the rows that are not empty, after ``skip`` lines. ``width`` is the header's."""
    _check_cells(sum(line.count(delimiter or "\t") for line in lines), path)
    # Tab-separated data sets and hand-written lists leave their quotes unescaped.
    may_be_unescaped = delimiter in ("\t", "")
    try:
        rows, joined = _quoted(lines, delimiter, skip, path)
    except CorruptFileError:
        if not may_be_unescaped:
            raise
        return _unquoted(lines, delimiter, skip)
    for first, last in joined:
        parts = [line for line in lines[first - 1 : last] if line.strip()]
        cells = [line.split(delimiter or "\0") for line in parts]
        are_full = min(len(cells[0]), len(cells[-1])) >= width > 1
        are_rows = are_full and _have_ids_or_labels(cells)
        if delimiter == "\t" and are_rows:
            return _unquoted(lines, delimiter, skip)
        # In a CSV file, quotes around several lines are the standard's.
        is_tsv = delimiter == "\t" or (not delimiter and path.suffix.lower() == ".tsv")
        if are_rows or (is_tsv and (are_full or width == 1)):
            raise InputError(
                f"Quotes join lines {first} to {last} of {path} into one row, but each looks like "
                'a row of its own. Write a quote inside a cell as "", and put that cell in quotes.'
            )
    return rows


def _quoted(
    lines: Sequence[str], delimiter: str, skip: int, path: Path
) -> tuple[list[Row], list[tuple[int, int]]]:
    """Return the rows, and the first and last line of each that has several."""
    text = io.StringIO("\n".join(lines[skip:]))
    # No text file has a null character, so it splits nothing.
    reader = csv.reader(text, delimiter=delimiter or "\0", skipinitialspace=True, strict=True)
    rows, joined, first = [], [], skip + 1
    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        for cells in reader:
            if (last := skip + reader.line_num) > first:
                joined.append((first, last))
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((first, cells))
            first = last + 1
    except csv.Error as error:
        raise CorruptFileError(
            f"Line {first} of {path} is not valid CSV: {error}. Write a quote inside a cell as "
            '"", and put that cell in quotes.'
        ) from error
    finally:
        csv.field_size_limit(limit)
    return rows, joined


def _unquoted(lines: Sequence[str], delimiter: str, skip: int) -> list[Row]:
    numbered = enumerate(lines[skip:], skip + 1)
    rows = ((n, [cell.strip() for cell in line.split(delimiter or "\0")]) for n, line in numbered)
    return [row for row in rows if any(row[1])]


def _have_ids_or_labels(lines: Sequence[Sequence[str]]) -> bool:
    """Tell lines that stray quotes have joined from a cell that has line breaks."""
    firsts = [cells[0] for cells in lines]
    lasts = [next((cell for cell in reversed(cells) if cell), "") for cells in lines]
    number, word = re.compile(r" ?-?\d+([.,]0+)? ?"), re.compile(r"[^\W\d][\w-]*")
    return any(
        all(map(kind.fullmatch, ends)) for kind in (number, word) for ends in (firsts, lasts)
    )


def _check_cells(count: int, path: Path) -> None:
    if count > MAX_CELLS:
        raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Pass a part of it.")
