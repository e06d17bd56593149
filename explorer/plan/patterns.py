"""Choosing layers by path, container or glob."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from explorer.errors import UnknownLayerError, did_you_mean

LONGEST_GLOB = 1000
_WORD = re.compile(r"[0-9]+|[A-Za-z]+")


def containers_of(path: str) -> list[str]:
    """Return the containers above a path, outermost first: ``a.b.c`` gives ``a`` and ``a.b``."""
    return [path[:index] for index, char in enumerate(path) if char == "." and index]


def covers(pattern: str, path: str) -> bool:
    """Whether a path, a container or a glob takes in the layer at ``path``."""
    if f"{path}.".startswith(f"{pattern}."):
        return True
    is_glob = not set(pattern).isdisjoint("*?[")
    return is_glob and any(fnmatch.fnmatchcase(path, glob) for glob in (pattern, f"{pattern}.*"))


def check_named(pattern: object) -> None:
    if not isinstance(pattern, str):
        raise UnknownLayerError(f"A layer is named by one string, not by {pattern!r}.")


class LayerIndex:
    """Layer paths in order, indexed so that a pattern is matched without scanning them all."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = tuple(paths)
        self.positions = {path: position for position, path in enumerate(self.paths)}

    def select(self, pattern: str) -> list[str]:
        """Return the layers that a path, a container or a glob names.

        A pattern that matches nothing raises: ignoring a typo would report the drift of a model
        that was never cast.
        """
        check_named(pattern)
        # Names are tried before globs, since a model's own names may contain brackets.
        if pattern in self.positions:
            return [pattern]
        if pattern in self._beneath:
            return list(self._beneath[pattern])
        if len(pattern) > LONGEST_GLOB:
            raise UnknownLayerError(
                f"{pattern[:40]!r}... names no layer, and a glob may have at most "
                f"{LONGEST_GLOB:,} characters."
            )
        matches = [path for path in self._candidates(pattern) if covers(pattern, path)]
        if not matches:
            raise unknown_layer(self.positions, pattern)
        return matches

    def _candidates(self, glob: str) -> Collection[str]:
        """Return the paths that have the rarest of the words that every match must have."""
        start, bracket, _ = glob.partition("[")
        plain = (start + "*" * len(bracket)).replace("?", "*")
        words = [
            word[0]
            for word in _WORD.finditer(plain)
            if "*" not in plain[max(word.start() - 1, 0) : word.end() + 1]
        ]
        return min((self._having.get(word, ()) for word in words), key=len, default=self.positions)

    @cached_property
    def _beneath(self) -> dict[str, list[str]]:
        return grouped(self.positions, containers_of)

    @cached_property
    def _having(self) -> dict[str, list[str]]:
        return grouped(self.positions, lambda path: set(_WORD.findall(path)))


def grouped(paths: Iterable[str], keys_of: Callable[[str], Iterable[str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        for key in keys_of(path):
            groups.setdefault(key, []).append(path)
    return groups


def select_layers(paths: Collection[str], pattern: str) -> list[str]:
    """``LayerIndex.select``, for a single pattern."""
    check_named(pattern)
    return [pattern] if pattern in paths else LayerIndex(paths).select(pattern)


def unknown_layer(paths: Collection[str], pattern: object) -> UnknownLayerError:
    names = {*paths, *(container for path in paths for container in containers_of(path))}
    hint = did_you_mean(str(pattern), sorted(names)) or " See .layers for the paths."
    return UnknownLayerError(f"{pattern!r} matches none of the {len(paths)} layers.{hint}")
