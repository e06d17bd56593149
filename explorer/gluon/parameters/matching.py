"""Pairing a checkpoint's names with a Block's, be they structural or Gluon's prefixed ones."""

import re
from collections.abc import Collection, Mapping

from explorer.errors import ModelError
from explorer.gluon.parameters.parameter import Parameter
from explorer.gluon.scope import GLOBAL_NAMES

# Gluon saves a fused recurrent layer under the names of the cells that it could be unfused into.
_UNFUSED = re.compile(r"_unfused\.(\d+)\.(?:([lr])_cell\.)?")


def match_names(
    parameters: Mapping[str, Parameter], keys: Collection[str], prefix: str
) -> dict[str, str]:
    """Return the parameter for each key that has one, by whichever naming fits the most."""
    prefixed = {parameter.name: name for name, parameter in parameters.items()}
    namings = [
        {key: key for key in keys if key in parameters},
        {key: name for key in keys if (name := _fused_name(key, keys)) in parameters},
        {key: prefixed[key] for key in keys if key in prefixed},
        {key: prefixed[prefix + key] for key in keys if prefix + key in prefixed},
    ]
    # The same model under another count: `resnetv10_` in the file, and `resnetv11_` here.
    if kind := re.fullmatch(r"(.*\D)\d+_", prefix):
        root = re.compile(rf"^{re.escape(kind[1])}\d+_")
        renamed = {key: root.sub(lambda _: prefix, key) for key in keys}
        if len(set(renamed.values())) == len(renamed):
            namings.append({key: prefixed[new] for key, new in renamed.items() if new in prefixed})
    # Ranks can be trusted only if nothing is missing on either side.
    theirs, ours = _without_counts(keys), {k: name for name, k in _without_counts(prefixed).items()}
    if len(theirs) == len(prefixed) and set(theirs.values()) == ours.keys():
        namings.append({key: prefixed[ours[ranks]] for key, ranks in theirs.items()})
    best = max(namings, key=len)
    _refuse_shifted_counts(best, parameters, keys)
    return best


def _refuse_shifted_counts(
    matched: Mapping[str, str], parameters: Mapping[str, Parameter], keys: Collection[str]
) -> None:
    """Refuse to pair a file's ``dense1`` with ours if only the file has a ``dense0``.

    Only Blocks made outside any name scope are at risk, since all earlier ones are counted.
    """
    ours = {parameter.name for parameter in parameters.values()}
    for key, name in matched.items():
        counted = re.match(r"(\D+)(\d+)_", key)
        if counted and name != key == parameters[name].name and counted[1] in GLOBAL_NAMES.counts:
            kind = re.compile(rf"{re.escape(counted[1])}(\d+)_")
            theirs, mine = (min(int(m[1]) for m in map(kind.match, n) if m) for n in (keys, ours))
            if theirs < mine:
                raise ModelError(
                    f"The file counts its layers from {counted[1]}{theirs}, and this Block from "
                    f"{counted[1]}{mine}, so part of it cannot be matched safely. Load it into a "
                    "Block with just its layers, and call save_parameters on that."
                )


def _fused_name(key: str, keys: Collection[str]) -> str:
    """Rename an unfused cell's key. Dropout cells take up positions, so layers are counted."""
    found = _UNFUSED.search(key)
    if not found:
        return key
    owner = key[: found.start()]
    siblings = (_UNFUSED.match(other, len(owner)) for other in keys if other.startswith(owner))
    layer = sorted({int(other[1]) for other in siblings if other}).index(int(found[1]))
    return f"{owner}{found[2] or 'l'}{layer}_{key[found.end() :]}"


def _without_counts(names: Collection[str]) -> dict[str, tuple[object, ...]]:
    """Give each name a key that does not depend on how many Blocks had been made before.

    The prefixes that all names share are dropped, and each count becomes its rank among its kind.
    """
    split = {name: re.split(r"(?<=\d)_", name) for name in names}
    while (
        all(len(parts) > 1 for parts in split.values()) and len({p[0] for p in split.values()}) == 1
    ):
        split = {name: parts[1:] for name, parts in split.items()}

    def kind_and_count(parts: list[str], depth: int) -> tuple[tuple[str, ...], int]:
        word = parts[depth].rstrip("0123456789")
        return (*parts[:depth], word), int(parts[depth][len(word) :] or -1)

    counts: dict[tuple[str, ...], set[int]] = {}
    for parts in split.values():
        for depth in range(len(parts)):
            kind, count = kind_and_count(parts, depth)
            counts.setdefault(kind, set()).add(count)
    return {
        name: tuple(
            (kind[-1], sum(other < count for other in counts[kind]))
            for kind, count in (kind_and_count(parts, depth) for depth in range(len(parts)))
        )
        for name, parts in split.items()
    }
