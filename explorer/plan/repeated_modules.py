"""The blocks that repeat in a model, told from its layers' paths."""

import re
from collections.abc import Iterator, Mapping, Sequence

from explorer.plan.patterns import containers_of

_NEIGHBOURS = 16  # Siblings that differ are compared only this far apart, to keep it linear.


def repeated_blocks(paths: Sequence[str]) -> set[str]:
    """Return the containers with a sibling that has another number, and mostly the same layers."""
    families: dict[tuple[str, str], dict[str, set[str]]] = {}
    for path in paths:
        for container in containers_of(path):
            parent, _, name = container.rpartition(".")
            family = families.setdefault((parent, _without_numbers(name)), {})
            family.setdefault(container, set()).add(path.removeprefix(container))
    return {container for family in families.values() for container in _alike(family)}


def _alike(family: Mapping[str, set[str]]) -> Iterator[str]:
    by_layers: dict[frozenset[str], list[str]] = {}
    for container, layers in family.items():
        by_layers.setdefault(frozenset(layers), []).append(container)
    kinds = list(by_layers)
    for place, ours in enumerate(kinds):
        nearby = kinds[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1]
        similar = (each for each in nearby if 2 * len(ours & each) > len(ours | each))
        if sum(len(by_layers[each]) for each in similar) > 1:
            yield from by_layers[ours]


def role_of(path: str, blocks: set[str]) -> str:
    """Return a path with * for the number of each repeated block that it lies in."""
    names = path.split(".")
    return ".".join(
        _without_numbers(name) if ".".join(names[: depth + 1]) in blocks else name
        for depth, name in enumerate(names)
    )


def _without_numbers(label: str) -> str:
    return re.sub(r"\d+", "*", label)
