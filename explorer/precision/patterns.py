"""Choosing layers by path, container or glob."""

import fnmatch
from collections.abc import Collection, Iterator

from explorer.errors import UnknownLayerError, did_you_mean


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


def select_layers(paths: Collection[str], pattern: str) -> list[str]:
    """Return the layers that a path, a container or a glob names.

    A pattern that matches nothing raises: ignoring a typo would report the drift of a model
    that was never cast.
    """
    check_named(pattern)
    # Names are tried before globs, since a model's own names may contain brackets.
    if pattern in paths:
        return [pattern]
    if beneath := [path for path in paths if path.startswith(pattern + ".")]:
        return beneath
    matches = [path for path in paths if covers(pattern, path)]
    if not matches:
        raise unknown_layer(paths, pattern)
    return matches


def select_each(paths: Collection[str], patterns: Collection[str]) -> Iterator[list[str]]:
    """``select_layers`` for each pattern, without a search of all paths for each container."""
    beneath: dict[str, list[str]] = {}
    if sum(pattern not in paths for pattern in patterns) > 1:
        for path in paths:
            for container in containers_of(path):
                beneath.setdefault(container, []).append(path)
    for pattern in patterns:
        is_container = pattern in beneath and pattern not in paths
        yield beneath[pattern] if is_container else select_layers(paths, pattern)


def unknown_layer(paths: Collection[str], pattern: object) -> UnknownLayerError:
    names = {*paths, *(container for path in paths for container in containers_of(path))}
    hint = did_you_mean(str(pattern), sorted(names)) or " See .layers for the paths."
    return UnknownLayerError(f"{pattern!r} matches none of the {len(paths)} layers.{hint}")
