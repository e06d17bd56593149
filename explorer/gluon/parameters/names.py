"""Gluon's prefixed names, such as ``resnetv10_stage1_conv0_weight``, which old files use."""

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from explorer.gluon.parameters.parameter_dict import OwnParameters


class NameScope:
    """Counts the Blocks of each kind that are made inside a Block."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.params: OwnParameters | None = None  # The Block's, whose sharing they inherit.
        self._counts: Counter[str] = Counter()

    def prefix_for(self, alias: str, given: str | None) -> str:
        if given is None:
            given = f"{alias}{self._counts[alias]}_"
            self._counts[alias] += 1
        return self.prefix + given

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, _CURRENT.scope = _CURRENT.scope, self
        try:
            yield
        finally:
            _CURRENT.scope = outer


class _Current(threading.local):
    scope = NameScope("")


_CURRENT = _Current()


def current_scope() -> NameScope:
    return _CURRENT.scope


def is_counted_globally(kind: str) -> bool:
    """Whether such Blocks were made outside any scope, where all earlier ones are counted."""
    return kind in _Current.scope._counts


def without_counts(names: Collection[str]) -> dict[str, tuple[object, ...]]:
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
