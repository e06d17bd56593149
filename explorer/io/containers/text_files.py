"""Text files and tables, as editors and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from explorer.errors import CorruptFileError, InputError
from explorer.files import lfs_pointer, read_bytes

Row = tuple[int, list[str]]  # A line number and its cells.

MAX_TEXT_BYTES = 2**28
TEXT_COLUMNS = ("text", "texts", "sentence", "sentences", "prompt", "review", "content", "input")
LABEL_COLUMNS = (
    *("label", "labels", "class", "classes", "target", "targets", "category", "y"),
    *("class id", "class name", "label id", "label name"),
)

_MARKS = {  # UTF-32's mark begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_BINARY = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_DELIMITERS = "\t;,|"


@dataclass(frozen=True)
class Column:
    words: list[str]
    places: list[str]  # Where each word stands, for messages.

    @classmethod
    def of(cls, rows: list[Row], position: int, path: Path) -> "Column":
        places = [f" on line {line} of {path}" for line, _ in rows]
        return cls([cells[position] for _, cells in rows], places)


def read_text(path: Path, notes: list[str], expected: str = "a text file") -> str:
    """Return a file's text with ``\\n`` at the ends of lines."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is not {expected} of at most {MAX_TEXT_BYTES >> 20} MiB.")
    content = read_bytes(path)
    if refusal := lfs_pointer(path, content):
        raise refusal
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    for encoding in [marked] if marked else ["utf-8", "cp1252"]:
        try:
            text = content.decode(encoding).removesuffix("\x1a")
        except UnicodeDecodeError:
            continue
        if not _BINARY.search(text):
            if encoding == "cp1252":
                notes.append(f"{path} is not UTF-8, so it was read as Windows-1252.")
            return text.replace("\r\n", "\n").replace("\r", "\n")
    cause = "it holds control characters, or bytes that are not UTF-8"
    raise CorruptFileError(f"{path} is truncated, or is not {expected}: {cause}.")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path, [], "a JSON file"))
    except RecursionError as error:
        raise CorruptFileError(f"{path} is nested too deeply.") from error
    except CorruptFileError:
        raise
    except ValueError as error:
        raise CorruptFileError(f"{path} is truncated, or is not JSON: {error}.") from error
    if not isinstance(document, dict):
        raise CorruptFileError(f"{path} must hold a JSON object.")
    return document


def plain(name: str) -> str:
    """Return a name without the differences of case and spacing that people do not mean."""
    return " ".join(re.sub(r"_|(?<=\w)-", " ", name).casefold().split())


def lines_of(text: str) -> list[Row]:
    numbered = enumerate(text.split("\n"), 1)
    return [(number, [line.strip()]) for number, line in numbered if line.strip()]


def rows_of(text: str, delimiter: str, path: Path) -> list[Row]:
    """Return the rows that are not empty."""
    # Tab-separated data sets leave quotes unescaped, so there they count only if all pair up.
    failure = None
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 1 + (delimiter == "\t")]:
        reader = csv.reader(
            io.StringIO(text),
            delimiter=delimiter,
            skipinitialspace=True,
            strict=True,
            quoting=quoting,  # type: ignore[arg-type]
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            failure = f"Line {reader.line_num} of {path} is not valid CSV: {error}."
        else:
            return [row for row in rows if any(row[1])]
    raise CorruptFileError(failure)


def table_under(
    titles: Collection[str], text: str, path: Path
) -> tuple[list[str], list[Row]] | None:
    """Return the header that has one of ``titles``, and the rows beneath it, at its width."""
    lines = text.split("\n")
    # A title or a comment may stand above the header.
    for number, _ in lines_of(text)[:8]:
        for delimiter in sorted(_DELIMITERS, key=lambda each: -lines[number - 1].count(each)):
            cells = lines[number - 1].split(delimiter)
            header = [plain(cell.strip("\"'# ")) for cell in cells]
            if set(header).isdisjoint(titles):
                continue
            delimiter = delimiter if len(header) > 1 else "\t"
            rows = rows_of("\n" * number + "\n".join(lines[number:]), delimiter, path)
            for line, cells in rows:
                if any(cells[len(header) :]):
                    raise CorruptFileError(
                        f"Line {line} of {path} has {len(cells)} cells, but its header has "
                        f"{len(header)}. Put a cell that holds {delimiter!r} in quotes."
                    )
            padded = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows]
            # Files that were joined repeat their header.
            return header, [row for row in padded if list(map(plain, row[1])) != header]
    return None


def guess_delimiter(text: str) -> str:
    first = text.strip().partition("\n")[0]
    return next((each for each in _DELIMITERS if each in first), " ")


def column(titles: Collection[str], header: list[str]) -> int | None:
    return next((header.index(title) for title in titles if title in header), None)


def read_texts(path: Path, notes: list[str]) -> tuple[list[str], Column | None]:
    """Return a text for each line, or a table's column of texts and its labels if it has any."""
    text = read_text(path, notes, "a .npy, .npz, image or text file")
    if path.suffix.lower() in (".json", ".jsonl"):
        raise InputError(f"{path} is JSON. Pass its texts as a list, a text file or a CSV file.")
    labels = None
    if path.suffix.lower() in (".csv", ".tsv"):
        table = table_under(TEXT_COLUMNS, text, path)
        if table is None:
            raise InputError(f"{path} has no column named 'text'. Add a header row that names it.")
        header, rows = table
        texts = [cells[column(TEXT_COLUMNS, header) or 0] for _, cells in rows]
        if "" in texts:
            raise InputError(f"Line {rows[texts.index('')][0]} of {path} has no text.")
        if (position := column(LABEL_COLUMNS, header)) is not None:
            labels = Column.of(rows, position, path)
    else:
        texts = [cells[0] for _, cells in lines_of(text)]
        if len(texts) > 1 and plain(texts[0]) in TEXT_COLUMNS:
            notes.append(f"The first line of {path}, {texts.pop(0)!r}, was taken as a header.")
    if not texts:
        raise InputError(f"{path} is empty: it holds no texts or arrays.")
    return texts, labels
