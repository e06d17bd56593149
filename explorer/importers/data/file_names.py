"""Matching the rows of a table of labels with the files that they name."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from explorer.errors import InputError
from explorer.importers.data import images, sounds, tables
from explorer.importers.data.tables import FILE_COLUMNS, LABEL_COLUMNS, Row

_SUFFIXES = (*images.SUFFIXES, *sounds.SUFFIXES, ".heic", ".avif", ".dcm", ".mp3", ".m4a", ".ogg")
_FILE_TITLE = re.compile(r"(file|image|img|photo|picture|audio|clip|wav) ?(s|name|path|file|id)?")

_Key = tuple[str, ...]


def names_files(cell: str) -> bool:
    return cell.lower().endswith(_SUFFIXES)


def in_order_of(
    files: Sequence[Path], rows: list[Row], header: Sequence[str], path: Path
) -> list[Row] | None:
    """Return the row of each file, or None if the table names no files."""
    if not files or not rows or (width := min(len(cells) for _, cells in rows)) < 2:
        return None
    label = tables.column(LABEL_COLUMNS, header) if header else width - 1
    others = [at for at in range(width) if at != label]
    named = [at for at in others if names_files(rows[0][1][at])]
    is_titled = any(name in FILE_COLUMNS or _FILE_TITLE.fullmatch(name) for name in header)
    keys = [_keys(str(file.absolute())) for file in files]
    best: list[list[Row]] = [[] for _ in files]
    for position in named or others:
        listed: dict[_Key, list[Row]] = {}
        for row in rows:
            for key in _keys(row[1][position]):
                listed.setdefault(key, []).append(row)
        found = [next((listed[key] for key in each if key in listed), []) for each in keys]
        best = max(best, found, key=_quality)
    if not (named or is_titled or any(best)):
        return None
    taken: set[int] = set()
    for file, matches in zip(files, best, strict=True):
        if len(matches) != 1 or matches[0][0] in taken:
            state = "does not tell which label is that of" if matches else "has no label for"
            raise InputError(f"{path} {state} {file}. List each file once, by its path.")
        taken.add(matches[0][0])
    return [matches[0] for matches in best]


def _quality(found: list[list[Row]]) -> tuple[int, bool]:
    return sum(len(matches) == 1 for matches in found), any(found)


def _keys(name: str) -> list[_Key]:
    """Return the ends of a path, longest first, each with its suffix and without.

    A file may have been converted to another format since the table was written.
    """
    parts = PurePosixPath(tables.folded(name[-4096:]).replace("\\", "/")).parts[-32:]
    forms = [parts]
    if parts and names_files(parts[-1]):
        forms.append((*parts[:-1], parts[-1].rpartition(".")[0]))
    return [form[start:] for start in range(len(parts)) for form in forms]
