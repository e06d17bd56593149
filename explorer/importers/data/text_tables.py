"""The texts of a text file or a table, with their labels."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from explorer.errors import InputError
from explorer.importers.data import tables
from explorer.importers.data.tables import LABEL_COLUMNS, TEXT_COLUMNS, Column, Header

TABLE_SUFFIXES = (".csv", ".tsv")


def text_header(lines: Sequence[str], path: Path) -> Header | None:
    """Return the header of a table of texts. Under another suffix, only a clear one counts."""
    header = tables.find_header(TEXT_COLUMNS, lines)
    if header is None or path.suffix.lower() in TABLE_SUFFIXES:
        return header
    # Excel saves tab-separated tables as .txt.
    if header.delimiter == "\t":
        return header
    below = [text for _, text in itertools.islice(tables.filled(lines[header.line :]), 30)]
    has_rows = 2 * sum(header.delimiter in text for text in below) > len(below)
    return header if has_rows and header.known == len(header.names) > 1 else None


def read_texts(
    lines: Sequence[str], path: Path, notes: list[str]
) -> tuple[list[str], Column | None]:
    """Return a table's column of texts and its labels if it has any, or a text for each line."""
    labels = None
    if header := text_header(lines, path):
        rows = tables.rows_under(header, lines, path)
        found = Column.of(rows, tables.column(TEXT_COLUMNS, header.names) or 0, path)
        texts = found.words
        if "" in texts:
            raise InputError(f"Line {found.lines[texts.index('')]} of {path} has no text.")
        if (position := tables.column(LABEL_COLUMNS, header.names)) is not None:
            labels = Column.of(rows, position, path)
    elif path.suffix.lower() in TABLE_SUFFIXES and any(tables.filled(lines)):
        raise InputError(f"{path} has no column named 'text'. Add a header row that names it.")
    else:
        texts = [text for _, text in tables.filled(lines)]
        if (count := _heading(lines)) and count < len(texts):
            notes.append(f"The line {texts[count - 1]!r} of {path.name} was taken as a header.")
            del texts[:count]
    if not texts:
        raise InputError(f"{path} is empty: it holds no texts or arrays.")
    return texts, labels


def _heading(lines: Sequence[str]) -> int:
    """Count the lines up to a header, which comes first or has a blank line under its title."""
    count = 0
    for at, (number, text) in enumerate(itertools.islice(tables.filled(lines), 4), 1):
        is_set_apart = at > 1 and not lines[number - 2].strip() and number <= at + 2
        titles = TEXT_COLUMNS if at == 1 else TEXT_COLUMNS[:4] if is_set_apart else ()
        if len(text) < 16 and tables.plain(text) in titles:
            count = at
    return count
