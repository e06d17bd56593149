"""The files beneath a folder, and the classes that its subfolders stand for."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from explorer.errors import FileAccessError, InputError, listing
from explorer.importers.data.labels import ClassNames
from explorer.importers.data.tables import folded

MAX_FILES = 1_000_000
_MAX_DEPTH = 16
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir")
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


def files_in(folder: Path) -> list[Path]:
    """Return the files beneath a folder, with 2.png before 10.png, and without hidden ones."""
    seen: set[str] = set()
    found: list[Path] = []

    def walk(parent: Path, depth: int) -> None:
        # A link can lead back to a folder above it.
        if (real := os.path.realpath(parent)) in seen:
            return
        seen.add(real)
        if depth > _MAX_DEPTH:
            raise InputError(f"{folder} is nested more than {_MAX_DEPTH} folders deep.")
        with os.scandir(parent) as entries:
            shown = [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_FILES]
        if len(found) + len(seen) + len(shown) > MAX_FILES:
            raise InputError(f"{folder} holds more than {MAX_FILES:,} files. Pass a part of it.")
        for entry in sorted(shown, key=lambda each: _natural_order(each.name)):
            if entry.is_dir():
                walk(parent / entry.name, depth + 1)
            else:
                found.append(parent / entry.name)

    try:
        walk(folder, 0)
    except OSError as error:
        raise FileAccessError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return found


def folder_labels(
    folders: Sequence[tuple[str, ...]], names: ClassNames, notes: list[str]
) -> tuple[np.ndarray | None, int | None]:
    """Return each file's class, and the number of classes if their order had to be assumed.

    ``folders`` has the subfolders that lead to each file.
    """
    depths = [*range(min(map(len, folders))), -1]
    levels = [[unicodedata.normalize("NFC", path[at]) for path in folders] for at in depths]
    for level in levels:
        if all(names.named(folder) is not None for folder in set(level)):
            return names.numbers(level), None
    # The classes are the first folders that differ, other than a data set's splits.
    differing = [
        each for each in levels if len(set(each)) > 1 and not all(map(_is_split, set(each)))
    ]
    level, *deeper = differing or levels[-1:]
    if rival := next((each for each in deeper if _may_be_classes(each, level)), None):
        outer, inner = (listing(map(repr, sorted(set(each)))) for each in (level, rival))
        notes.append(
            f"There is no accuracy, since the classes may be the subfolders {outer}, or {inner}. "
            "Pass a folder that has one level of them, or pass labels."
        )
        return None, None
    distinct = sorted(set(level))
    if all(re.fullmatch(r"[0-9]{1,6}", folder) for folder in distinct):
        notes.append("The subfolders' names were taken as class numbers, counted from 0.")
        return np.array(list(map(int, level))), None
    # Hugging Face calls classes that nobody named LABEL_0, LABEL_1 and so on.
    unnamed = all(name == f"LABEL_{index}" for index, name in enumerate(names.classes))
    if unnamed and len(distinct) > 1 and not all(map(_is_split, distinct)):
        numbers = {folder: index for index, folder in enumerate(distinct)}
        notes.append(
            "The model does not name its classes, so the subfolders were numbered in sorted "
            f"order, as ImageFolder does: {listing(f'{f} = {i}' for f, i in numbers.items())}. "
            f"There is an accuracy only if it has just these {len(distinct)} classes."
        )
        return np.array([numbers[folder] for folder in level]), len(distinct)
    stray = [folder for folder in distinct if names.named(folder) is None]
    notes.append(
        f"There is no accuracy, since the subfolders {listing(map(repr, stray))} do not each name "
        "one class of the model. Name them by class name or number, or pass labels."
    )
    return None, None


def _is_split(folder: str) -> bool:
    """Whether a name is that of a part of a data set, such as ``val2017`` or ``seg_train``."""
    return not _SPLITS.isdisjoint(re.findall(r"[^\W\d_]+", folded(folder)))


def _may_be_classes(inner: Sequence[str], outer: Sequence[str]) -> bool:
    """Whether a deeper level recurs whole in outer folders, and is as likely to be the classes."""
    counts = Counter(above for above, _ in set(zip(outer, inner, strict=True)))
    size = len(set(inner))
    recurs = list(counts.values()).count(size) > 1
    return recurs and (size == len(counts) or any(map(_is_split, counts)))


def _natural_order(name: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", folded(name))
    return [int(piece) if odd % 2 else piece for odd, piece in enumerate(pieces)], name
