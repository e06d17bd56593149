"""The blocks that repeat in a model, told from its layers' paths."""

import re
from collections.abc import Sequence

from explorer.precision.patterns import containers_of


def repeated_blocks(paths: Sequence[str]) -> set[str]:
    """Return the containers with a sibling that has another number, and mostly the same layers."""
    families: dict[tuple[str, str], dict[str, set[str]]] = {}
    for path in paths:
        for container in containers_of(path):
            parent, _, name = container.rpartition(".")
            family = families.setdefault((parent, _without_numbers(name)), {})
            family.setdefault(container, set()).add(path.removeprefix(container))
    return {
        container
        for family in families.values()
        for container, ours in family.items()
        if any(
            other != container and 2 * len(ours & theirs) > len(ours | theirs)
            for other, theirs in family.items()
        )
    }


def role_of(path: str, blocks: set[str]) -> str:
    """Return a path with * for the number of each repeated block that it lies in."""
    names = path.split(".")
    return ".".join(
        _without_numbers(name) if ".".join(names[: depth + 1]) in blocks else name
        for depth, name in enumerate(names)
    )


def _without_numbers(label: str) -> str:
    return re.sub(r"\d+", "*", label)
