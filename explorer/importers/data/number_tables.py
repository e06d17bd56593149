"""Tables of numbers, with a sample in each row."""

import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from explorer.errors import InputError, listing
from explorer.importers.data import tables
from explorer.importers.data.tables import DELIMITERS, ID_COLUMNS, LABEL_COLUMNS, Column, Row

_GROUPS = " \xa0\u202f'’"
_FLAGS = {"true": 1.0, "false": 0.0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"}
_NOT_FINITE = re.compile(r"[-+]?(inf|infinity|nan)|#[\w/]+[!?]", re.I)  # Excel has #DIV/0!.
_TITLES = (*LABEL_COLUMNS, *ID_COLUMNS)
_COMMENT = "# "


@dataclass(frozen=True)
class _Notation:
    """A way to write numbers: its decimal mark, and the marks that may group thousands."""

    pattern: re.Pattern[str]
    to_python: dict[int, str | None]

    @classmethod
    def of(cls, mark: str, group: str) -> "_Notation":
        groups = group + _GROUPS
        whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)"
        number = rf"[-+−]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+−]?\d+)?"
        changes = {**dict.fromkeys(groups), mark: ".", "−": "-"}
        return cls(re.compile(number, re.ASCII), str.maketrans(changes))

    def value(self, cell: str) -> float | None:
        if self.pattern.fullmatch(cell):
            return float(cell.translate(self.to_python))
        return _FLAGS.get(cell.lower())


_POINT, _COMMA = _Notation.of(".", ","), _Notation.of(",", ".")


@dataclass(frozen=True)
class NumberTable:
    values: np.ndarray  # (rows, columns), in float64.
    columns: list[str]  # Empty without a header.
    labels: Column | np.ndarray | None


def without_tokenizer(path: Path) -> InputError:
    return InputError(
        f"{path} holds text, not arrays or rows of numbers, and this model has no tokenizer. Pass "
        "numbers, or put its tokenizer.json beside the model file."
    )


def number_delimiter(lines: Sequence[str]) -> str | None:
    """Return the delimiter of the last rows of numbers, or None if the file ends otherwise."""
    data = [line for line in reversed(lines) if not line.startswith(_COMMENT)]
    for _, (_, line) in zip(range(8), tables.filled(data), strict=False):
        delimiter = next((each for each in DELIMITERS if each in line), " ")
        cells = [text for cell in line.split(delimiter, 1000)[:1000] if (text := cell.strip(' "'))]
        if cells and 2 * sum(map(_is_number, cells)) >= len(cells):
            return delimiter
    return None


def read_numbers(
    lines: Sequence[str],
    delimiter: str,
    path: Path,
    is_class: Callable[[str], bool],
    notes: list[str],
) -> NumberTable:
    rows = tables.rows_of(_uncommented(lines, delimiter), delimiter, path, _title(lines))
    header, rows = _parted(rows, path, notes)
    rows = tables.without_total(rows, path, notes)
    width = len(header) or _width(rows[0][1])
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise InputError(
                f"Line {line} of {path} has {_width(cells)} cells, but "
                f"{'its header' if header else f'line {rows[0][0]}'} has {width}."
            )
    # Among coordinates, y is one more.
    titles = [title for title in LABEL_COLUMNS if title != "y" or "x" not in header]
    label = tables.column(titles, header)
    # pandas and R head their row numbers with nothing.
    ids = [at for at, name in enumerate(header) if name in ID_COLUMNS or not (name or at)]
    # A column of words alone, such as names or remarks, cannot be an input.
    words = [
        at
        for at in range(len(header))
        if at != label and not any(_is_number(c[at]) for _, c in rows)
    ]
    if any(header[at] in ("text", "sentence") for at in words):
        raise without_tokenizer(path)
    if label is None:
        are_classes = (at for at in words if all(is_class(c[at]) for _, c in rows))
        label = next(are_classes, None)
    if left_out := sorted({*ids, *words} - {label}):
        names = listing(repr(header[at]) for at in left_out)
        notes.append(f"Columns of {path.name} that hold ids or no numbers were left out: {names}.")
    kept = sorted(set(range(width)) - {label, *left_out})
    if not kept:
        raise InputError(f"{path} has no column of inputs, only {listing(map(repr, header))}.")
    values, notation = _values(rows, kept, header, delimiter, path)
    labels = None if label is None else _targets(Column.of(rows, label, path), notation)
    return NumberTable(values, [header[at] for at in kept] if header else [], labels)


def _is_number(cell: str) -> bool:
    return _POINT.value(cell) is not None or _COMMA.value(cell) is not None


def _is_value(cell: str) -> bool:
    """Whether a cell is a number, or a word that stands in place of one."""
    return bool(
        cell and (_is_number(cell) or cell.lower() in _MISSING or _NOT_FINITE.fullmatch(cell))
    )


def _uncommented(lines: Sequence[str], delimiter: str) -> list[str]:
    """Blank the comments, other than words at the top: NumPy writes a header as a comment."""
    kept, is_top = [], True
    for line in lines:
        if line.startswith(_COMMENT):
            line = line.removeprefix(_COMMENT)
            if not is_top or any(_is_number(cell.strip()) for cell in line.split(delimiter)):
                line = ""
        elif line.strip():
            is_top = False
        kept.append(line)
    return kept


def _title(lines: Sequence[str]) -> int:
    """Count the lines up to a title that starts with words in quotes, and so is no valid CSV."""
    start = enumerate(lines[: tables.MAX_TITLE_LINES], 1)
    prose = re.compile(r'"[^"]*" +[^\W\d]')
    return max((number for number, line in start if prose.match(line)), default=0)


def _width(cells: Sequence[str]) -> int:
    """Count a row's cells, without the empty ones at its end."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1]), 0)


def _parted(rows: list[Row], path: Path, notes: list[str]) -> tuple[list[str], list[Row]]:
    """Return the header's names, if there is one, and the rows beneath it and any title."""
    widths = [_width(cells) for _, cells in rows[-9:] if any(map(_is_number, cells))]
    width = statistics.mode(widths[::-1] or [0])
    header: list[str] = []
    for at, (line, cells) in enumerate(rows[: tables.MAX_TITLE_LINES + 2]):
        cells = cells[: _width(cells)]
        names = list(map(tables.column_name, cells))
        numbers, values, present = (sum(map(test, cells)) for test in (_is_number, _is_value, bool))
        is_titled = tables.column(_TITLES, names) is not None
        # The last columns may be empty beneath their names.
        is_wide = width == len(cells) or width < len(cells) <= len(rows[-1][1])
        if header:
            if values:
                break
            # It is a row of units, or the header itself beneath a title.
            if is_wide and (is_titled or tables.column(_TITLES, header) is None):
                header = names
            notes.append(f"Line {line} of {path.name} has no numbers, and is no sample.")
        elif (is_wide and not numbers and values < present) or (is_titled and len(cells) >= width):
            header = names
        elif is_wide and numbers == present and _numbers_columns(rows[at], rows[at + 1 :], path):
            notes.append(f"Line {line} of {path.name} numbers the columns, and is no sample.")
            header = names
        elif values < max(present, width) and _is_header(rows[at + 1 : at + 2], width):
            continue  # A title with a number in it.
        elif values and (len(cells) == width or _is_value(next(filter(None, cells)))):
            break
    else:
        raise InputError(f"{path} has no rows of numbers near its start.")
    body = rows[at:]
    return header, [row for row in body if not (header and tables.repeats(header, row[1]))]


def _is_header(rows: Sequence[Row], width: int) -> bool:
    words = (cells for _, cells in rows if not any(map(_is_number, cells)))
    return any(_width(cells) == width > sum(map(_is_value, cells)) for cells in words)


def _numbers_columns(row: Row, below: Sequence[Row], path: Path) -> bool:
    """Whether a first row is pandas' header 0, 1, 2. Refuse one that may be header or sample."""
    line, cells = row[0], row[1][: _width(row[1])]
    counted = cells if cells[0] else cells[1:]
    if not below or not all(cell.isdigit() for cell in counted):
        return False
    counts = counted == list(map(str, range(len(counted))))
    fractions = {bool(re.search(r"[.,eE]", c)) for _, each in below[:100] for c in each if c}
    if counts and (not cells[0] or True in fractions):
        return True
    if counts or fractions == {True}:
        raise InputError(
            f"Line {line} of {path} may be a sample, or the columns' names: {listing(cells)}. "
            "Start the file with a header of words, in place of that line or above it."
        )
    return False


def _values(
    rows: list[Row], kept: list[int], header: list[str], delimiter: str, path: Path
) -> tuple[np.ndarray, _Notation]:
    """Read all cells in one notation, and refuse if that leaves a choice."""

    def first(wanted: set[str]) -> tuple[str, str]:
        line, at, cell = next((n, at, c[at]) for n, c in rows for at in kept if c[at] in wanted)
        return cell, f"on line {line} of {path}, in column {repr(header[at]) if header else at + 1}"

    distinct = {cells[at] for _, cells in rows for at in kept}
    notation, read = _POINT, {cell: _POINT.value(cell) for cell in distinct}
    strays = {cell for cell, value in read.items() if value is None}
    # Where no semicolon hints at decimal commas, 1.234 has a decimal point.
    if strays or delimiter == ";" or any("," in cell for cell in distinct):
        other = {cell: _COMMA.value(cell) for cell in distinct}
        if words := {cell for cell in strays if other[cell] is None}:
            cell, place = first(words)
            advice = (
                "Fill it in, or remove the row"
                if cell.lower() in _MISSING
                else "Correct it, or name its column `label` or `id` in a header row"
            )
            raise InputError(f"The cell {cell[:40]!r} {place}, is not a number. {advice}.")
        points = {cell for cell, value in other.items() if value is None}
        if strays and points:
            raise InputError(
                "{!r} {}, has a decimal comma, but {!r} {}, has a point. Use one of them.".format(
                    *first(strays), *first(points)
                )
            )
        if strays:
            notation, read = _COMMA, other
        elif not points and (unclear := {cell for cell in distinct if read[cell] != other[cell]}):
            cell, place = first(unclear)
            raise InputError(
                f"{cell!r} {place}, may be {read[cell]:g} or {other[cell]:g}. Save the numbers "
                "without marks between thousands, and with another number of decimals."
            )
    flat = (read[cells[at]] for _, cells in rows for at in kept)
    return np.fromiter(flat, np.float64, len(rows) * len(kept)).reshape(len(rows), -1), notation


def _targets(column: Column, notation: _Notation) -> Column | np.ndarray:
    """Return fractions as numbers. Other cells may be class names."""
    for each in (notation, _COMMA):
        values = [each.value(word) for word in column.words]
        if None not in values and any(value and value % 1 for value in values):
            return np.array(values)
    return column
